"""Waiting for every rank to reach a call, before there is any connection that could hang."""

import time
from typing import Any

from safeckpt.errors import some_of
from safeckpt.runtime.log import logger

_ROUND = "safeckpt/meeting"
# Long enough for ranks that are only out of step, and far shorter than the watchdog that would end them.
_MENTION_AFTER_SECONDS = 30.0
_LONGEST_NAP_SECONDS = 0.25


def ranks_called(ranks: list[int]) -> str:
    return f"Rank{'s' * (len(ranks) > 1)} {some_of(ranks)}" if ranks else "A rank"


def absent_from(call: str, store: Any, rank: int, count: int, patience: float) -> list[int] | None:
    """None once all have come. All that came get the same answer, and may meet again later."""
    number = store.compare_set(_ROUND, "", "0").decode()
    prefix, started, mentioned = f"{_ROUND}/{number}/", time.monotonic(), False

    def absent() -> list[int]:
        return [other for other in range(count) if not store.check([f"{prefix}{other}"])]

    store.set(f"{prefix}{rank}", "here")
    all_came = store.add(f"{prefix}count", 1) == count
    while not all_came and (waited := time.monotonic() - started) < patience and not store.check([f"{prefix}end"]):
        if waited > _MENTION_AFTER_SECONDS and not mentioned:
            mentioned = True
            if all(store.check([f"{prefix}{other}"]) is False for other in range(rank)):
                logger.warning("%s has yet to join %s. Every rank must make this call.", ranks_called(absent()), call)
        time.sleep(min(0.001 + waited / 10, _LONGEST_NAP_SECONDS))
    verdict = store.compare_set(f"{prefix}end", "", "all" if all_came else "some")
    store.compare_set(_ROUND, number, str(int(number) + 1))
    return None if verdict == b"all" else absent()

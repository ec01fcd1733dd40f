"""Waiting for every rank to reach a call, before there is any connection that could hang.

After a restart by torchrun, the store still holds the keys of the ranks that have died. So rank 0 gives each meeting a
random name, and only rank 0 can say that all have come, which a dead one never does.
"""

import secrets
import time
from typing import Any, NamedTuple

from safeckpt.errors import some_of
from safeckpt.runtime.log import logger

_CURRENT = "safeckpt/meeting"
# Long enough for ranks that are only out of step, and far shorter than the watchdog that would end them.
_MENTION_AFTER_SECONDS = 30.0
_LONGEST_NAP_SECONDS = 0.25


class Meeting(NamedTuple):
    prefix: str
    """For keys that no other meeting has."""
    absent: list[int] | None
    """None if all have come."""


def ranks_called(ranks: list[int]) -> str:
    return f"Rank{'s' * (len(ranks) > 1)} {some_of(ranks)}" if ranks else "A rank"


def meet(call: str, store: Any, rank: int, count: int, patience: float) -> Meeting:
    """All that came get the same answer, and may meet again later."""
    if rank == 0:
        store.set(_CURRENT, f"safeckpt/{secrets.token_hex(8)}/")
    prefix, started, mentioned = "", time.monotonic(), False

    def absent() -> list[int]:
        return [other for other in range(count) if not store.check([f"{prefix}{other}"])] if prefix else [0]

    while (waited := time.monotonic() - started) < patience:
        current = store.get(_CURRENT).decode() if store.check([_CURRENT]) else ""
        if prefix and store.check([f"{prefix}end"]):  # asked second, since rank 0 may have gone on to the next
            break
        if current not in ("", prefix) and not store.check([f"{current}end"]):
            store.set(f"{(prefix := current)}{rank}", "here")
            store.add(f"{prefix}count", 1)
        if rank == 0 and prefix and store.add(f"{prefix}count", 0) == count:
            store.compare_set(f"{prefix}end", "", "all")
            break
        if waited > _MENTION_AFTER_SECONDS and not mentioned:
            mentioned = True
            if rank == 0 or not prefix:
                logger.warning("%s has yet to join %s. Every rank must make this call.", ranks_called(absent()), call)
        time.sleep(min(0.001 + waited / 10, _LONGEST_NAP_SECONDS))
    has_all = prefix and store.compare_set(f"{prefix}end", "", "some") == b"all"
    return Meeting(prefix, None if has_all else absent())

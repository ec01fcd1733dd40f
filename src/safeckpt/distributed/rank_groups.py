"""The groups that ranks talk through: those of a run, and that of a single call on sharded state."""

import copy
from collections.abc import Callable, Iterator
from concurrent import futures
from contextlib import ExitStack, closing, contextmanager
from datetime import timedelta
from typing import Any, TypeVar

from safeckpt.core.state_index import StateIndex
from safeckpt.core.tensors.devices import has_process_group, local_rank
from safeckpt.distributed.ranks import Ranks
from safeckpt.runtime.workers import Workers
from safeckpt.tensorio.write import background

DEFAULT_TIMEOUT = timedelta(minutes=30)
_HEARTBEAT_SECONDS = 0.25


def checked_timeout(timeout: float | timedelta) -> timedelta:
    checked = timeout if isinstance(timeout, timedelta) else timedelta(seconds=timeout)
    if checked <= timedelta(0):
        raise ValueError(f"timeout is {timeout!r}. Pass a time greater than zero.")
    return checked


class RankGroups:
    def __init__(self, timeout: timedelta, *, alone: bool = False, each_node: bool = False) -> None:
        """`each_node` allows nodes that do not share a file system, and gives each a whole copy."""
        self.timeout = timeout
        self.each_node = each_node
        with ExitStack() as held:
            self.ranks = Ranks(timeout, alone=alone)
            held.callback(self.ranks.close)
            self.writers = Ranks(timeout, alone=alone)  # a save in flight talks while training does
            held.callback(self.writers.close)
            held.callback(background.release_memory)
            self.close = held.pop_all().close

    def of_this_rank(self) -> "RankGroups":
        """One that needs no closing."""
        groups = copy.copy(self)
        groups.ranks = groups.writers = Ranks(self.timeout, alone=True)
        return groups

    @property
    def checks_files(self) -> bool:
        """Whether this rank is the one to check a checkpoint for the others."""
        return self.ranks.rank == 0 or (self.each_node and not local_rank())


T = TypeVar("T")


def index_if_distributed(state: Any) -> StateIndex:
    """Without a process group nothing can be partitioned, and the walk is spared."""
    return StateIndex({"": state} if has_process_group() else {}, may_be_alone=True)


@contextmanager
def joined_ranks(needed: bool, timeout: float | timedelta, call: str) -> Iterator[Ranks]:
    """All ranks if they are `needed`, and else this one alone."""
    with closing(Ranks(checked_timeout(timeout), alone=not needed, call=call)) as ranks:
        yield ranks


def on_each(ranks: Ranks, call: str, action: Callable[[], T]) -> T:
    """This rank's result, which need not be JSON. If `action` raises on one rank, all raise."""
    results: list[T] = []
    ranks.run_on_all(call, lambda: results.append(action()))
    return results[0]


def patiently(ranks: Ranks, call: str, action: Callable[[], Any]) -> list[Any]:
    """As `run_on_all`, for a wait that ends by itself, and that may be longer than the ranks' timeout."""
    if ranks.count == 1:
        return ranks.run_on_all(call, action)
    with Workers(1) as workers:
        job = workers.submit(action)
        while any(ranks.exchange(call, bool(futures.wait([job], _HEARTBEAT_SECONDS).not_done) or None)):
            pass
        return ranks.run_on_all(call, job.result)


def all_or_none(ranks: Ranks, call: str, action: Callable[[], T | None]) -> T | None:
    """As `on_each`, but None on all ranks if it is on any, so that they all go the same way."""
    result = on_each(ranks, call, action)
    return None if any(ranks.exchange(call, result is None or None)) else result

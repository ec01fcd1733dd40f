"""For calls that are collective only where the state is partitioned."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from datetime import timedelta
from typing import Any, TypeVar

from safeckpt.core.state_index import StateIndex
from safeckpt.core.tensors.devices import has_process_group
from safeckpt.distributed.rank_groups import checked_timeout
from safeckpt.distributed.ranks import Ranks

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

"""What a run's ranks talk through, for as long as it lasts."""

import copy
from contextlib import ExitStack
from datetime import timedelta

from safeckpt.core.tensors.devices import local_rank
from safeckpt.distributed.ranks import Ranks
from safeckpt.tensorio.write import background

DEFAULT_TIMEOUT = timedelta(minutes=30)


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

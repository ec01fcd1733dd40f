"""Whether every process calls `save_state` or `load_state`, or only the main one, as many scripts have it."""

import collections
import os

from safeckpt.distributed.rank_groups import RankGroups
from safeckpt.errors import CheckpointError
from safeckpt.runtime.log import logger

# How long rank 0 waits for any other. Ranks are in step when they save, and far less so when they start.
_SECONDS_TO_SAVE = 20.0
_SECONDS_TO_LOAD = 60.0


class Participation:
    def __init__(self, groups: RankGroups) -> None:
        self._groups = groups
        self._calls: collections.Counter[str] = collections.Counter()
        self._saves_alone = False

    def _all_come(self, verb: str, path: str, patience: float) -> bool:
        groups, call = self._groups, f"{verb} {os.path.normpath(path)}"
        if groups.ranks.count == 1 or groups.each_node:
            return True
        self._calls[call] += 1
        return groups.ranks.others_come(f"{call} {self._calls[call]}", min(patience, groups.timeout.total_seconds()))

    def to_save(self, path: str) -> RankGroups | None:
        """None for a rank that comes after rank 0 has given up waiting."""
        groups, was_alone = self._groups, self._saves_alone
        self._saves_alone = not self._all_come("save", path, 0 if was_alone else _SECONDS_TO_SAVE)
        if not self._saves_alone:
            return groups
        if groups.ranks.rank or not was_alone:
            logger.warning(
                "Only the main process called save_state in time, so %s lacks the other ranks' random state, and a "
                "resume will not be exact. Call it on every process.",
                path,
            )
        return None if groups.ranks.rank else groups.of_this_rank()

    def to_load(self, path: str) -> RankGroups:
        if self._all_come("load", path, _SECONDS_TO_LOAD):
            return self._groups
        if self._groups.ranks.rank:
            raise CheckpointError(
                f"Rank 0 gave up waiting for another rank, and has loaded {path} alone. Call "
                "accelerator.wait_for_everyone() before load_state."
            )
        return self._groups.of_this_rank()

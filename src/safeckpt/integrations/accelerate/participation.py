"""Whether every process calls `save_state` or `load_state`, or only the main one, as many scripts have it."""

import collections
import logging
import os

from safeckpt.distributed.rank_groups import Team
from safeckpt.errors import CheckpointError

logger = logging.getLogger("safeckpt")

# How long rank 0 waits for any other. Ranks are in step when they save, and far less so when they start.
_SECONDS_TO_SAVE = 20.0
_SECONDS_TO_LOAD = 60.0


class Attendance:
    def __init__(self, team: Team) -> None:
        self._team = team
        self._calls: collections.Counter[str] = collections.Counter()
        self._saves_alone = False

    def _all_come(self, verb: str, path: str, patience: float) -> bool:
        team, call = self._team, f"{verb} {os.path.normpath(path)}"
        if team.ranks.count == 1 or team.each_node:
            return True
        self._calls[call] += 1
        return team.ranks.others_come(f"{call} {self._calls[call]}", min(patience, team.timeout.total_seconds()))

    def to_save(self, path: str) -> Team | None:
        """None for a rank that comes after rank 0 has given up waiting."""
        team, was_alone = self._team, self._saves_alone
        self._saves_alone = not self._all_come("save", path, 0 if was_alone else _SECONDS_TO_SAVE)
        if not self._saves_alone:
            return team
        if team.ranks.rank or not was_alone:
            logger.warning(
                "Only the main process called save_state in time, so %s lacks the other ranks' random state, and a "
                "resume will not be exact. Call it on every process.",
                path,
            )
        return None if team.ranks.rank else team.of_this_rank()

    def to_load(self, path: str) -> Team:
        if self._all_come("load", path, _SECONDS_TO_LOAD):
            return self._team
        if self._team.ranks.rank:
            raise CheckpointError(
                f"Rank 0 gave up waiting for another rank, and has loaded {path} alone. Call "
                "accelerator.wait_for_everyone() before load_state."
            )
        return self._team.of_this_rank()

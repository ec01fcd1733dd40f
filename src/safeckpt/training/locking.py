"""Locking the folder that ranks save to, and finding out which of them see the same one."""

import time
from contextlib import ExitStack
from functools import partial

from safeckpt.distributed.rank_groups import RankGroups
from safeckpt.errors import CheckpointError
from safeckpt.runs.base import SaveDir
from safeckpt.storage import fs
from safeckpt.storage.common.interface import naming
from safeckpt.storage.common.names import RUN_LOCK
from safeckpt.storage.lock import holder_of

# NFS may take this long to show one host what another has made.
_VISIBLE_WITHIN_SECONDS = 60.0
START = "the start of the run"


def lock_on_each_node(folder: SaveDir, groups: RankGroups, held: ExitStack) -> list[int]:
    """Returns the ranks that see this rank's folder.

    Rank 0 takes the lock. Under `each_node`, so does the first rank that cannot see it, and so on.
    """

    def lock() -> tuple[str, str]:
        with naming(folder.root, saving=True):
            held.enter_context(folder.locked())
        return folder.committer.lock.holder, fs.relative(folder.work_dir, folder.root)

    ranks, left, here = groups.ranks, list(range(groups.ranks.count)), []
    while left:
        is_looking = ranks.rank in left
        claim = ranks.run_on_all(START, lock if ranks.rank == left[0] else bool)[left[0]]
        sees = ranks.run_on_all(START, partial(_sees, folder, groups, *claim) if is_looking else bool)
        if is_looking and sees[ranks.rank]:
            here = [rank for rank in left if sees[rank]]
        left = [rank for rank in left if not sees[rank]]
    return here


def _sees(folder: SaveDir, groups: RankGroups, holder: str, work_dir: str) -> bool:
    deadline = time.monotonic() + min(_VISIBLE_WITHIN_SECONDS, groups.timeout.total_seconds() / 2)
    while holder_of(fs.join(folder.within(work_dir), RUN_LOCK)) != holder:
        if groups.each_node:
            return False
        if time.monotonic() > deadline:
            advice = "Give every rank the same root, on a file system that they share."
            raise CheckpointError("this is not the folder that rank 0 sees.", path=folder.root, advice=advice)
        time.sleep(0.1)
    return True

"""Locking the folder that ranks save to, and finding out which of them see the same one."""

import time
from contextlib import ExitStack
from functools import partial

from safeckpt.distributed.rank_groups import RankGroups, patiently
from safeckpt.errors import CheckpointError
from safeckpt.runs.base import SaveDir
from safeckpt.storage import fs
from safeckpt.storage.common.interface import Fence, naming, unfenced
from safeckpt.storage.lock import check_held_by, holder_of

# NFS may take this long to show one host what another has made.
_VISIBLE_WITHIN_SECONDS = 60.0
START = "the start of the run"


def lock_on_each_node(folder: SaveDir, groups: RankGroups, held: ExitStack) -> tuple[list[int], Fence]:
    """Returns the ranks that see this rank's folder, and the fence for this rank's writes.

    Rank 0 takes the lock. Under `each_node`, so does the first rank that cannot see it, and so on.
    """

    def lock() -> tuple[str, str, bool]:
        with naming(folder.root, saving=True):
            held.enter_context(folder.locked())
        return folder.lock.holder, fs.relative(folder.lock.path, folder.root), folder.committer.writes_in_place

    ranks, left, here = groups.ranks, list(range(groups.ranks.count)), []
    fence: Fence = unfenced  # a rank that writes into a hidden folder of the lock's holder can harm nothing
    while left:
        is_looking, is_holder = ranks.rank in left, ranks.rank == left[0]
        holder, name, writes_in_place = patiently(ranks, START, lock if is_holder else bool)[left[0]]
        path = folder.within(name)
        sees = ranks.run_on_all(
            START, partial(_sees, folder, groups, holder, path) if is_looking and not is_holder else bool
        )
        sees[left[0]] = True
        if is_looking and sees[ranks.rank]:
            here = [rank for rank in left if sees[rank]]
            if is_holder or writes_in_place:
                fence = folder.lock.check if is_holder else partial(check_held_by, path, holder)
        left = [rank for rank in left if not sees[rank]]
    return here, fence


def _sees(folder: SaveDir, groups: RankGroups, holder: str, path: str) -> bool:
    deadline = time.monotonic() + min(_VISIBLE_WITHIN_SECONDS, groups.timeout.total_seconds() / 2)
    while holder_of(path) != holder:
        if groups.each_node:
            return False
        if time.monotonic() > deadline:
            advice = "Give every rank the same root, on a file system that they share."
            raise CheckpointError("this is not the folder that rank 0 sees.", path=folder.root, advice=advice)
        time.sleep(0.1)
    return True

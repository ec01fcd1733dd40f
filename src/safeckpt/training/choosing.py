"""Settling on a checkpoint before any of it is loaded, for frameworks that read it in several goes."""

import math

from safeckpt.distributed.rank_groups import RankGroups
from safeckpt.errors import CheckpointError, CorruptCheckpointError
from safeckpt.layouts.framework import check_stock, is_stock, refuse_engines_own
from safeckpt.layouts.huggingface import training_members
from safeckpt.layouts.native import ALL, check_complete, check_side_files, current, has_manifest, read_manifest
from safeckpt.runs.run_dir import RunFolder
from safeckpt.runs.selection import newest_sound
from safeckpt.storage import fs
from safeckpt.tensorio import in_flight

_CALL = "the choice of a checkpoint"


def newest_for_all(folder: RunFolder, groups: RankGroups, progress: bool | None) -> tuple[int, str] | None:
    """The step and the path of the newest checkpoint that is sound on every node. It changes nothing."""
    at_most = math.inf

    def own_newest() -> int | None:
        if groups.each_node and not groups.checks_files:
            return None
        # Where all see one folder, each reads its share of the files.
        share = ALL if groups.each_node else slice(groups.ranks.rank, None, groups.ranks.count)
        found = newest_sound(folder, progress, at_most, share)
        return -1 if found is None else found[0]

    while True:
        steps = {step for step in groups.ranks.run_on_all(_CALL, own_newest) if step is not None}
        if steps == {-1} and at_most == math.inf:
            return None
        if -1 in steps:
            raise CorruptCheckpointError(
                "no checkpoint is sound on every node. Copy one to the nodes that lack it.", path=folder.root
            )
        if len(steps) == 1:
            step = steps.pop()
            return step, current(folder.checkpoints().get(step) or folder.path(step))
        at_most = min(steps)


def admit(path: str, groups: RankGroups) -> str:
    """Check what loading its entries will not, and return the folder to load from."""

    def check() -> int | None:
        in_flight.wait_for(path)
        fs.listdir(path)  # the system's own error, if it is no folder
        if is_stock(path):
            check_stock(path)
            return None
        manifest = read_manifest(current(path))
        if groups.checks_files:
            check_complete(current(path), manifest)
            check_side_files(current(path), manifest)
        return manifest.step

    if len(steps := set(groups.ranks.run_on_all(_CALL, check))) > 1:
        raise CheckpointError(
            f"the ranks were given different checkpoints, of steps {sorted(steps, key=str)}. Give all the "
            "same one, or let the framework pick the newest.",
            path=path,
        )
    return current(path)


def entries_of(path: str) -> list[str]:
    if not has_manifest(path):
        refuse_engines_own(path)
    return list(read_manifest(path).entries if has_manifest(path) else training_members(path, need_weights=False))

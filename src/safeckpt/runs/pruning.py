"""Retention by hand. A live run may have the lock, so this takes none.

That run only ever reads or writes its newest checkpoint and its best one, and those always stay.
"""

import dataclasses
import shutil
from dataclasses import dataclass

from safeckpt.commit.folders import is_pinned
from safeckpt.commit.in_place import InPlaceCommitter
from safeckpt.commit.rename import RenameCommitter
from safeckpt.errors import CheckpointError
from safeckpt.format.manifest import Manifest
from safeckpt.layouts.detect import detect
from safeckpt.layouts.trainer import best_step
from safeckpt.runs.discovery import refuse_unordered, run_in
from safeckpt.runs.listing import list_run, room_of
from safeckpt.runs.retention import Retention
from safeckpt.runs.run_dir import RunDir
from safeckpt.runs.selection import probe_files, select
from safeckpt.storage import fs


@dataclass(frozen=True)
class Pruning:
    run: RunDir
    valid: tuple[int, str] | None
    """The newest checkpoint of which every byte is intact."""
    checkpoints: list[Manifest]
    quarantined: list[str]
    sizes: dict[str, int]
    """Of all that is to go, by path."""

    def apply(self) -> dict[str, int]:
        """Returns the part of `sizes` that has gone. A checkpoint may have been pinned since."""
        run = self.run
        if self.checkpoints:
            kind = RenameCommitter if fs.storage_of(run.root).can_rename(run.root) else InPlaceCommitter
            kind(run, self._check_one_stays).remove(self.checkpoints, keep_user_files=not run.is_frameworks)
        for path in self.quarantined:
            self._check_one_stays()
            if not is_pinned(path):
                _remove_all(path)
        return {path: size for path, size in self.sizes.items() if not is_pinned(path)}

    def _check_one_stays(self) -> None:
        """A run that has rolled back quarantines the newest, and saves the older steps anew."""
        assert self.valid is not None
        step, path = self.valid
        if not detect(path).is_resumable and not self.run.checkpoints(above=step):
            raise CheckpointError("it has gone since it was checked, so nothing more is removed. Try again.", path=path)


def plan_pruning(root: str, retention: Retention, *, quarantined: bool) -> Pruning:
    """This changes nothing."""
    run = run_in(root)
    selection = select(root, run.checkpoints, lambda step, path: probe_files(step, path, False))
    selection.report_skipped()
    if (valid := selection.or_raise()) is None:
        refuse_unordered(root)
        if quarantined and run.quarantined():
            advice = "Move one back into the run's folder, or delete them yourself."
            raise CheckpointError("its only checkpoints are set aside, so they stay.", path=root, advice=advice)
        return Pruning(run, None, [], [], {})
    run.is_frameworks = detect(valid[1]).is_frameworks
    listed = {info.path: info for info in list_run(run)}
    if retention.metric is not None and not any(retention.metric in info.metrics for info in listed.values()):
        known = sorted({name for info in listed.values() for name in info.metrics})
        raise ValueError(f"No checkpoint in {root} has the metric {retention.metric!r}. They have {known or 'none'}.")
    retention = dataclasses.replace(retention, best=best_step(valid[1]))
    metrics = {path: info.metrics for path, info in listed.items()}
    doomed = run.not_kept_by(retention, {path for _, path in selection.skipped}, metrics)
    doomed = [each for each in doomed if each.step != valid[0] and run.path(each.step) in listed]
    aside = [path for path in run.quarantined() if not is_pinned(path)] if quarantined else []
    sizes = {path: listed[path].nbytes for path in (run.path(each.step) for each in doomed)}
    return Pruning(run, valid, doomed, aside, sizes | room_of(aside))


def _remove_all(path: str) -> None:
    if not fs.is_folder(path) or fs.is_link(path):
        fs.remove(path)
    elif fs.is_local(path):
        shutil.rmtree(path)
    else:
        fs.remove_files(path, fs.files_in(path))

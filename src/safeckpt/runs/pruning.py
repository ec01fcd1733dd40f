"""Retention by hand. A live run may have the lock, so this takes none.

That run needs only its newest checkpoint, its best one, and the one that it has rolled back to, which its lock names.
"""

import dataclasses
import os
import shutil
from dataclasses import dataclass

from safeckpt.commit.folders import is_pinned
from safeckpt.commit.in_place import InPlaceCommitter
from safeckpt.commit.rename import RenameCommitter
from safeckpt.errors import CheckpointError
from safeckpt.format.manifest import Manifest
from safeckpt.layouts.detect import detect
from safeckpt.layouts.native import is_committed
from safeckpt.layouts.trainer import best_step
from safeckpt.runs.discovery import run_in
from safeckpt.runs.listing import list_run
from safeckpt.runs.retention import Retention
from safeckpt.runs.room import Links, room_of
from safeckpt.runs.run_dir import RunDir
from safeckpt.runs.selection import ATTEMPTS, is_gone, probe_files, select, too_fast
from safeckpt.runs.strays import refuse_unordered
from safeckpt.storage import fs


@dataclass(frozen=True)
class Pruning:
    run: RunDir
    valid: tuple[int, str] | None
    """The newest checkpoint of which every byte is intact."""
    checkpoints: list[Manifest]
    quarantined: list[str]
    nbytes: dict[str, int]
    """Of all that is to go, by path."""
    links: Links

    @property
    def sizes(self) -> dict[str, int]:
        """The room that each will free."""
        return self.links.freed(self.nbytes)

    def apply(self) -> dict[str, int]:
        """Returns the part of `sizes` that has gone. A checkpoint may have been pinned since."""
        run = self.run
        if self.checkpoints:
            kind = RenameCommitter if fs.storage_of(run.root).can_rename(run.root) else InPlaceCommitter
            for manifest in self.checkpoints:
                if manifest.step not in run.steps_in_use():
                    kind(run, self._check_one_stays).remove(
                        [manifest], keep_user_files=_keeps_user_files(run, manifest)
                    )
        for path in self.quarantined:
            self._check_one_stays()
            if not is_pinned(path):
                _remove_all(path)
        gone = {path: size for path, size in self.nbytes.items() if not is_pinned(path) and not is_committed(path)}
        return self.links.freed(gone)

    def _check_one_stays(self) -> None:
        """A run that has rolled back quarantines the newest, and saves the older steps anew."""
        assert self.valid is not None
        step, path = self.valid
        if is_gone(path) and not self.run.checkpoints(above=step):
            raise CheckpointError("it has gone since it was checked, so nothing more is removed. Try again.", path=path)


def plan_pruning(root: str, retention: Retention, *, quarantined: bool) -> Pruning:
    """This changes nothing."""
    for _ in range(ATTEMPTS):
        if (pruning := _plan(root, retention, quarantined)) is not None:
            return pruning
    raise too_fast(root)


def _keeps_user_files(run: RunDir, manifest: Manifest) -> bool:
    """A framework's rotation removes whole folders. Without a manifest's list, nothing tells whose a file is."""
    return bool(manifest.files) and not (run.is_frameworks and run.prefix.startswith("checkpoint"))


def _plan(root: str, retention: Retention, quarantined: bool) -> Pruning | None:
    """None if a live run has removed the newest valid checkpoint meanwhile."""
    run = run_in(root)
    selection = select(root, run.checkpoints, lambda step, path: probe_files(step, path, False))
    selection.report_skipped()
    if (valid := selection.or_raise()) is None:
        refuse_unordered(root)
        if quarantined and run.quarantined():
            advice = "Move one back into the run's folder, or delete them yourself."
            raise CheckpointError("its only checkpoints are set aside, so they stay.", path=root, advice=advice)
        return Pruning(run, None, [], [], {}, Links({}))
    try:
        run.is_frameworks, best = detect(valid[1]).is_frameworks, best_step(valid[1])
    except (CheckpointError, FileNotFoundError):
        if not is_gone(valid[1]):
            raise
    if is_gone(valid[1]):
        return None
    listed = {info.path: info for info in list_run(run)}
    if retention.metric is not None and not any(retention.metric in info.metrics for info in listed.values()):
        known = sorted({name for info in listed.values() for name in info.metrics})
        raise ValueError(f"No checkpoint in {root} has the metric {retention.metric!r}. They have {known or 'none'}.")
    retention = dataclasses.replace(retention, best=best)
    metrics = {path: info.metrics for path, info in listed.items()}
    doomed = run.not_kept_by(retention, {path for _, path in selection.skipped}, metrics)
    spared = {valid[0], *run.steps_in_use()}
    doomed = [each for each in doomed if each.step not in spared and run.path(each.step) in listed]
    sizes = {run.path(each.step): listed[run.path(each.step)].nbytes for each in doomed}
    sizes |= room_of([run.path(each.step) for each in doomed if not _keeps_user_files(run, each)])
    linked = [os.path.join(fs.real(path), "") for path in listed if fs.is_link(path)]
    aside = [
        path
        for path in (run.quarantined() if quarantined else ())
        if not is_pinned(path) and not any(target.startswith(os.path.join(fs.real(path), "")) for target in linked)
    ]
    sizes |= room_of(aside)
    return Pruning(run, valid, doomed, aside, sizes, Links.within(sizes))


def _remove_all(path: str) -> None:
    if not fs.is_folder(path) or fs.is_link(path):
        fs.remove(path)
    elif fs.is_local(path):
        shutil.rmtree(path)
    else:
        fs.remove_files(path, fs.files_in(path))

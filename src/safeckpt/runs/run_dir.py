"""A run's folder: listing and pruning the numbered checkpoints in it."""

import dataclasses
import re
from collections.abc import Container, Mapping
from typing import NamedTuple

from safeckpt.commit.folders import hidden_in, holds_only_user_files, is_of_other_tool, is_pinned
from safeckpt.commit.in_place import is_leftover
from safeckpt.errors import CheckpointError
from safeckpt.format.manifest import Manifest
from safeckpt.layouts.base import Depth, Purpose, Scope
from safeckpt.layouts.check import check
from safeckpt.layouts.detect import detect
from safeckpt.runs.base import SaveDir
from safeckpt.runs.retention import Retention
from safeckpt.runtime.log import logger
from safeckpt.storage import fs
from safeckpt.storage.common.names import QUARANTINE, RUN_LOCK, WORK_DIR
from safeckpt.storage.lock_holder import step_in

_Metrics = Mapping[str, dict[str, float]]


class _Judged(NamedTuple):
    manifest: Manifest
    is_whole: bool
    is_pinned: bool

    def with_metrics(self, metrics: dict[str, float]) -> "_Judged":
        return self._replace(manifest=dataclasses.replace(self.manifest, metrics=metrics))


def _leftovers_or_not(folders: list[tuple[int, str]], *, leftovers: bool) -> list[tuple[int, str]]:
    are_leftovers = fs.for_each(is_leftover, [path for _, path in folders])
    return [each for each, is_one in zip(folders, are_leftovers, strict=True) if is_one == leftovers]


class RunDir(SaveDir):
    is_named = False

    def __init__(self, root: str, prefix: str = "checkpoint-", *, framework_folder: str | None = None) -> None:
        """`framework_folder` is given where a framework owns the root, and is where our own files may go.

        Its rules then hold: its own checkpoints count for retention, and one is removed with all that is in it.
        """
        self.root = root
        self.prefix = prefix
        self.work_dir = root if framework_folder is None else fs.join(framework_folder, WORK_DIR)
        self.is_frameworks = framework_folder is not None
        self._kept_for_good: dict[int, _Judged] = {}

    def like_this(self, root: str) -> "RunDir":
        """One in another place, with the same names and rules."""
        return RunDir(root, self.prefix, framework_folder=root if self.is_frameworks else None)

    @property
    def counts_steps(self) -> bool:
        """Accelerate's automatic names count saves."""
        return self.prefix.startswith(("checkpoint-", "step", "global_step"))

    def path(self, step: int) -> str:
        return fs.join(self.root, f"{self.prefix}{step}")

    def _numbered(self) -> list[tuple[int, str]]:
        """Newest first. Of names that differ only in their leading zeros, the one that we would write comes first."""
        matches = filter(None, (re.fullmatch(rf"{self.prefix}([0-9]+)", name) for name in fs.names_in(self.root)))
        ordered = sorted(matches, key=lambda match: (-int(match[1]), len(match[0])))
        return [(int(match[1]), fs.join(self.root, match[0])) for match in ordered]

    def paths(self) -> list[str]:
        return [path for step, path in self._numbered() if path == self.path(step)]

    def earlier(self) -> list[str]:
        return self.paths()

    def _steps_going(self, coming: Manifest, retention: Retention) -> list[int]:
        return [coming.step, *(manifest.step for manifest in self.not_kept_by(retention, coming=coming))]

    def checkpoints(self, above: int = -1) -> list[tuple[int, str]]:
        listed = [(step, path) for step, path in self._numbered() if step > above]
        # A live run may have begun to remove all that were listed, once it had committed another.
        while not (found := _leftovers_or_not(listed, leftovers=False)):
            if listed == (listed := [(step, path) for step, path in self._numbered() if step > above]):
                break
        swapped = {step: path for step, path in self._swapped() if step > above}
        found += [(step, path) for step, path in swapped.items() if (step, self.path(step)) not in found]
        return sorted(found, key=lambda each: -each[0])

    def _swapped(self) -> list[tuple[int, str]]:
        """Those that have a hidden name while a new save of their step takes theirs."""
        return [
            (step, path) for stage, step, path in hidden_in(self.root) if stage == "replaced" and not is_leftover(path)
        ]

    def has_checkpoints(self) -> bool:
        return not all(is_leftover(path) for _, path in self._numbered()) or bool(self._swapped())

    def _work_dirs(self) -> list[str]:
        """Those of any writer."""
        beside = [fs.join(fs.parent(fs.real(self.root)), WORK_DIR)] * (self.prefix == "checkpoint_")
        return [self.root, fs.join(self.root, WORK_DIR), *beside]

    def steps_in_use(self) -> set[int]:
        """Those that a live run has rolled back to, and has not yet saved anything after."""
        return {
            step for folder in self._work_dirs() if (step := step_in(fs.peek(fs.join(folder, RUN_LOCK)))) is not None
        }

    def quarantined(self) -> list[str]:
        folders = (fs.join(folder, QUARANTINE) for folder in self._work_dirs())
        return [fs.join(folder, name) for folder in folders for name in sorted(fs.names_in(folder))]

    def unfinished(self) -> dict[int, str]:
        """The saves that are under way, or that a kill has cut off."""
        hidden = (each for folder in self._work_dirs() for each in hidden_in(folder))
        marked = {step: path for step, path in _leftovers_or_not(self._numbered(), leftovers=True) if fs.exists(path)}
        return marked | {step: path for stage, step, path in hidden if stage == "new"}

    def quarantine_later(self, step: int, rollback_step: int | None) -> bool:
        self._kept_for_good.pop(step, None)
        found = self.checkpoints(above=step if rollback_step is None else rollback_step)
        later = [
            (other, path)
            for other, path in found
            if not is_of_other_tool(path) and not (other == step and holds_only_user_files(path))
        ]
        if later and (rollback_step is None or step < rollback_step):
            raise CheckpointError(
                f"Cannot save step {step}: {later[0][1]} has a higher step. Call resume() before training, or "
                "resume(step=...) to go back, or give a new run another folder."
            )
        for other, path in later:
            place = self.committer.quarantine(other, path)
            logger.warning("The run went on from step %d, so %s was quarantined in %s.", rollback_step, path, place)
        return bool(later)

    def prune(self, retention: Retention) -> None:
        doomed = self.not_kept_by(retention)
        for manifest in doomed:
            logger.info("Removing %s.", self.path(manifest.step))
        self.committer.remove(doomed, keep_user_files=not self.is_frameworks)

    def not_kept_by(
        self,
        retention: Retention,
        damaged: Container[str] = (),
        metrics: _Metrics | None = None,
        coming: Manifest | None = None,
    ) -> list[Manifest]:
        """Oldest first. `damaged` are the folders that a look at every byte has found to be.

        `metrics`, by folder, take the place of the manifests'. `coming` counts as if it were saved already.
        """
        if retention.keeps_all:
            return []
        found = {path: step for step, path in self._numbered() if path == self.path(step)}
        # Or each save would ask a store about all that are kept for good. A pin on a recent one frees a place.
        known = self._kept_for_good.keys() - set(list(found.values())[: (retention.keep_last or 0) + 1])
        asked = [path for path, step in found.items() if step not in known]
        judged = list(filter(None, fs.for_each(lambda path: self._judge(path, found[path]), asked)))
        judged += [self._kept_for_good[step] for step in known.intersection(found.values())]
        if metrics:
            judged = [each.with_metrics(metrics.get(self.path(each.manifest.step), {})) for each in judged]
        whole = [each for each in judged if each.is_whole and self.path(each.manifest.step) not in damaged]
        if not fs.is_local(self.root) and retention.keep_every:
            self._kept_for_good = {e.manifest.step: e for e in whole if not e.manifest.step % retention.keep_every}
        pinned = {each.manifest.step for each in judged if each.is_pinned}
        if coming is not None:
            new = _Judged(coming, True, False)
            judged, whole = ([new, *(e for e in some if e.manifest.step != coming.step)] for some in (judged, whole))
        # One that has lost a file must not stand in for a whole one.
        kept = set().union(*(retention.kept([each.manifest for each in some], pinned) for some in (judged, whole)))
        return sorted((each.manifest for each in judged if each.manifest.step not in kept), key=lambda m: m.step)

    def _judge(self, path: str, step: int) -> _Judged | None:
        """None for what retention must leave alone."""
        try:
            if fs.is_link(path):
                return None
            layout = detect(path)
            if (manifest := layout.manifest) is None:
                if not (self.is_frameworks and layout.is_finished):
                    return None
                manifest = Manifest(step, 0, "", {}, [], {}, {})
                return _Judged(manifest, True, is_pinned(path))
            is_whole = next(check(layout, Scope(Depth.SIZES, Purpose.LOAD)), None) is None
            return _Judged(manifest, is_whole, is_pinned(path)) if manifest.step == step else None
        except (CheckpointError, FileNotFoundError):  # its manifest is damaged or of a newer version, or it has gone
            return None
        except PermissionError as error:  # as when a bucket's rule has archived it
            logger.info("%s is kept, since it cannot be read: %s", path, error)
            return None

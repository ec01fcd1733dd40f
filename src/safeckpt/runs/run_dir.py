"""A run's folder: listing and pruning the numbered checkpoints in it."""

import re

from safeckpt.commit.folders import hidden_in, holds_only_user_files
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
from safeckpt.storage.common.names import WORK_DIR


class RunDir(SaveDir):
    is_named = False

    def __init__(self, root: str, prefix: str = "checkpoint-", *, framework_folder: str | None = None) -> None:
        """`framework_folder` is given where a framework owns the root, and is where our own files may go.

        Its rules then hold: its own checkpoints count for retention, and one is removed with all that is in it.
        """
        self.root = root
        self.prefix = prefix
        self.work_dir = root if framework_folder is None else fs.join(framework_folder, WORK_DIR)
        self._of_framework = framework_folder is not None
        self._kept_for_good: dict[int, Manifest] = {}

    @property
    def counts_steps(self) -> bool:
        """Accelerate's automatic names count saves."""
        return self.prefix.startswith(("checkpoint-", "step"))

    def path(self, step: int) -> str:
        return fs.join(self.root, f"{self.prefix}{step}")

    def _numbered(self) -> list[tuple[int, str]]:
        """Newest first. Of names that differ only in their leading zeros, the one that we would write comes first."""
        matches = filter(None, (re.fullmatch(rf"{self.prefix}([0-9]+)", name) for name in fs.names_in(self.root)))
        ordered = sorted(matches, key=lambda match: (-int(match[1]), len(match[0])))
        return [(int(match[1]), fs.join(self.root, match[0])) for match in ordered]

    def paths(self) -> list[str]:
        return [path for step, path in self._numbered() if path == self.path(step)]

    def _folders(self, *, leftovers: bool, above: int = -1) -> list[tuple[int, str]]:
        found = [(step, path) for step, path in self._numbered() if step > above]
        are_leftovers = fs.for_each(is_leftover, [path for _, path in found])
        return [each for each, is_one in zip(found, are_leftovers, strict=True) if is_one == leftovers]

    def checkpoints(self, above: int = -1) -> list[tuple[int, str]]:
        """The step and the folder of each, valid or not, newest first."""
        found = self._folders(leftovers=False, above=above)
        swapped = {step: path for stage, step, path in hidden_in(self.root) if stage == "replaced" and step > above}
        found += [(step, path) for step, path in swapped.items() if (step, self.path(step)) not in found]
        return sorted(found, key=lambda each: -each[0])

    def unfinished(self) -> dict[int, str]:
        """The saves that are under way, or that a kill has cut off."""
        work_dirs = [self.root, fs.join(self.root, WORK_DIR)]
        work_dirs += [fs.join(fs.parent(self.root), WORK_DIR)] * (self.prefix == "checkpoint_")
        hidden = (each for folder in filter(fs.is_folder, work_dirs) for each in hidden_in(folder))
        marked = {step: path for step, path in self._folders(leftovers=True) if fs.exists(path)}
        return marked | {step: path for stage, step, path in hidden if stage == "new"}

    def quarantine_later(self, step: int, rollback_step: int | None) -> None:
        self._kept_for_good.pop(step, None)
        found = self.checkpoints(above=step if rollback_step is None else rollback_step)
        later = [(other, path) for other, path in found if not (other == step and holds_only_user_files(path))]
        if later and (rollback_step is None or step < rollback_step):
            raise CheckpointError(
                f"Cannot save step {step}: {later[0][1]} has a higher step. Call resume() before training, or "
                "resume(step=...) to go back, or give a new run another folder."
            )
        for other, path in later:
            place = self.committer.quarantine(other, path)
            logger.warning("The run went on from step %d, so %s was quarantined in %s.", rollback_step, path, place)

    def prune(self, retention: Retention) -> None:
        if retention.keeps_all:
            return
        found = {step: path for step, path in self._numbered() if path == self.path(step)}
        steps = {path: step for step, path in found.items() if step not in self._kept_for_good}
        judged = list(filter(None, fs.for_each(lambda path: self._judge(path, steps[path]), list(steps))))
        judged += [(manifest, True) for step, manifest in self._kept_for_good.items() if step in found]
        ours, whole = [manifest for manifest, _ in judged], [manifest for manifest, is_whole in judged if is_whole]
        if self.committer.writes_in_place and retention.keep_every:  # or each save would ask the store about them all
            self._kept_for_good = {each.step: each for each in whole if not each.step % retention.keep_every}
        # One that has lost a file must not stand in for a whole one.
        kept = retention.kept(ours) | retention.kept(whole)
        doomed = [manifest for manifest in ours if manifest.step not in kept]
        for manifest in doomed:
            logger.info("Removing %s.", self.path(manifest.step))
        self.committer.remove(doomed, keep_user_files=not self._of_framework)

    def _judge(self, path: str, step: int) -> tuple[Manifest, bool] | None:
        """What retention is to know of it, and whether it is whole. None for what retention must leave alone."""
        try:
            if fs.is_link(path):
                return None
            layout = detect(path)
            if (manifest := layout.manifest) is None:
                is_frameworks = self._of_framework and layout.is_finished
                return (Manifest(step, 0, "", {}, [], {}, {}), True) if is_frameworks else None
            is_whole = next(check(layout, Scope(Depth.SIZES, Purpose.LOAD)), None) is None
            return (manifest, is_whole) if manifest.step == step else None
        except CheckpointError:  # its manifest is damaged, or of a newer version
            return None
        except PermissionError as error:  # as when a bucket's rule has archived it
            logger.info("%s is kept, since it cannot be read: %s", path, error)
            return None

"""A place that training checkpoints are saved to: a run's folder, or one checkpoint under a name of its own."""

import contextlib
import os
from abc import ABC, abstractmethod
from collections.abc import Iterator

from safeckpt.commit.folders import FolderCommitter
from safeckpt.commit.in_place import InPlaceCommitter
from safeckpt.commit.link import LinkCommitter
from safeckpt.commit.rename import RenameCommitter
from safeckpt.errors import CheckpointError
from safeckpt.format.manifest import Manifest
from safeckpt.layouts.native import own_manifest
from safeckpt.runs.retention import Retention
from safeckpt.runtime.log import logger
from safeckpt.storage import fs
from safeckpt.storage.common.names import RUN_LOCK
from safeckpt.storage.lock import acquire


class SaveDir(ABC):
    """A `Destination` for the committer that suits its storage."""

    root: str
    work_dir: str
    is_named: bool
    committer: FolderCommitter
    """Only while it is `locked`."""

    @abstractmethod
    def path(self, step: int) -> str: ...

    @abstractmethod
    def paths(self) -> list[str]: ...

    def within(self, name: str) -> str:
        """Ranks may reach the root by different paths, so they exchange relative ones."""
        return fs.absolute(fs.join(self.root, name))

    def manifest_of(self, step: int) -> Manifest | None:
        """That of the checkpoint which a save of `step` would replace."""
        return own_manifest(self.path(step), None if self.is_named else step)

    def quarantine_later(self, step: int, rollback_step: int | None) -> None:  # noqa: B027
        """Before a save: see to it that no stale checkpoint will outrank it."""

    def prune(self, retention: Retention) -> None:  # noqa: B027
        """Remove what `retention` does not keep."""

    def _work_dir_without_rename(self) -> str:
        return self.work_dir

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """What a killed writer has left is recovered first."""
        with contextlib.ExitStack() as held:
            for folder in [self.work_dir] if self.is_named else [self.root, self.work_dir]:
                fs.make_folder(folder, durable=True)
            held.callback(self._leave, self.work_dir)
            can_rename = fs.storage_of(self.root).can_rename(self.work_dir)
            if not can_rename and (other := self._work_dir_without_rename()) != self.work_dir:
                fs.make_folder(other, durable=True)
                held.callback(self._leave, other)
                self.work_dir = other
            lock = acquire(fs.join(self.work_dir, RUN_LOCK), as_lease=not can_rename, wait=False)
            held.callback(lock.close)
            if not lock.is_exclusive:
                logger.warning("%s: the file system has no locks, so a second run there would go unnoticed.", self.root)
            kind = InPlaceCommitter if not can_rename else LinkCommitter if self.is_named else RenameCommitter
            self.committer = kind(self, lock)
            self.committer.recover()
            yield

    def _leave(self, work_dir: str) -> None:
        if work_dir != self.root and fs.is_local(work_dir):
            with contextlib.suppress(OSError):  # it holds what was quarantined, or the next run's lock
                os.rmdir(work_dir)

    def clean_up(self, retention: Retention | None = None) -> None:
        """After a save. A failure here loses nothing, so it neither stops training nor hides the failure before it."""
        try:
            if retention is not None:
                self.prune(retention)
            elif fs.is_folder(self.root):  # the old checkpoint goes only once the new one's name is safe
                fs.sync_folder(self.root)
            self.committer.recover()
        except (OSError, CheckpointError) as error:
            logger.warning("Could not remove old checkpoints from %s: %s", self.root, error)

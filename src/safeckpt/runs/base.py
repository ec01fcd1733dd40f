"""A place that training checkpoints are saved to: a run's folder, or one checkpoint under a name of its own."""

import contextlib
import os
from abc import ABC, abstractmethod
from collections.abc import Iterator

from safeckpt.commit.folders import FolderCommitter
from safeckpt.commit.in_place import InPlaceCommitter
from safeckpt.commit.incremental import Donors, donors_among
from safeckpt.commit.link import LinkCommitter
from safeckpt.commit.rename import RenameCommitter
from safeckpt.errors import CheckpointError, LockLostError
from safeckpt.format.manifest import MANIFEST, Manifest
from safeckpt.layouts.native import own_manifest
from safeckpt.runs.retention import Retention
from safeckpt.runtime.log import logger
from safeckpt.storage import fs
from safeckpt.storage.common.names import RUN_LOCK
from safeckpt.storage.lock import Lock, acquire, blaming_a_lost_lock


class SaveDir(ABC):
    """A `Destination` for the committer that suits its storage."""

    root: str
    work_dir: str
    is_named: bool
    lock: Lock
    committer: FolderCommitter
    """These two only while it is `locked`."""
    _is_locked = False

    @abstractmethod
    def path(self, step: int) -> str: ...

    @abstractmethod
    def paths(self) -> list[str]: ...

    def within(self, name: str) -> str:
        """Ranks may reach the root by different paths, so they exchange relative ones."""
        return fs.absolute(fs.join(self.root, name))

    def beside(self, name: str) -> str:
        """As `within`, for the name of one of the `earlier` checkpoints."""
        return fs.join(fs.parent(self.path(0)), name)

    def manifest_of(self, step: int) -> Manifest | None:
        """That of the checkpoint which a save of `step` would replace."""
        return own_manifest(self.path(step), None if self.is_named else step)

    def checkpoints(self, above: int = -1) -> list[tuple[int, str]]:
        """The step and the folder of each that has a number, valid or not, newest first."""
        return []

    @abstractmethod
    def earlier(self) -> list[str]:
        """The checkpoints that this run has saved before, valid or not, newest first."""

    def donors_for(self, coming: Manifest, retention: Retention) -> Donors:
        """For an incremental save."""
        return donors_among(self.earlier(), {self.path(step) for step in self._steps_going(coming, retention)})

    def _steps_going(self, coming: Manifest, retention: Retention) -> list[int]:
        return [coming.step]

    def quarantine_later(self, step: int, rollback_step: int | None) -> bool:
        """Before a save: see to it that no stale checkpoint will outrank it. Returns whether there was one."""
        return False

    def prune(self, retention: Retention) -> None:  # noqa: B027
        """Remove what `retention` does not keep."""

    def _work_dir_without_rename(self) -> str:
        return self.work_dir

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """What a killed writer has left is recovered first."""
        if self._is_locked:
            yield
            return
        with contextlib.ExitStack() as held:
            for folder in [self.work_dir] if self.is_named else [self.root, self.work_dir]:
                fs.make_folder(folder, durable=True)
            held.callback(self._leave, self.work_dir)
            can_rename = fs.storage_of(self.root).can_rename(self.work_dir)
            if not can_rename and (other := self._work_dir_without_rename()) != self.work_dir:
                fs.make_folder(other, durable=True)
                held.callback(self._leave, other)
                self.work_dir = other
            path = fs.join(self.work_dir, RUN_LOCK)
            self.lock = lock = acquire(path, wait=False, as_lease=not can_rename, used_since=self._has_commit_since)
            held.callback(lock.close)
            kind = InPlaceCommitter if not can_rename else LinkCommitter if self.is_named else RenameCommitter
            self.committer = kind(self, lock.check)
            with blaming_a_lost_lock(lock.check):
                self.committer.recover()
            lock.check()  # which writes the lock, if there was no room for that before
            self._is_locked = True
            held.callback(setattr, self, "_is_locked", False)
            yield

    def _has_commit_since(self, nanoseconds: int) -> bool:
        manifests = filter(os.path.exists, (os.path.join(path, MANIFEST) for path in self.paths()))
        return any(os.stat(path).st_mtime_ns > nanoseconds for path in manifests)

    def _leave(self, work_dir: str) -> None:
        if work_dir != self.root and fs.is_local(work_dir):
            with contextlib.suppress(OSError):  # it holds what was quarantined, or the next run's lock
                os.rmdir(work_dir)

    def after_commit(self, retention: Retention) -> None:
        """A failure to remove loses nothing, so only the loss of the lock stops training."""
        with self._warning_of_failure():
            self.lock.announce(None)
            self.prune(retention)
            self.committer.recover()

    def clean_up(self) -> None:
        """After a save that may have failed, whose failure this must not hide."""
        with contextlib.suppress(LockLostError), self._warning_of_failure():
            if fs.is_folder(self.root):  # the old checkpoint goes only once the new one's name is safe
                fs.sync_folder(self.root)
            self.committer.recover()

    @contextlib.contextmanager
    def _warning_of_failure(self) -> Iterator[None]:
        try:
            with blaming_a_lost_lock(self.lock.check):
                yield
        except LockLostError:
            raise
        except (OSError, CheckpointError) as error:
            logger.warning("Could not remove old checkpoints from %s: %s", self.root, error)

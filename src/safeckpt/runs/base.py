"""What a save needs of the place that it goes to."""

import contextlib
import logging
import os
import secrets
from abc import ABC, abstractmethod
from contextlib import ExitStack
from functools import partial

from safeckpt.errors import CheckpointError
from safeckpt.format.manifest import MANIFEST, Manifest, dump_manifest
from safeckpt.layouts.native import check_complete, current, read_manifest
from safeckpt.runs.retention import Retention
from safeckpt.storage import fs
from safeckpt.storage.common.names import RUN_LOCK
from safeckpt.storage.lock import Lock, acquire

logger = logging.getLogger("safeckpt")
# Hub uploads skip names that start with an underscore.
WORKROOM = "_safeckpt"


class Folder(ABC):
    """Only the holder of the lock in `workroom` changes anything."""

    root: str
    workroom: str
    """Where the lock lies, and checkpoints while they are written or removed. On the root's file system."""

    lock: Lock
    renames = True
    """Whether a checkpoint is written aside, and then renamed."""

    @abstractmethod
    def without_rename(self) -> "Folder":
        """The same place, as it must be used in a store or on a mount of one."""

    @abstractmethod
    def path(self, step: int) -> str: ...

    @abstractmethod
    def manifest_of(self, step: int) -> Manifest | None:
        """That of the checkpoint which a save of `step` would replace."""

    @abstractmethod
    def clear_the_way(self, step: int, went_back_to: int | None) -> None:
        """Before a save: see to it that no stale checkpoint will outrank it."""

    @abstractmethod
    def publish(self, staged: str, step: int) -> None:
        """Commit a whole and synced folder."""

    @abstractmethod
    def retire(self, retention: Retention) -> None:
        """Hide what `retention` does not keep, for `sweep` to remove."""

    @abstractmethod
    def sweep(self) -> None:
        """Finish with all that is hidden. No save may be in flight."""

    def hidden_path(self, stage: str, step: int) -> str:
        return fs.join(self.workroom, f".safeckpt-{stage}-{step}-{secrets.token_hex(8)}")

    def make(self) -> None:
        fs.make_folder(self.workroom, durable=True)

    def taken(self, held: ExitStack) -> "Folder":
        """Lock it until `held` closes, and tidy it. The result is the one to go on with."""
        self.make()
        held.callback(self.leave)
        can_rename = fs.storage_of(self.root).can_rename(self.workroom)
        folder = self if can_rename else self.without_rename()
        if folder.workroom != self.workroom:
            folder.make()
            held.callback(folder.leave)
        folder.lock = acquire(fs.join(folder.workroom, RUN_LOCK), as_lease=not can_rename, wait=False)
        if not folder.lock.is_exclusive:
            logger.warning(
                "%s: the file system has no locks, so a second run there would go unnoticed.", folder.workroom
            )
        held.callback(folder.lock.close)
        folder.sweep()
        return folder

    def stage(self, step: int) -> str:
        """The folder that the files of a save go to."""
        os.mkdir(staged := self.hidden_path("new", step))
        return staged

    def commit(self, staged: str, step: int, manifest: Manifest) -> None:
        """All of its files are written and synced."""
        write_manifest = partial(fs.write_new, fs.join(staged, MANIFEST), dump_manifest(manifest))
        if self.renames:
            write_manifest()
        for folder in (*manifest.folders, ""):
            fs.sync_folder(fs.join(staged, folder))
        check_complete(staged, manifest)
        if not self.renames:  # the manifest alone commits
            self.check_still_held()
            write_manifest()
            fs.sync_folder(staged)
        self.publish(staged, step)

    def check_still_held(self) -> None:
        self.lock.check()

    def _sync_move(self, other: str) -> None:
        """After a rename between the workroom and the folder `other`."""
        for folder in {self.workroom, other}:
            fs.sync_folder(folder)

    def leave(self) -> None:
        if self.workroom != self.root and fs.is_local(self.workroom):
            with contextlib.suppress(OSError):  # it holds what was set aside, or the next run's lock
                os.rmdir(self.workroom)


def own_manifest(path: str, step: int | None = None) -> Manifest | None:
    """None for anything that this version cannot show to be a checkpoint of this step, written here."""
    try:
        manifest = None if fs.is_link(path) else read_manifest(current(path))
    except CheckpointError:
        return None
    return manifest if manifest is not None and step in (None, manifest.step) else None

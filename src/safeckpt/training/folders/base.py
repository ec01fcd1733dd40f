"""What a save needs of the place that it goes to."""

import contextlib
import os
import secrets
from abc import ABC, abstractmethod

from safeckpt.engine.training_folder import read_manifest
from safeckpt.errors import CheckpointError
from safeckpt.format.manifest import Manifest
from safeckpt.storage import syscalls
from safeckpt.storage.publish import make_folder
from safeckpt.training.retention import Retention

# Hub uploads skip names that start with an underscore.
WORKROOM = "_safeckpt"


class Folder(ABC):
    """Only the holder of the lock in `workroom` changes anything."""

    root: str
    workroom: str
    """Where the lock lies, and checkpoints while they are written or removed. On the root's file system."""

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
        return os.path.join(self.workroom, f".safeckpt-{stage}-{step}-{secrets.token_hex(8)}")

    def make(self) -> None:
        make_folder(self.workroom, durable=True)

    def _sync_move(self, other: str) -> None:
        """After a rename between the workroom and the folder `other`."""
        for folder in {self.workroom, other}:
            syscalls.sync_folder(folder)

    def leave(self) -> None:
        if self.workroom != self.root:
            with contextlib.suppress(OSError):  # it holds what was set aside, or the next run's lock
                os.rmdir(self.workroom)


def own_manifest(path: str, step: int | None = None) -> Manifest | None:
    """None for anything that this version cannot show to be a checkpoint of this step, written here."""
    try:
        manifest = None if os.path.islink(path) else read_manifest(path)
    except CheckpointError:
        return None
    return manifest if manifest is not None and step in (None, manifest.step) else None

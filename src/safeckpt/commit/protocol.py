"""The one rule by which a folder of files becomes a checkpoint. Committers differ only in how they publish."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from safeckpt.format.manifest import Manifest, dump_manifest
from safeckpt.layouts.native import wrong_sizes
from safeckpt.storage import fs
from safeckpt.storage.common.interface import Fence


@dataclass(frozen=True)
class Staged:
    """Files that are written and synced, and that no reader finds yet."""

    folder: str
    sizes: Mapping[str, int]
    unsynced: Sequence[str]
    """The folders within, inner ones first, whose names must be on the disk before anything points to them."""
    step: int = 0
    manifest: bytes | None = None

    @classmethod
    def of(cls, folder: str, manifest: Manifest) -> "Staged":
        sizes, folders = manifest.sizes(manifest.needed), [*manifest.folders, ""]
        return cls(folder, sizes, folders, manifest.step, dump_manifest(manifest))


class Committer(ABC):
    """It passes its `fence` before each change. What it is to remove it lists before that, or a successor's files
    could be among it.
    """

    fence: Fence

    def prepare(self, staged: Staged) -> None:  # noqa: B027
        """Add what belongs among the staged files."""

    @abstractmethod
    def publish(self, staged: Staged) -> None:
        """A kill or a power cut at any moment must leave the old checkpoint or the new one. It ends with a sync."""

    @abstractmethod
    def recover(self) -> None:
        """Finish what a killed writer had committed, and remove what it had not. No save may be in flight."""


def commit(committer: Committer, staged: Staged) -> None:
    committer.prepare(staged)
    for name in staged.unsynced:
        fs.sync_folder(fs.join(staged.folder, name))
    for error in wrong_sizes(staged.folder, staged.sizes):
        raise error
    committer.fence()
    committer.publish(staged)

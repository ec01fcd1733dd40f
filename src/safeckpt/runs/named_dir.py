"""One checkpoint under a name of the user's choosing.

A folder that exists may be a mount point or the working directory, and hold other files, so it is never
renamed. The new checkpoint is committed as a subfolder, which readers prefer, and then linked into place.
"""

import contextlib
import os
import shutil

from safeckpt.commit import in_place
from safeckpt.format.manifest import MANIFEST, Manifest
from safeckpt.layouts.huggingface import training_members
from safeckpt.layouts.native import INCOMING, read_manifest
from safeckpt.runs.base import WORKROOM, Folder, own_manifest
from safeckpt.runs.retention import Retention
from safeckpt.storage import fs
from safeckpt.storage.local import temp_files


class SingleFolder(Folder):
    def __init__(self, path: str) -> None:
        self.root = fs.real(path)
        beside = fs.join(fs.parent(self.root), f".safeckpt-{os.path.basename(self.root)}")
        inside = fs.exists(self.root) and not fs.is_folder(beside)  # which a killed save has left
        self.workroom = fs.join(self.root, WORKROOM) if inside else beside
        self._incoming = fs.join(self.root, INCOMING)

    def without_rename(self) -> Folder:
        return UnrenamedSingleFolder(self.root)

    def path(self, step: int) -> str:
        return self.root

    def manifest_of(self, step: int) -> Manifest | None:
        return own_manifest(self.root)

    def clear_the_way(self, step: int, went_back_to: int | None) -> None:
        """There is no other checkpoint."""

    def retire(self, retention: Retention) -> None:
        """There is no other checkpoint."""

    def publish(self, staged: str, step: int) -> None:
        target = self._incoming if fs.exists(self.root) else self.root
        os.rename(staged, target)
        self._sync_move(fs.parent(target))
        self.sweep()

    def sweep(self) -> None:
        if fs.is_folder(self._incoming):
            self._move_in(read_manifest(self._incoming))
            os.rename(self._incoming, self.hidden_path("old", 0))
            self._sync_move(self.root)
        temp_files.sweep(self.workroom)
        for name in fs.listdir(self.workroom):
            if name.startswith((".safeckpt-new-", ".safeckpt-old-")):
                shutil.rmtree(fs.join(self.workroom, name))

    def _other_tools_state(self) -> list[str]:
        """Stock code would take another tool's optimizer for the new weights' own."""
        members = training_members(self.root, need_weights=False) if fs.is_folder(self.root) else {}
        return [os.path.basename(file) for key, file in members.items() if key != "model"]

    def _move_in(self, new: Manifest) -> None:
        old = own_manifest(self.root)
        for name in {*(old.files if old else ()), *self._other_tools_state()} - new.files.keys():
            with contextlib.suppress(FileNotFoundError):
                os.unlink(fs.join(self.root, name))
        for name in (*new.files, MANIFEST):
            self._place(name)
        for name in (*new.folders, ""):
            fs.sync_folder(fs.join(self.root, name))

    def _place(self, name: str) -> None:
        source, target = fs.join(self._incoming, name), fs.join(self.root, name)
        os.makedirs(fs.parent(target), exist_ok=True)
        with contextlib.suppress(FileNotFoundError):
            os.unlink(target)
        try:
            os.link(source, target)
        except OSError:  # a file system without hard links. Any other cause fails the copy too
            shutil.copyfile(source, target)
            fs.sync_written(target)


class UnrenamedSingleFolder(SingleFolder):
    """In a store, or on a mount of one."""

    renames = False

    def __init__(self, path: str) -> None:
        super().__init__(path)
        self.workroom = fs.join(fs.parent(self.root), f".safeckpt-{os.path.basename(self.root)}")

    def stage(self, step: int) -> str:
        self.sweep()
        return in_place.begin(self.root, beside_what_is_there=bool(fs.files_in(self.root)))

    def publish(self, staged: str, step: int) -> None:
        self.sweep()

    def sweep(self) -> None:
        self.check_still_held()
        in_place.settle(self.root, self._other_tools_state())

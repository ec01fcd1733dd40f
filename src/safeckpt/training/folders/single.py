"""One checkpoint under a name of the user's choosing.

A folder that exists may be a mount point or the working directory, and hold other files, so it is never
renamed. The new checkpoint is committed as a subfolder, which readers prefer, and then linked into place.
"""

import contextlib
import os
import shutil

from safeckpt.engine.foreign.folders import training_members
from safeckpt.engine.training_folder import INCOMING, read_manifest
from safeckpt.format.manifest import MANIFEST, Manifest
from safeckpt.storage import syscalls
from safeckpt.storage.publish import sync_written
from safeckpt.training.folders.base import WORKROOM, Folder, own_manifest
from safeckpt.training.retention import Retention


class SingleFolder(Folder):
    def __init__(self, path: str) -> None:
        self.root = os.path.realpath(path)
        parent, name = os.path.split(self.root)
        beside = os.path.join(parent, f".safeckpt-{name}")
        inside = os.path.lexists(self.root) and not os.path.isdir(beside)  # which a killed save has left
        self.workroom = os.path.join(self.root, WORKROOM) if inside else beside
        self._incoming = os.path.join(self.root, INCOMING)

    def path(self, step: int) -> str:
        return self.root

    def manifest_of(self, step: int) -> Manifest | None:
        return own_manifest(self.root)

    def clear_the_way(self, step: int, went_back_to: int | None) -> None:
        """There is no other checkpoint."""

    def retire(self, retention: Retention) -> None:
        """There is no other checkpoint."""

    def publish(self, staged: str, step: int) -> None:
        target = self._incoming if os.path.lexists(self.root) else self.root
        os.rename(staged, target)
        self._sync_move(os.path.dirname(target))
        self.sweep()

    def sweep(self) -> None:
        if os.path.isdir(self._incoming):
            self._move_in(read_manifest(self._incoming))
            os.rename(self._incoming, self.hidden_path("old", 0))
            self._sync_move(self.root)
        for name in os.listdir(self.workroom):
            if name.startswith((".safeckpt-new-", ".safeckpt-old-")):
                shutil.rmtree(os.path.join(self.workroom, name))

    def _move_in(self, new: Manifest) -> None:
        old = own_manifest(self.root)
        # Stock code would take another tool's optimizer for these weights' own.
        stock = [file for key, file in training_members(self.root, need_weights=False).items() if key != "model"]
        for name in {*(old.files if old else ()), *map(os.path.basename, stock)} - new.files.keys():
            with contextlib.suppress(FileNotFoundError):
                os.unlink(os.path.join(self.root, name))
        for name in (*new.files, MANIFEST):
            self._place(name)
        for name in (*new.folders, ""):
            syscalls.sync_folder(os.path.join(self.root, name))

    def _place(self, name: str) -> None:
        source, target = os.path.join(self._incoming, name), os.path.join(self.root, name)
        os.makedirs(os.path.dirname(target), exist_ok=True)
        with contextlib.suppress(FileNotFoundError):
            os.unlink(target)
        try:
            os.link(source, target)
        except OSError:  # a file system without hard links. Any other cause fails the copy too
            shutil.copyfile(source, target)
            sync_written(target)

"""Committing into a folder that exists.

That may be a mount point or the working directory, and hold other files, so it is never renamed. The new checkpoint is
committed as a subfolder, which readers prefer, and then linked into place.
"""

import os
import shutil
from contextlib import suppress

from safeckpt.commit.folders import hidden_in
from safeckpt.commit.protocol import Staged
from safeckpt.commit.rename import RenameCommitter
from safeckpt.format.manifest import MANIFEST
from safeckpt.layouts.framework import outdated_by_a_save
from safeckpt.layouts.native import own_manifest, read_manifest
from safeckpt.storage import fs
from safeckpt.storage.common.names import INCOMING
from safeckpt.storage.local import atomic


class LinkCommitter(RenameCommitter):
    def publish(self, staged: Staged) -> None:
        """Without a manifest no reader would prefer the subfolder, so then the folder must be new or empty."""
        root = self.destination.root
        target = fs.join(root, INCOMING) if staged.manifest is not None and fs.exists(root) else root
        os.rename(staged.folder, target)
        self._sync_move(fs.parent(target))
        self.recover()

    def recover(self) -> None:
        root = self.destination.root
        if fs.is_folder(incoming := fs.join(root, INCOMING)):
            _move_in(incoming, root)
            os.rename(incoming, self._hidden("old", 0))
            self._sync_move(root)
        atomic.sweep(self.destination.work_dir)
        for stage, _, path in hidden_in(self.destination.work_dir):
            if stage != "replaced":
                shutil.rmtree(path)


def _move_in(incoming: str, root: str) -> None:
    new, old = read_manifest(incoming), own_manifest(root)
    for name in {*(old.files if old else ()), *outdated_by_a_save(root)} - new.files.keys():
        with suppress(FileNotFoundError):
            os.unlink(fs.join(root, name))
    for name in (*new.files, MANIFEST):
        source, target = fs.join(incoming, name), fs.join(root, name)
        os.makedirs(fs.parent(target), exist_ok=True)
        with suppress(FileNotFoundError):
            os.unlink(target)
        try:
            os.link(source, target)
        except OSError:  # a file system without hard links. Any other cause fails the copy too
            shutil.copyfile(source, target)
            fs.sync_written(target)
    for name in (*new.folders, ""):
        fs.sync_folder(fs.join(root, name))

"""Committing into a folder that exists.

That may be a mount point or the working directory, and hold other files, so it is never renamed. The new checkpoint is
committed as a subfolder, which readers prefer, and then linked into place.
"""

import os
import shutil

from safeckpt.commit.folders import hidden_in, replace_from
from safeckpt.commit.protocol import Staged
from safeckpt.commit.rename import RenameCommitter
from safeckpt.layouts.framework import outdated_by_a_save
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
        self.lock.check()
        root = self.destination.root
        if fs.is_folder(incoming := fs.join(root, INCOMING)):
            replace_from(incoming, root, outdated_by_a_save(root), _link)
            os.rename(incoming, self._hidden("old", 0))
            self._sync_move(root)
        atomic.sweep(self.destination.work_dir)
        for stage, _, path in hidden_in(self.destination.work_dir):
            if stage != "replaced":
                shutil.rmtree(path)


def _link(source: str, target: str) -> None:
    os.makedirs(fs.parent(target), exist_ok=True)
    fs.remove(target)
    try:
        os.link(source, target)
    except OSError:  # a file system without hard links. Any other cause fails the copy too
        fs.copy(source, target)

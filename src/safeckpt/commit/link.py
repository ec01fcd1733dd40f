"""Committing into a folder that exists.

That may be a mount point or the working directory, and hold other files, so it is never renamed. The new checkpoint is
committed as a subfolder, which readers prefer, and then linked into place.
"""

import os

from safeckpt.commit.folders import hidden_in, replace_from
from safeckpt.commit.protocol import Staged
from safeckpt.commit.rename import RenameCommitter
from safeckpt.layouts.framework import outdated_by_a_save
from safeckpt.storage import fs
from safeckpt.storage.common import syscalls
from safeckpt.storage.common.interface import Fence
from safeckpt.storage.common.names import INCOMING
from safeckpt.storage.local.temporary import sweep


class LinkCommitter(RenameCommitter):
    def publish(self, staged: Staged) -> None:
        """Without a manifest no reader would prefer the subfolder, so then the folder must be new or empty."""
        root = self.destination.root
        target = fs.join(root, INCOMING) if staged.manifest is not None and fs.exists(root) else root
        syscalls.rename(staged.folder, target)
        self._sync_move(fs.parent(target))
        self.recover()

    def recover(self) -> None:
        root = self.destination.root
        if fs.is_folder(incoming := fs.join(root, INCOMING)):
            replace_from(incoming, root, outdated_by_a_save(root), _link, self.fence)
            self._rename(incoming, self._hidden("old", 0))
            self._sync_move(root)
        hidden = list(hidden_in(self.destination.work_dir))
        self.fence()
        sweep(self.destination.work_dir)
        for stage, _, path in hidden:
            if stage != "replaced":
                self._discard(stage, path)


def _link(source: str, target: str, fence: Fence) -> None:
    fs.remove(target, fence)
    os.makedirs(fs.parent(target), exist_ok=True)
    try:
        os.link(source, target)
    except OSError:  # a file system without hard links. Any other cause fails the copy too
        fs.copy(source, target, fence)

"""Committing by the rename of a folder. It is hidden while it is written or removed, so each visible one is whole."""

import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from safeckpt.commit import in_place
from safeckpt.commit.folders import FolderCommitter, hidden_in, holds_only_user_files, is_pinned
from safeckpt.commit.protocol import Staged
from safeckpt.format.manifest import MANIFEST, Manifest
from safeckpt.layouts.native import own_manifest
from safeckpt.runtime.log import logger
from safeckpt.storage import fs
from safeckpt.storage.common import syscalls
from safeckpt.storage.common.names import hidden_folder
from safeckpt.storage.local.temporary import sweep


class RenameCommitter(FolderCommitter):
    def _hidden(self, stage: str, step: int) -> str:
        return fs.join(self.destination.work_dir, hidden_folder(stage, step))

    def _sync_move(self, other: str) -> None:
        """After a rename between the work folder and `other`."""
        for folder in {self.destination.work_dir, other}:
            fs.sync_folder(folder)

    def _rename(self, source: str, target: str) -> None:
        self.fence()
        syscalls.rename(source, target)

    def begin(self, step: int) -> str:
        self.fence()
        os.mkdir(staged := self._hidden("new", step))
        return staged

    def prepare(self, staged: Staged) -> None:
        if staged.manifest is not None:
            fs.write_new(fs.join(staged.folder, MANIFEST), staged.manifest, self.fence)

    def publish(self, staged: Staged) -> None:
        root, new, final = self.destination.root, staged.folder, self.destination.path(staged.step)
        if holds_only_user_files(final) and set(fs.listdir(final)).isdisjoint(fs.listdir(new)):
            for name in fs.listdir(final):
                self._rename(fs.join(final, name), fs.join(new, name))
            os.rmdir(final)
        if fs.exists(final) and own_manifest(final, staged.step) is None:
            self._evict(staged.step)
        if not fs.exists(final):
            self._rename(new, final)
        elif not syscalls.exchange(new, final):
            # Until the second rename, a listing finds the old one under its hidden name.
            self._rename(final, fs.join(root, hidden_folder("replaced", staged.step)))
            syscalls.rename(new, final)
        self._sync_move(root)

    def _move(self, path: str, place: str) -> None:
        self._rename(path, place)
        fs.sync_folder(fs.parent(place))
        fs.sync_folder(self.destination.root)

    def remove(self, checkpoints: Sequence[Manifest], *, keep_user_files: bool) -> None:
        hidden = []
        for manifest in checkpoints:
            path = self.destination.path(manifest.step)
            with suppress(FileNotFoundError):
                if keep_user_files and _user_files(path, manifest):
                    in_place.finish(path, self.fence)
                    in_place.remove(path, manifest, self.fence, keep_user_files=True)
                    continue
                self._rename(path, old := self._hidden("old", manifest.step))
                if is_pinned(old):
                    syscalls.rename(old, path)
                else:
                    hidden.append(old)
        if hidden:
            self._sync_move(self.destination.root)
        for path in hidden:
            with _warning_of_failure(path):
                self._discard("old", path)

    def recover(self) -> None:
        destination = self.destination
        folders = {destination.root, destination.work_dir}
        hidden = [found for folder in folders for found in hidden_in(folder)]
        self.fence()
        for folder in folders:
            sweep(folder)
        for stage, step, path in hidden:
            if stage == "replaced" and not fs.exists(destination.path(step)):
                self._rename(path, destination.path(step))
        for path in filter(in_place.is_leftover, destination.paths()):
            in_place.finish(path, self.fence)
        for stage, step, path in hidden:
            with _warning_of_failure(path):
                if fs.exists(path) and (stage == "old" or self._pass_on_user_files(path, step)):
                    self._discard(stage, path)

    def _discard(self, stage: str, path: str) -> None:
        """Under another name, or a stalled writer that wakes meanwhile could publish what is left of it."""
        if stage == "new":
            with syscalls.unless_refused(syscalls.FULL):
                self._rename(path, old := self._hidden("old", 0))
                path = old
        with suppress(FileNotFoundError):  # the run and `prune` have both come to remove it
            shutil.rmtree(path)

    def _pass_on_user_files(self, path: str, step: int) -> bool:
        """Move what others put in a replaced folder to its successor. False if the folder had to be kept."""
        manifest, successor = own_manifest(path, step), self.destination.path(step)
        moves = {name: fs.join(successor, name) for name in (_user_files(path, manifest) if manifest else ())}
        if any(fs.exists(new) or not fs.is_folder(fs.parent(new)) for new in moves.values()):
            logger.warning("A replaced checkpoint holds other files, and is kept as %s.", self.quarantine(step, path))
            return False
        for name, new in moves.items():
            self._rename(fs.join(path, name), new)
        return True


@contextmanager
def _warning_of_failure(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:  # no reason to stop training, and the next save tries again
        logger.warning("Could not remove %s: %s", path, error)


def _user_files(path: str, manifest: Manifest) -> list[str]:
    """The files and folders in a checkpoint that its manifest does not account for."""
    own = {os.path.normpath(name) for name in (MANIFEST, *manifest.files, *manifest.folders)}
    folders = [name for name in ("", *manifest.folders) if fs.is_folder(fs.join(path, name))]
    links = [name for name in folders if name and fs.is_link(fs.join(path, name))]
    held = (fs.join(name, inner) for name in folders for inner in fs.listdir(fs.join(path, name)))
    # NFS renames a removed file that someone has open, and removes it later.
    return links + [n for n in held if os.path.normpath(n) not in own and not os.path.basename(n).startswith(".nfs")]

"""Committing where nothing can be renamed, as in a store. The manifest goes last, and alone makes a checkpoint.

A mark lies in the folder from before the first file is written until the manifest is, and from before the manifest is
removed until the last file is. So what a killed writer leaves is told from damage. The mark lists the files that are
someone else's.
"""

import json
import shutil
from collections.abc import Collection, Sequence

from safeckpt.commit.folders import FolderCommitter, hidden_in, holds_only_user_files, is_pinned, replace_from
from safeckpt.commit.protocol import Staged
from safeckpt.errors import some_of
from safeckpt.format.manifest import MANIFEST, Manifest
from safeckpt.layouts.framework import outdated_by_a_save
from safeckpt.layouts.native import is_committed, own_manifest
from safeckpt.runtime.log import logger
from safeckpt.storage import fs
from safeckpt.storage.common.interface import Fence
from safeckpt.storage.common.names import INCOMING, UNFINISHED, temporary_file
from safeckpt.storage.local.temporary import sweep


class InPlaceCommitter(FolderCommitter):
    writes_in_place = True
    _touched: set[str] | None = None
    """The folders that may have a mark. None until all have been looked at."""

    def _touch(self, path: str) -> None:
        self.fence()
        if self._touched is not None:
            self._touched.add(path)
        self._finish(path)

    def _finish(self, path: str) -> None:
        finish(path, self.fence, outdated_by_a_save(path) if self.destination.is_named else ())

    def begin(self, step: int) -> str:
        """A checkpoint that replaces other files is committed in a subfolder, and then copied up."""
        self._touch(path := self.destination.path(step))
        is_in_the_way = not self.destination.is_named and own_manifest(path, step) is None and fs.exists(path)
        if is_in_the_way and not holds_only_user_files(path):
            self._evict(step)
        _mark(path, held := fs.files_in(path), self.fence)
        fs.make_folder(staged := fs.join(path, INCOMING) if held else path, durable=True)
        return staged

    def publish(self, staged: Staged) -> None:
        assert staged.manifest is not None
        fs.write_new(fs.join(staged.folder, MANIFEST), staged.manifest, self.fence)
        fs.sync_folder(staged.folder)
        self._finish(self.destination.path(staged.step))

    def _move(self, path: str, place: str) -> None:
        self._touch(path)
        for name in sorted(fs.files_in(path), key=MANIFEST.__eq__):
            fs.copy(fs.join(path, name), fs.join(place, name), self.fence)
        _mark(path, (), self.fence)
        fs.remove(fs.join(path, MANIFEST), self.fence)
        fs.sync_folder(path)
        self._finish(path)

    def remove(self, checkpoints: Sequence[Manifest], *, keep_user_files: bool) -> None:
        for manifest in checkpoints:
            self._touch(path := self.destination.path(manifest.step))
            remove(path, manifest, self.fence, keep_user_files=keep_user_files)

    def recover(self) -> None:
        self.fence()
        destination = self.destination
        paths = destination.paths() if self._touched is None else list(self._touched)
        fs.for_each(self._finish, paths)
        self._touched = set()
        if fs.is_local(destination.root) and not destination.is_named:  # a kill can leave an empty folder, or a trial
            sweep(destination.work_dir)
            trials = [path for stage, _, path in hidden_in(destination.work_dir) if stage == "old"]
            for path in (*trials, *(path for path in paths if fs.is_folder(path) and not fs.files_in(path))):
                self.fence()
                shutil.rmtree(path, ignore_errors=True)


def _mark(path: str, user_files: Collection[str], fence: Fence) -> None:
    # With a name of its own in it, so that a stalled writer cannot take another's mark for the one it meant to remove.
    content = json.dumps([*sorted(user_files), temporary_file()]).encode()
    fence()
    fs.write_new(fs.join(path, UNFINISHED), content)
    fs.sync_folder(path)
    fs.sync_folder(fs.parent(path))


def remove(path: str, manifest: Manifest, fence: Fence, *, keep_user_files: bool) -> None:
    """Unless it is pinned by the time that it is marked. Whoever pins it later sees the mark."""
    held = set(fs.files_in(path))
    own = held & {MANIFEST, *manifest.files} if keep_user_files else held
    try:
        _mark(path, held - own, fence)
    except OSError:
        if is_committed(path) and not fs.is_file(fs.join(path, UNFINISHED)):
            raise
        return  # the run and `prune` have both come to remove it
    if not is_pinned(path):
        fs.remove(fs.join(path, MANIFEST), fence)
        fs.sync_folder(path)
        fs.remove_files(path, own - {MANIFEST, UNFINISHED}, fence)
        fs.sync_folder(path)
    fs.remove_files(path, [UNFINISHED], fence)


def is_leftover(path: str) -> bool:
    """Whether the folder holds only what a killed writer left."""
    if fs.is_file(fs.join(path, UNFINISHED)):
        return not is_committed(path) and not is_committed(fs.join(path, INCOMING))
    # Some stores go on listing a folder after its last file has gone.
    return not fs.is_local(path) and not fs.is_file(fs.join(path, MANIFEST)) and not fs.exists(path)


def finish(path: str, fence: Fence, outdated: Collection[str] = ()) -> None:
    """Finish what was committed, and remove what was not. `outdated` are other tools' files that must not stay."""
    if not fs.is_file(mark := fs.join(path, UNFINISHED)):
        return
    fs.storage_of(path).drop_unfinished(path, fence)
    if is_committed(incoming := fs.join(path, INCOMING)):
        replace_from(incoming, path, outdated, fs.copy, fence)
        fs.remove(fs.join(incoming, MANIFEST), fence)
    fs.remove_files(incoming, fs.files_in(incoming), fence, may_return=True)
    if not is_committed(path):
        try:
            spared = {UNFINISHED, *json.loads(fs.read(mark))}
        except FileNotFoundError:  # `prune` was at work, and is done
            return
        except (ValueError, TypeError):  # it was cut short, so nothing came after it
            spared = set(fs.files_in(path))
        if left := set(fs.files_in(path)) - spared:
            logger.info("Removing %s from %s, which is no checkpoint.", some_of(sorted(left)), path)
        fs.remove_files(path, left, fence, may_return=True)
        fs.sync_folder(path)
    fs.remove_files(path, [UNFINISHED], fence)

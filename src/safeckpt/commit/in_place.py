"""One checkpoint's folder, where nothing can be renamed. The manifest alone says whether it is a checkpoint.

A mark lies in the folder from before the first file is written until the manifest is, and from before the manifest is
removed until the last file is. So what a killed writer leaves is told from damage. The mark lists the files that are
someone else's.
"""

import json
import logging
from collections.abc import Collection

from safeckpt.errors import CheckpointError, some_of
from safeckpt.format.manifest import MANIFEST
from safeckpt.layouts.native import INCOMING, UNFINISHED, is_committed, read_manifest
from safeckpt.storage import fs

logger = logging.getLogger("safeckpt")


def _mark(path: str, strangers: Collection[str]) -> None:
    fs.write_new(fs.join(path, UNFINISHED), json.dumps(sorted(strangers)).encode())
    fs.sync_folder(path)
    fs.sync_folder(fs.parent(path))


def begin(path: str, *, beside_what_is_there: bool) -> str:
    """The folder to write to. A checkpoint that replaces another is committed in a subfolder, and then copied up."""
    settle(path)
    _mark(path, fs.files_in(path))
    if beside_what_is_there:
        path = fs.join(path, INCOMING)
    fs.make_folder(path, durable=True)
    return path


def remove(path: str, strangers: Collection[str]) -> None:
    settle(path)
    _mark(path, strangers)
    fs.remove(fs.join(path, MANIFEST))
    fs.sync_folder(path)
    settle(path)


def is_leftover(path: str) -> bool:
    """Whether the folder holds only what a killed writer left."""
    if fs.is_file(fs.join(path, UNFINISHED)):
        return not is_committed(path) and not is_committed(fs.join(path, INCOMING))
    # Some stores go on listing a folder after its last file has gone.
    return not fs.is_local(path) and not fs.is_file(fs.join(path, MANIFEST)) and not fs.exists(path)


def settle(path: str, outdated: Collection[str] = ()) -> None:
    """Finish what was committed, and remove what was not. `outdated` are other tools' files that must not stay."""
    if not fs.is_file(mark := fs.join(path, UNFINISHED)):
        return
    fs.storage_of(path).drop_unfinished(path)
    if is_committed(incoming := fs.join(path, INCOMING)):
        _copy_up(incoming, path, outdated)
    fs.remove(fs.join(incoming, MANIFEST))
    fs.remove_files(incoming, fs.files_in(incoming))
    if not is_committed(path):
        try:
            spared = {UNFINISHED, *json.loads(fs.read(mark))}
        except (ValueError, TypeError):  # it was cut short, so nothing came after it
            spared = set(fs.files_in(path))
        if left := set(fs.files_in(path)) - spared:
            logger.info("Removing %s from %s, which is no checkpoint.", some_of(sorted(left)), path)
        fs.remove_files(path, left)
        fs.sync_folder(path)
    fs.remove_files(path, [UNFINISHED])


def _copy_up(incoming: str, path: str, outdated: Collection[str]) -> None:
    new = read_manifest(incoming)
    try:
        outdated = {*outdated, *read_manifest(path).files}
    except CheckpointError:
        outdated = set(outdated)
    fs.for_each(fs.remove, [fs.join(path, name) for name in outdated - new.files.keys()])
    fs.remove(fs.join(path, MANIFEST))
    for name in new.files:
        fs.copy(fs.join(incoming, name), fs.join(path, name))
    for name in (*new.folders, ""):
        fs.sync_folder(fs.join(path, name))
    fs.copy(fs.join(incoming, MANIFEST), fs.join(path, MANIFEST))
    fs.sync_folder(path)

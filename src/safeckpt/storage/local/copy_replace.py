"""Replacing a file on a mount that has no rename.

The new file is whole under a temporary name. A note beside the target names it, and then it is copied over the
target. If the writer dies meanwhile, readers follow the note, and the next writer finishes the copy.
"""

import contextlib
import io
import os
from collections.abc import Iterable

from safeckpt.storage.common import syscalls
from safeckpt.storage.common.names import PENDING

_TELLING = 1 << 16
_PIECE = 8 << 20


def _note_of(path: str) -> str:
    folder, name = os.path.split(path)
    return os.path.join(folder, PENDING + name)


def _noted(path: str) -> str | None:
    """The whole file that is to become `path`."""
    if not os.path.exists(note := _note_of(path)):
        return None
    with contextlib.suppress(FileNotFoundError), open(note, "rb") as file:
        whole = os.path.join(os.path.dirname(path), os.path.basename(os.fsdecode(file.read(200))))
        return whole if os.path.isfile(whole) else None
    return None


def to_read(path: str) -> str:
    """`path`, unless a copy over it has been cut off."""
    with contextlib.suppress(FileNotFoundError):
        if (whole := _noted(path)) and (not os.path.exists(path) or _is_start_of(path, whole)):
            return whole
    return path


def _is_start_of(short: str, whole: str) -> bool:
    """As opposed to a file that someone has put there since. Ours start with their checksum."""
    with open(short, "rb") as ours, open(whole, "rb") as theirs:
        return os.path.getsize(short) < os.path.getsize(whole) and theirs.read(_TELLING).startswith(ours.read(_TELLING))


def with_noted(folder: str, names: list[str]) -> list[str]:
    """A listing, with the files that a cut copy has left missing."""
    noted = (name.removeprefix(PENDING) for name in names if name.startswith(PENDING))
    return [*names, *(name for name in noted if name not in names and _noted(os.path.join(folder, name)))]


def needed_in(folder: str, names: Iterable[str]) -> set[str]:
    targets = (os.path.join(folder, name.removeprefix(PENDING)) for name in names if name.startswith(PENDING))
    return {os.path.basename(whole) for whole in map(_noted, targets) if whole}


def replace_by_copy(whole: str, target: str) -> None:
    with opened_anew(_note_of(target)) as note:
        note.write(os.fsencode(os.path.basename(whole)))
        syscalls.sync_file(note.fileno())
    syscalls.sync_folder(os.path.dirname(target))
    _copy(whole, target)
    forget(target)


def recover(target: str) -> None:
    """Before `target` is replaced again."""
    if (whole := to_read(target)) != target:
        _copy(whole, target)
    forget(target)


def forget(target: str) -> None:
    if os.path.exists(note := _note_of(target)):
        for path in filter(None, (_noted(target), note)):
            os.unlink(path)


def is_needed(whole: str, target: str) -> bool:
    return _noted(target) == whole


def _copy(source: str, target: str) -> None:
    with open(source, "rb") as whole, opened_anew(target) as file:
        while data := memoryview(whole.read(_PIECE)):
            while data:
                data = data[file.write(data) :]
        syscalls.sync_file(file.fileno())
    syscalls.sync_folder(os.path.dirname(target))


def opened_anew(path: str) -> io.FileIO:
    """Some mounts overwrite no file, and remove one."""
    try:
        return io.FileIO(path, "w")
    except OSError as error:
        if error.errno not in syscalls.REFUSED or not os.path.exists(path):
            raise
    os.unlink(path)
    return io.FileIO(path, "x")

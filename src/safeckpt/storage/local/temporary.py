"""Temporary files and folders. Their writer keeps them locked, so that the next can remove what a killed one left."""

import contextlib
import io
import os
import shutil
import time
from collections.abc import Iterator

from safeckpt.runtime.forks import not_inherited
from safeckpt.runtime.log import logger
from safeckpt.storage.common import interface, names, syscalls
from safeckpt.storage.common.names import SCRATCH_FOLDER, TEMPORARY_FILE, this_host
from safeckpt.storage.local import copy_replace

# Listing a crowded folder at every save would make filling it quadratic.
_CROWDED = 2000
_CROWDED_SWEEP_SECONDS = 60
# If the save would fail for lack of room, another host's file has to be idle for only this long.
_ABANDONED_WHEN_FULL_SECONDS = 30
_next_sweep: dict[str, float] = {}


def create_locked(path: str, *, private: bool) -> io.FileIO | None:
    """Create and lock `path`. None if another writer's sweep got to it between the two."""
    flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL | syscalls.BINARY
    file = io.FileIO(os.open(path, flags, 0o600 if private else 0o666), "w")
    if syscalls.lock_by_name(file.fileno(), path) is False:
        file.close()
        return None
    return file


@contextlib.contextmanager
def scratch_folder(folder: str) -> Iterator[str]:
    """A new folder within `folder`, for as long as the block takes."""
    sweep(folder)
    file = None
    while file is None:
        name = names.temporary_file()
        file = create_locked(os.path.join(folder, name), private=False)
    try:
        with not_inherited(file):
            os.mkdir(scratch := os.path.join(folder, names.scratch_folder(name)))
            try:
                yield scratch
            finally:
                shutil.rmtree(scratch)
    finally:
        with contextlib.suppress(FileNotFoundError):  # a sweep has come since it was unlocked
            os.unlink(os.path.join(folder, name))


def sweep(folder: str, room: int = 0) -> None:
    """Remove what dead writers left in `folder`, before `room` bytes are written. A failure is only logged."""
    if time.monotonic() < _next_sweep.get(folder, 0):
        return
    try:
        found = os.listdir(folder)
    except OSError as error:
        logger.debug("Could not look for temporary files in %s: %s", folder, error)
        return
    if len(found) >= _CROWDED:
        _next_sweep[folder] = time.monotonic() + _CROWDED_SWEEP_SECONDS
    for match in filter(None, map(TEMPORARY_FILE.fullmatch, set(found) - copy_replace.needed_in(folder, found))):
        with _logging_failure(path := os.path.join(folder, match[0])):
            is_full = shutil.disk_usage(folder).free < room
            patience = _ABANDONED_WHEN_FULL_SECONDS if is_full else interface.ABANDONED_AFTER_SECONDS
            _remove_if_abandoned(path, patience, same_host=match["host"] == this_host())
    for match in filter(None, map(SCRATCH_FOLDER.fullmatch, found)):
        with _logging_failure(path := os.path.join(folder, match[0])):
            if match["owner"]:
                is_abandoned = not os.path.exists(os.path.join(folder, names.temporary_file_of(match[0])))
            else:  # from 0.1.0
                is_abandoned = _idle_seconds(path) > interface.ABANDONED_AFTER_SECONDS
            if is_abandoned:
                shutil.rmtree(path)


@contextlib.contextmanager
def _logging_failure(path: str) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:  # just published, or swept by another writer
        pass
    except OSError as error:
        logger.info("Could not remove the temporary file %s: %s", path, error)


def _idle_seconds(file: str | int) -> float:
    return time.time() - os.stat(file).st_mtime


def _remove_if_abandoned(path: str, patience: float, *, same_host: bool) -> None:
    try:
        file = open(path, "r+b", buffering=0)  # noqa: SIM115
    except OSError as error:  # a mount of a bucket opens no file for writing a second time
        if error.errno not in syscalls.REFUSED:
            raise
        if _idle_seconds(path) > patience:
            os.unlink(path)
        return
    with file:
        locked, stale = syscalls.try_lock(file.fileno()), _idle_seconds(file.fileno()) > patience
        if locked and (same_host or stale):
            os.unlink(path)  # under the lock, so that a writer that has only just created it finds out
    if locked is None and stale:
        os.unlink(path)  # after closing, as Windows requires

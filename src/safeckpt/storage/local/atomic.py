"""Committing one file: write under a temporary name, sync, rename, and sync the folder."""

import contextlib
import errno
import io
import os
import shutil
import stat
import time
from collections.abc import Iterator
from functools import partial

from safeckpt.runtime.log import logger
from safeckpt.storage.common import interface, names, syscalls
from safeckpt.storage.common.interface import Sink, naming
from safeckpt.storage.common.names import TEMPORARY_FILE, this_host
from safeckpt.storage.local import copy_replace
from safeckpt.storage.local.files import LocalSink


@contextlib.contextmanager
def atomic_file(
    path: str, size: int, *, durable: bool, follow_link: bool = True, sync_name: bool = True
) -> Iterator[Sink]:
    """A sink whose contents replace `path` when the block ends, and vanish if it raises.

    `sync_name=False` is for a caller that syncs the folder itself, once for several files.
    """
    target = os.path.realpath(path) if follow_link else os.path.abspath(path)
    folder = os.path.dirname(target)
    with naming(path, saving=True):
        copy_replace.recover(target)
        old = None if os.path.islink(target) and not follow_link else _writable_status(target)
        sweep(folder)
        temporary = ""
        try:
            file = None
            while file is None:
                temporary = os.path.join(folder, names.temporary_file())
                file = _create_locked(temporary, private=old is not None)
            with contextlib.closing(LocalSink(path, file)) as sink:
                sink.prepare(temporary, size, durable=durable)
                yield sink
                sink.flush()
                if old is not None:
                    _inherit_access(temporary, old)
                if durable:
                    syscalls.sync_file(sink.fd)
                # The lock must outlive the temporary name, except on Windows, which has no such lock
                # and cannot rename an open file.
                if syscalls.fcntl is None:
                    sink.close()
                else:
                    os.close(os.dup(sink.fd))  # network file systems report failed writes on close
                try:
                    os.replace(temporary, target)
                except OSError as error:
                    if error.errno not in syscalls.NO_RENAME:
                        raise
                    sink.close()
                    copy_replace.replace_by_copy(temporary, target)
        except BaseException:
            with contextlib.suppress(OSError):  # the first failure is the one to report; a sweep follows
                if not copy_replace.is_needed(temporary, target):
                    os.unlink(temporary)
            raise
        if durable and sync_name:
            syscalls.sync_folder(folder)


@contextlib.contextmanager
def new_file(path: str, size: int) -> Iterator[Sink]:
    """A file in a folder that is not published yet. Its data is synced, and its name is not."""
    file = io.FileIO(path, "x")
    try:
        with contextlib.closing(LocalSink(path, file)) as sink:
            sink.prepare(path, size, durable=True)
            yield sink
            sink.flush()
            syscalls.sync_file(sink.fd)
    except BaseException:
        with contextlib.suppress(OSError):  # so that it can be tried again
            os.unlink(path)
        raise


def renames_folders(folder: str) -> bool:
    """Found by trying, under names that a run's sweep knows."""
    first, second = (os.path.join(folder, names.hidden_folder("old", 0)) for _ in range(2))
    os.mkdir(first)
    try:
        with syscalls.unless_refused(syscalls.NO_RENAME):
            io.FileIO(os.path.join(first, "file"), "x").close()
            os.rename(first, second)
            return True
        return False
    finally:
        for path in (first, second):
            with contextlib.suppress(OSError):  # a sweep follows
                shutil.rmtree(path)


def _writable_status(path: str) -> os.stat_result | None:
    try:
        status = os.stat(path)
    except FileNotFoundError:
        return None
    # A rename would replace a file that its owner has made read-only to protect it.
    if not os.access(path, os.W_OK, effective_ids=os.access in os.supports_effective_ids):
        raise OSError(errno.EACCES, os.strerror(errno.EACCES))
    return status


def _create_locked(path: str, *, private: bool) -> io.FileIO | None:
    """Create and lock `path`. None if another writer's sweep got to it between the two."""
    flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL | syscalls.BINARY
    file = io.FileIO(os.open(path, flags, 0o600 if private else 0o666), "w")
    if syscalls.lock_by_name(file.fileno(), path) is False:
        file.close()
        return None
    return file


def _inherit_access(path: str, old: os.stat_result) -> None:
    """Give the new file the old one's owner, group and mode, as far as this user and this mount allow."""
    changes = [partial(os.chmod, path, stat.S_IMODE(old.st_mode))]
    if hasattr(os, "chown"):
        changes += [partial(os.chown, path, -1, old.st_gid), partial(os.chown, path, old.st_uid, -1)]
    for change in changes:
        with syscalls.unless_refused(syscalls.UNSUPPORTED | {errno.EPERM, errno.EACCES}):
            change()


# Listing a crowded folder at every save would make filling it quadratic.
_CROWDED = 2000
_CROWDED_SWEEP_SECONDS = 60
_next_sweep: dict[str, float] = {}


def sweep(folder: str) -> None:
    """Remove what dead writers left in `folder`. Failing to is logged, and is no reason not to save."""
    if time.monotonic() < _next_sweep.get(folder, 0):
        return
    try:
        names = os.listdir(folder)
    except OSError as error:
        logger.debug("Could not look for temporary files in %s: %s", folder, error)
        return
    if len(names) >= _CROWDED:
        _next_sweep[folder] = time.monotonic() + _CROWDED_SWEEP_SECONDS
    needed = copy_replace.needed_in(folder, names)
    for match in filter(None, map(TEMPORARY_FILE.fullmatch, set(names) - needed)):
        path = os.path.join(folder, match[0])
        try:
            _remove_if_abandoned(path, same_host=match["host"] == this_host())
        except FileNotFoundError:
            continue  # just published, or swept by another writer
        except OSError as error:
            logger.info("Could not remove the temporary file %s: %s", path, error)


def _remove_if_abandoned(path: str, *, same_host: bool) -> None:
    try:
        file = open(path, "r+b", buffering=0)  # noqa: SIM115
    except OSError as error:  # a mount of a bucket opens no file for writing a second time
        if error.errno not in syscalls.REFUSED:
            raise
        if time.time() - os.stat(path).st_mtime > interface.ABANDONED_AFTER_SECONDS:
            os.unlink(path)
        return
    with file:
        locked = syscalls.try_lock(file.fileno())
        stale = time.time() - os.fstat(file.fileno()).st_mtime > interface.ABANDONED_AFTER_SECONDS
        if locked and (same_host or stale):
            os.unlink(path)  # under the lock, so that a writer that has only just created it finds out
    if locked is None and stale:
        os.unlink(path)  # after closing, as Windows requires

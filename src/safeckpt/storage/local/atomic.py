"""Committing one file: write under an unused name, sync, rename, and sync the folder."""

import contextlib
import errno
import io
import os
import shutil
import stat
from collections.abc import Callable, Iterator

from safeckpt.storage.common import names, syscalls
from safeckpt.storage.common.interface import Sink, naming
from safeckpt.storage.local import copy_replace, temp_files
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
        temp_files.sweep(folder)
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
        io.FileIO(os.path.join(first, "file"), "x").close()
        os.rename(first, second)
    except OSError as error:
        if error.errno not in syscalls.NO_RENAME:
            raise
        return False
    finally:
        for path in (first, second):
            with contextlib.suppress(OSError):  # a sweep follows
                shutil.rmtree(path)
    return True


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
    refusals = {errno.EPERM, errno.EACCES, *syscalls.UNSUPPORTED}
    steps: list[Callable[[], None]] = [lambda: os.chmod(path, stat.S_IMODE(old.st_mode))]
    if hasattr(os, "chown"):
        steps += [lambda: os.chown(path, -1, old.st_gid), lambda: os.chown(path, old.st_uid, -1)]
    for step in steps:
        try:
            step()
        except OSError as error:
            if error.errno not in refusals:
                raise


def make_folder(path: str, *, durable: bool) -> None:
    """Create a folder and its parents, so that they too outlast a power cut."""
    path = os.path.abspath(path)
    if os.path.isdir(path):
        return
    parent = os.path.dirname(path)
    if parent != path:
        make_folder(parent, durable=durable)
    os.makedirs(path, exist_ok=True)
    if durable:
        syscalls.sync_folder(parent)


def sync_written(path: str) -> None:
    with open(path, "r+b" if os.name == "nt" else "rb") as file:  # Windows syncs only what is open for writing
        syscalls.sync_file(file.fileno())

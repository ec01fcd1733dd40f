"""Committing one file: write under a temporary name, sync, rename, and sync the folder."""

import contextlib
import errno
import io
import os
import shutil
import stat
from collections.abc import Iterator
from functools import partial

from safeckpt.storage.common import names, syscalls
from safeckpt.storage.common.interface import Fence, Sink, naming, unfenced
from safeckpt.storage.local import copy_replace
from safeckpt.storage.local.files import LocalSink
from safeckpt.storage.local.temporary import create_locked, sweep


@contextlib.contextmanager
def atomic_file(
    path: str, size: int, fence: Fence = unfenced, *, durable: bool, follow_link: bool = True, sync_name: bool = True
) -> Iterator[Sink]:
    """A sink whose contents replace `path` when the block ends, and vanish if it raises.

    `sync_name=False` is for a caller that syncs the folder itself, once for several files.
    """
    target = os.path.realpath(path) if follow_link else os.path.abspath(path)
    folder = os.path.dirname(target)
    with naming(path, saving=True):
        copy_replace.recover(target)
        old = None if os.path.islink(target) and not follow_link else _writable_status(target)
        sweep(folder, room=size)
        temporary = ""
        try:
            file = None
            while file is None:
                temporary = os.path.join(folder, names.temporary_file())
                file = create_locked(temporary, private=old is not None)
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
                fence()
                try:
                    syscalls.rename(temporary, target, replace=True)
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
    try:
        os.mkdir(first)
        with syscalls.unless_refused(syscalls.NO_RENAME):
            io.FileIO(os.path.join(first, "file"), "x").close()
            syscalls.rename(first, second)
            return True
        return False
    except OSError as error:
        # A live run has swept the trial away, or there is no room for it. Neither happens on a mount of a bucket.
        if error.errno not in (errno.ENOENT, *syscalls.FULL):
            raise
        return True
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


def _inherit_access(path: str, old: os.stat_result) -> None:
    """Give the new file the old one's owner, group and mode, as far as this user and this mount allow."""
    changes = [partial(os.chmod, path, stat.S_IMODE(old.st_mode))]
    if hasattr(os, "chown"):
        changes += [partial(os.chown, path, -1, old.st_gid), partial(os.chown, path, old.st_uid, -1)]
    for change in changes:
        with syscalls.unless_refused(syscalls.UNSUPPORTED | {errno.EPERM, errno.EACCES}):
            change()

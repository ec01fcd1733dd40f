"""A mount of a bucket, as Mountpoint for Amazon S3 describes itself, on top of the real file system."""

import errno
import io
import os
import stat
import types

from safeckpt.storage import lock
from safeckpt.storage.common import syscalls
from tests.support.platforms import as_macos


def refusing(code):
    def call(*_, **__):
        raise OSError(code, os.strerror(code))

    return call


def as_bucket_mount(patch, *, overwrites=True):
    """No rename, link, chmod, lock, fallocate, direct I/O or sync of a folder, and writes only in order."""
    as_macos(patch)
    for name, code in {
        "rename": errno.ENOSYS,
        "replace": errno.ENOSYS,
        "link": errno.EPERM,
        "chmod": errno.EPERM,
    }.items():
        patch.setattr(os, name, refusing(code))
    patch.setattr(syscalls, "fcntl", types.SimpleNamespace(flock=refusing(errno.ENOLCK), LOCK_EX=0, LOCK_NB=0))
    patch.setattr(lock, "EXPIRY_SECONDS", 0)
    pwrite, fsync, file_io = os.pwrite, os.fsync, io.FileIO

    def in_order(fd, data, offset):
        return pwrite(fd, data, offset) if offset == os.fstat(fd).st_size else refusing(errno.EINVAL)()

    class NewFile(file_io):
        def __init__(self, path, mode="r", *rest, **options):
            is_there = isinstance(path, str) and os.path.isfile(path)
            if is_there and (mode in ("a", "r+") or (mode == "w" and not overwrites)):
                refusing(errno.EPERM)()
            super().__init__(path, mode, *rest, **options)

    patch.setattr(os, "pwrite", in_order)
    patch.setattr(os, "fsync", lambda fd: refusing(errno.EINVAL)() if stat.S_ISDIR(os.fstat(fd).st_mode) else fsync(fd))
    patch.setattr(io, "FileIO", NewFile)

"""Taking away the calls that only Linux has, which leaves the path that other systems take."""

import errno
import mmap
import os

from safeckpt.storage.common import syscalls


def as_macos(monkeypatch):
    monkeypatch.setattr(syscalls, "_libc", None)
    for module, name in ((os, "O_DIRECT"), (mmap, "MADV_HUGEPAGE")):
        monkeypatch.delattr(module, name, raising=False)


def as_windows(monkeypatch):
    as_macos(monkeypatch)
    monkeypatch.setattr(syscalls, "fcntl", None)
    for name in ("preadv", "pwrite", "chown", "O_DIRECTORY"):
        monkeypatch.delattr(os, name, raising=False)
    monkeypatch.delattr(mmap, "MAP_PRIVATE", raising=False)
    replace = os.replace

    def replace_unless_open(source, target):
        if os.path.realpath(source) in open_paths():
            raise PermissionError(errno.EACCES, "the file is open", source)
        replace(source, target)

    monkeypatch.setattr(os, "replace", replace_unless_open)


def open_paths():
    return [os.path.realpath(f"/proc/self/fd/{fd}") for fd in os.listdir("/proc/self/fd")]


def is_direct(fd):
    return bool(syscalls.fcntl.fcntl(fd, syscalls.fcntl.F_GETFL) & os.O_DIRECT)


def evict(path):
    fd = os.open(path, os.O_RDONLY)
    os.fsync(fd)
    os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)
    os.close(fd)

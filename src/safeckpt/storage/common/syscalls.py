"""System calls that not every platform or file system has. Each has a plain path behind it."""

import contextlib
import ctypes
import errno
import mmap
import os
import sys
from collections.abc import Iterator
from typing import Any

from safeckpt.storage.common.interface import PAGE
from safeckpt.storage.common.retrying import retrying

fcntl: Any = None
if sys.platform != "win32":
    import fcntl

_libc: Any = None
if sys.platform == "linux" and ctypes.sizeof(ctypes.c_void_p) == 8:
    _libc = ctypes.CDLL(None, use_errno=True)
    _libc.fallocate.argtypes = [ctypes.c_int, ctypes.c_int, ctypes.c_int64, ctypes.c_int64]
    _libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
    _libc.mincore.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_void_p]

BINARY: int = getattr(os, "O_BINARY", 0)
_MADV_WIPEONFORK = 18
_AT_FDCWD = -100
_RENAME_EXCHANGE = 2

# What a file system answers when it lacks a feature, as opposed to failing at it.
UNSUPPORTED = frozenset({errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOTTY})
# A mount of a bucket may also answer that it is not permitted, or cannot seek.
REFUSED = UNSUPPORTED | {errno.EPERM, errno.ESPIPE}
# gcsfuse answers EMFILE for a folder. A file that is a mount point is busy.
NO_RENAME = REFUSED | {errno.EXDEV, errno.EMFILE, errno.EBUSY}
FULL = frozenset({errno.ENOSPC, errno.EDQUOT})


@contextlib.contextmanager
def unless_refused(codes: frozenset[int] = REFUSED) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in codes:
            raise


def reopen_direct(path: str, fd: int, flags: int) -> int | None:
    """A second descriptor for the file open as `fd`, which bypasses the page cache."""
    if not all(hasattr(os, name) for name in ("O_DIRECT", "preadv", "pwrite")):
        return None
    try:
        direct = os.open(path, flags | os.O_DIRECT)
    except OSError:  # refused, or the name is gone: `fd` still serves, and reports any real fault
        return None
    if os.path.sameopenfile(fd, direct):
        return direct
    os.close(direct)  # a newer checkpoint has taken the name
    return None


def reserve(fd: int, size: int) -> None:
    """Allocate the file's blocks, so that a full disk fails now and writers need not extend the file."""
    # Not os.posix_fallocate: where the file system lacks the call, that writes to every block.
    if _libc is not None and _libc.fallocate(fd, 0, 0, size) != 0:
        code = ctypes.get_errno()
        if code not in REFUSED and code != errno.EINTR:
            raise OSError(code, os.strerror(code))


def sync_file(fd: int) -> None:
    if hasattr(fcntl, "F_FULLFSYNC"):  # on macOS, fsync stops at the drive's volatile cache
        with unless_refused(UNSUPPORTED):
            fcntl.fcntl(fd, fcntl.F_FULLFSYNC)
            return
    with unless_refused(UNSUPPORTED):
        os.fsync(fd)


def sync_folder(path: str) -> None:
    if not hasattr(os, "O_DIRECTORY"):  # Windows cannot open a folder
        return
    try:
        fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    except PermissionError:  # a drop box: writable, but not readable
        return
    try:
        with unless_refused():
            sync_file(fd)
    finally:
        os.close(fd)


def try_lock(fd: int) -> bool | None:
    """Lock the file until `fd` closes. False if someone else holds it; None where there are no locks."""
    if fcntl is None:
        return None
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:
        return None
    return True


def lock_by_name(fd: int, path: str) -> bool | None:
    """As `try_lock`. False too if the last holder has removed the file, so that a lock on it no longer counts."""
    try:
        return try_lock(fd) and os.path.samestat(os.fstat(fd), os.stat(path))
    except FileNotFoundError:
        return False


def cached_pages(fd: int, offsets: list[int]) -> list[bool] | None:
    """Whether the page at each offset is in the page cache, without bringing it in. None if unknown."""
    if _libc is None:
        return None
    try:
        # Never touched, so it costs no memory; writable because ctypes gives no other mapping's address.
        mapping = map_privately(fd)
    except (OSError, ValueError):
        return None
    with mapping:
        base = address_of(mapping)
        resident = ctypes.c_ubyte()
        answers = []
        for offset in offsets:
            if _libc.mincore(base + offset - offset % mmap.PAGESIZE, 1, ctypes.byref(resident)) != 0:
                return None
            answers.append(bool(resident.value & 1))
        return answers


def evict(path: str) -> None:
    """Drop a synced file from the page cache."""
    if hasattr(os, "posix_fadvise"):
        with open(path, "rb") as file, unless_refused():
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def map_privately(fd: int) -> mmap.mmap:
    if _libc is None:
        return mmap.mmap(fd, 0, access=mmap.ACCESS_COPY)
    # This flag lets a file larger than memory be mapped. Python names it only from 3.13 on.
    return mmap.mmap(fd, 0, flags=mmap.MAP_PRIVATE | getattr(mmap, "MAP_NORESERVE", 0x4000))


def prefer_huge_pages(memory: memoryview) -> None:
    """Ask for 2 MiB pages under fresh memory: faulting it in 4 KiB at a time costs more than filling it."""
    if _libc is not None and hasattr(mmap, "MADV_HUGEPAGE") and len(memory) >= 256 * PAGE:
        address = address_of(memory)
        lead = address % mmap.PAGESIZE
        _libc.madvise(address - lead, lead + len(memory), mmap.MADV_HUGEPAGE)  # advice: failure is harmless


def keep_from_children(memory: memoryview) -> None:
    """Give forked children zeros in place of a private mapping. Sharing it would make our next write copy it."""
    if _libc is not None:
        _libc.madvise(address_of(memory), len(memory), _MADV_WIPEONFORK)  # advice: failure is harmless


def rename(source: str, target: str, *, replace: bool = False) -> None:
    """Windows, and a share of its, refuse for as long as a virus scanner or an indexer has a file open."""
    retrying(lambda: (os.replace if replace else os.rename)(source, target), frozenset({errno.EACCES}))


def open_file_limit() -> int:
    if sys.platform == "win32":
        return 8192
    return limit if (limit := os.sysconf("SC_OPEN_MAX")) > 0 else sys.maxsize


def exchange(first: str, second: str) -> bool:
    """Swap two names in one step. False where the system or the file system cannot."""
    if not hasattr(_libc, "renameat2"):
        return False
    if _libc.renameat2(_AT_FDCWD, os.fsencode(first), _AT_FDCWD, os.fsencode(second), _RENAME_EXCHANGE) == 0:
        return True
    code = ctypes.get_errno()
    if code in UNSUPPORTED or code == errno.EPERM:  # a container's filter answers the latter
        return False
    raise OSError(code, os.strerror(code), second)


def force_exit_status(status: int) -> None:
    """From an `atexit` handler, where raising changes nothing. If it can, Python still shuts down first."""
    if (at_exit := getattr(_libc, "__cxa_atexit", None)) is not None:
        at_exit(_libc._exit, ctypes.c_void_p(status), None)
        return
    for stream in filter(None, (sys.stdout, sys.stderr)):
        stream.flush()
    os._exit(status)


def address_of(memory: memoryview | mmap.mmap) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(memory))

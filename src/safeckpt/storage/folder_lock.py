"""One writer at a time in a folder."""

import contextlib
import os
import time
from collections.abc import Iterator

from safeckpt.storage import syscalls

_NAME = ".safeckpt.lock"
_POLL_SECONDS = 0.02


@contextlib.contextmanager
def locked(folder: str) -> Iterator[bool]:
    """Wait for other live writers. Yields False where the file system has no locks, and does not wait.

    The lock is on a file, since a lock on the folder itself would not reach other hosts over NFS.
    """
    path = os.path.join(folder, _NAME)
    while True:
        with open(path, "ab", buffering=0) as file:
            held = syscalls.try_lock(file.fileno())
            if held is None:
                break
            # The last holder removes the file, so this may be a lock on one that no longer counts.
            if held and _still_named(file.fileno(), path):
                try:
                    yield True
                finally:
                    os.unlink(path)
                return
        time.sleep(_POLL_SECONDS)
    with contextlib.suppress(FileNotFoundError, PermissionError):  # another writer has it open, or removed it
        os.unlink(path)
    yield False


def _still_named(fd: int, path: str) -> bool:
    try:
        return os.path.samestat(os.fstat(fd), os.stat(path))
    except FileNotFoundError:
        return False

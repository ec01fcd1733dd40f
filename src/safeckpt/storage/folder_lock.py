"""One writer at a time in a folder."""

import contextlib
import io
import os
import time
from collections.abc import Iterator

from safeckpt.runtime.forks import not_inherited
from safeckpt.storage.common import syscalls
from safeckpt.storage.lease import Lease
from safeckpt.storage.remote.url import Url

_NAME = ".safeckpt.lock"
POLL_SECONDS = 0.02


@contextlib.contextmanager
def locked(folder: str) -> Iterator[bool]:
    """Wait for other live writers. Yields False where the file system has no locks, and does not wait.

    The lock is on a file, since a lock on the folder itself would not reach other hosts over NFS.
    """
    if isinstance(folder, Url):
        with contextlib.closing(Lease(folder.child(_NAME), lambda _: None)):
            yield True
        return
    path = os.path.join(folder, _NAME)
    try:
        while (attempt := try_to_hold(path)) is None:
            time.sleep(POLL_SECONDS)
    except OSError as error:  # a mount of a bucket opens no file for writing a second time
        if error.errno not in syscalls.REFUSED:
            raise
        attempt = io.FileIO(os.devnull), False
    file, held = attempt
    if held:
        try:
            yield True
        finally:
            _let_go(file, path)
        return
    _close(file)
    with contextlib.suppress(FileNotFoundError, PermissionError):  # another writer has it open, or removed it
        os.unlink(path)
    yield False


def _let_go(file: io.FileIO, path: str) -> None:
    try:
        os.unlink(path)
    except PermissionError:  # a mount of a bucket removes no file that is open
        _close(file)
        os.unlink(path)
    finally:
        _close(file)


def _close(file: io.FileIO) -> None:
    try:
        file.close()
    except OSError as error:  # such a mount may only now refuse to append
        if error.errno not in syscalls.REFUSED:
            raise


def try_to_hold(path: str) -> tuple[io.FileIO, bool] | None:
    """The open file, and whether the file system could lock it. None if someone else holds it."""
    with contextlib.ExitStack() as unless_held:
        file = unless_held.enter_context(not_inherited(io.FileIO(path, "a")))
        held = syscalls.try_lock(file.fileno())
        # The last holder removes the file, so this may be a lock on one that no longer counts.
        if held is False or (held and not _still_named(file.fileno(), path)):
            return None
        unless_held.pop_all()
        return file, bool(held)


def _still_named(fd: int, path: str) -> bool:
    try:
        return os.path.samestat(os.fstat(fd), os.stat(path))
    except FileNotFoundError:
        return False

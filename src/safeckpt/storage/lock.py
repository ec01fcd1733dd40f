"""One writer at a time in a folder.

A lock is a small file that names its holder, who writes it again every few seconds. So others can tell a live holder
from a dead one in a store, and on a mount whose `flock` does not reach other hosts. Where `flock` works, it answers
sooner, and also protects a holder that has stalled.
"""

import contextlib
import errno
import io
import os
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator

from safeckpt.errors import CheckpointError, CorruptCheckpointError, LockLostError
from safeckpt.runtime.forks import not_inherited
from safeckpt.runtime.log import logger
from safeckpt.storage import fs
from safeckpt.storage.common import syscalls
from safeckpt.storage.common.interface import LOCK_BYTES, Fence, Seen
from safeckpt.storage.local.files import is_bucket_mount
from safeckpt.storage.lock_holder import (
    has_ended,
    held_here,
    holder_in,
    new_holder,
    process_in,
    record_of,
    this_process,
)

BEAT_SECONDS = 10.0
# A lock that has not changed while we watched for this long is a dead holder's. No two clocks are compared for that.
EXPIRY_SECONDS = 45.0
# A run that was just killed keeps its flock until the kernel has taken back its memory.
_PATIENCE_SECONDS = 3.0
_POLL_SECONDS = 0.02


class _NoFlockError(Exception):
    pass


def acquire(
    path: str, *, wait: bool, as_lease: bool = False, used_since: Callable[[int], bool] | None = None
) -> "Lock":
    """Unless it is to `wait`, this raises once another holder is seen to be alive.

    With `used_since`, a lock file that someone has removed from a disk is made anew, unless that says that another
    writer has been there since a time, in the file system's nanoseconds.
    """
    # A mount of a bucket shows no file that is still open.
    if not as_lease and fs.is_local(path) and not is_bucket_mount(fs.parent(path)):
        with contextlib.suppress(_NoFlockError):
            return _FileLock(path, wait, used_since)
    return _Lease(path, wait)


def holder_of(path: str) -> str:
    """What the writer that last took the lock says of itself. Empty if there is none."""
    return holder_in(fs.peek(path))


def is_abandoned(path: str) -> bool:
    """Whether a holder has died with the lock, as far as that shows at once."""
    return (seen := fs.peek(path)) is not None and has_ended(Seen(seen.content, _identity(os.stat(path))))


def check_held_by(path: str, holder: str) -> None:
    """The fence of a rank that writes under another rank's lock."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while (found := holder_of(path)) != holder:
        if found or time.monotonic() > deadline:  # a renewal is not atomic everywhere
            raise _lost(path)
        time.sleep(10 * _POLL_SECONDS)


@contextlib.contextmanager
def blaming_a_lost_lock(fence: Fence) -> Iterator[None]:
    """A successor removes what a stalled writer had begun, whose writes then fail in ways that hide the cause."""
    try:
        yield
    except (OSError, CorruptCheckpointError):
        with contextlib.suppress(OSError):  # the first failure is the one to report
            fence()
        raise


def _lost(path: str) -> LockLostError:
    other = process_in(fs.peek(path)) or "it has since ended, or the folder or its lock file was deleted"
    return LockLostError(f"another run has taken it over ({other}). Start again, and resume.", path=fs.parent(path))


class Lock(ABC):
    _uses_flock = False
    """Then whatever is in its way is a file that no process on this host has locked."""

    def __init__(self, path: str, wait: bool) -> None:
        self.path, self.holder = path, new_holder()
        self._wait, self._pid, self._is_lost = wait, os.getpid(), False
        self._step: int | None = None
        self._closed, self._renewing = threading.Event(), threading.RLock()
        held_here.add(self.holder)
        try:
            self._take()
        except BaseException:
            held_here.discard(self.holder)
            raise
        self._renewed = time.monotonic()
        self._beating = threading.Thread(target=self._beat, name="safeckpt-lock", daemon=True)
        with contextlib.suppress(RuntimeError):  # at exit, when it is not needed for long
            self._beating.start()

    @abstractmethod
    def _try_to_take(self, dead: Seen | None) -> Seen | None:
        """Take the lock if it is free, or is still as `dead`. Otherwise, return what is in the way."""

    @abstractmethod
    def _is_held(self, *, renew: bool) -> bool: ...

    @abstractmethod
    def _release(self) -> None: ...

    def _take(self) -> None:
        watched, dead, since, mentioned = None, None, time.monotonic(), False
        while (seen := self._try_to_take(dead)) is not None:
            if has_ended(seen, is_unlocked=self._uses_flock):
                dead = seen
                continue
            if holder_in(seen) in held_here or (watched and seen != watched and holder_in(seen) == holder_in(watched)):
                self._on_busy(process_in(seen))
            if seen != watched:
                watched, since = seen, time.monotonic()
            if (waited := time.monotonic() - since) > EXPIRY_SECONDS:
                dead = seen
                continue
            if waited > 1 and not mentioned:
                mentioned = True
                logger.warning("%s: waiting up to %d seconds to see if its holder is alive.", self.path, EXPIRY_SECONDS)
            time.sleep(min(0.05 + waited / 10, BEAT_SECONDS / 10))

    def _on_busy(self, other: str) -> None:
        if self._wait:
            return
        if other == this_process():
            reason = "another run in this process is using it. Close that first, or use `with`."
        else:
            reason = (
                f"another run is using it ({other or 'just starting'}), and two would delete each other's checkpoints. "
                "Stop that run, or choose another folder. The ranks of one job must call init_process_group first."
            )
        raise CheckpointError(reason, path=fs.parent(self.path))

    def check(self) -> None:
        """The fence. A holder that has stalled may have been taken for dead, or be about to be."""
        if not self._confirm(renew=time.monotonic() - self._renewed > 2 * BEAT_SECONDS):
            raise _lost(self.path)

    def announce(self, step: int | None) -> None:
        """Tell `prune`, which takes no lock, of an older checkpoint that this run needs."""
        if step != self._step:
            self._step = step
            self._confirm(renew=True)

    def _confirm(self, *, renew: bool) -> bool:
        """A lock that was lost once stays lost."""
        started = time.monotonic()
        if self._is_lost or not self._is_held(renew=renew):
            self._is_lost = True
        elif renew:
            self._renewed = started
        return not self._is_lost

    def _beat(self) -> None:
        while not self._closed.wait(BEAT_SECONDS) and not self._is_lost:
            try:
                self._confirm(renew=True)
            except (OSError, CheckpointError) as error:  # `check` comes before anything that it could harm
                logger.warning("Could not renew the lock: %s", error)

    def close(self) -> None:
        if self._pid != os.getpid() or self._closed.is_set():
            return
        self._closed.set()
        if self._beating.is_alive() and self._beating is not threading.current_thread():
            self._beating.join()
        self._is_lost = True
        try:
            self._release()
        finally:
            held_here.discard(self.holder)


def _identity(status: os.stat_result) -> str:
    return f"{status.st_dev} {status.st_ino}"


class _FileLock(Lock):
    """It stays open, and a successor makes a new file, so no late renewal can overwrite the successor's.

    The lock is on a file, since one on the folder itself would not reach other hosts over NFS.
    """

    _uses_flock = True

    def __init__(self, path: str, wait: bool, used_since: Callable[[int], bool] | None) -> None:
        self._used_since, self._folder = used_since, os.stat(fs.parent(path))
        super().__init__(path, wait)

    def _try_to_take(self, dead: Seen | None) -> Seen | None:
        started = time.monotonic()
        while True:
            with contextlib.ExitStack() as unless_taken:
                file = unless_taken.enter_context(self._open())
                if is_locked := syscalls.lock_by_name(file.fileno(), self.path):
                    if not (seen := _read(file)).content:
                        self._write(file)
                        self._file, self._last_held = file, os.fstat(file.fileno()).st_mtime_ns
                        unless_taken.pop_all()
                        return None
                    if seen != dead:
                        return seen
                    os.unlink(self.path)
                    continue
            if is_locked is None:
                if not os.path.getsize(self.path):
                    os.unlink(self.path)
                raise _NoFlockError
            other = process_in(fs.peek(self.path))
            if time.monotonic() - started > _PATIENCE_SECONDS / (10 if other == this_process() else 1):
                self._on_busy(other)
            time.sleep(_POLL_SECONDS)

    def _open(self) -> io.FileIO:
        file = io.FileIO(self.path, "r+", opener=lambda path, flags: os.open(path, flags | os.O_CREAT, 0o666))
        return not_inherited(file, by_any_child=True)

    def _write(self, file: io.FileIO) -> None:
        # On a full disk, the holder must first get to free some room.
        with syscalls.unless_refused(syscalls.FULL):
            file.seek(0)
            file.write(record_of(self.holder, self._step, _identity(os.fstat(file.fileno()))))
            file.truncate()
            os.close(os.dup(file.fileno()))  # network file systems send a file on when it is closed

    def _is_ours(self) -> bool:
        try:
            is_named = syscalls.lock_by_name(self._file.fileno(), self.path) is not False
        except OSError as error:  # another host has removed the file
            if error.errno != errno.ESTALE:
                raise
            return False
        return is_named and holder_of(self.path) in (self.holder, "")

    def _is_held(self, *, renew: bool) -> bool:
        with self._renewing:
            if not self._is_ours() and not self._take_again():
                return False
            if renew or not os.fstat(self._file.fileno()).st_size:
                self._write(self._file)
            with syscalls.unless_refused():
                os.utime(self._file.fileno())
            self._last_held = os.fstat(self._file.fileno()).st_mtime_ns
            return True

    def _take_again(self) -> bool:
        """People tidy folders by hand, and clusters purge them."""
        folder, old = fs.parent(self.path), self._file
        is_same_folder = os.path.isdir(folder) and os.path.samestat(os.stat(folder), self._folder)
        if self._used_since is None or not is_same_folder or fs.exists(self.path) or self._used_since(self._last_held):
            return False
        if self._try_to_take(None) is not None:
            return False
        old.close()
        return True

    def _release(self) -> None:
        with self._file:
            if self._is_ours():
                os.unlink(self.path)


def _read(file: io.FileIO) -> Seen:
    return Seen(file.read(LOCK_BYTES) or b"", _identity(os.fstat(file.fileno())))


class _Lease(Lock):
    def _try_to_take(self, dead: Seen | None) -> Seen | None:
        seen = fs.peek(self.path)
        while seen is None or seen == dead:
            fs.swap(self.path, seen, record_of(self.holder, self._step))
            seen = fs.peek(self.path)
        return None if holder_in(seen) == self.holder else seen

    def _is_held(self, *, renew: bool) -> bool:
        if not renew and holder_of(self.path) == self.holder:
            return True
        with self._renewing:  # which is not atomic everywhere
            if holder_in(seen := fs.peek(self.path)) == self.holder and renew:
                fs.swap(self.path, seen, record_of(self.holder, self._step))
                seen = fs.peek(self.path)
            return holder_in(seen) == self.holder

    def _release(self) -> None:
        try:
            if holder_in(seen := fs.peek(self.path)) == self.holder:
                fs.swap(self.path, seen, None)
        except OSError as error:  # it runs out by itself
            logger.warning("Could not give up the lock: %s", error)

"""One writer at a time in a folder: by `flock` where the file system has it, and by a lease where it is a store."""

import contextlib
import io
import json
import os
import secrets
import socket
import threading
import time
from abc import ABC, abstractmethod
from typing import Any

from safeckpt.errors import CheckpointError
from safeckpt.runtime.forks import not_inherited
from safeckpt.runtime.log import logger
from safeckpt.storage import fs
from safeckpt.storage.common import syscalls

BEAT_SECONDS = 10.0
# A lease that has not changed while we watched for this long is a dead holder's. No two clocks are compared for that.
EXPIRY_SECONDS = 45.0
# Further apart than this, no two hosts' clocks are.
_SURELY_OVER_SECONDS = 900.0
# A run that was just killed keeps its flock until the kernel has taken back its memory.
_PATIENCE_SECONDS = 3.0
_POLL_SECONDS = 0.02

_leases_held: set[str] = set()


def acquire(path: str, *, as_lease: bool, wait: bool) -> "Lock":
    """Unless it is to `wait`, this raises once another holder is seen to be alive."""
    return (_Lease if as_lease else _FileLock)(path, wait)


def holder_of(path: str) -> str:
    """What the writer that last took the lock says of itself. Empty if there is none."""
    return _holder_in(_read(path))


class Lock(ABC):
    is_exclusive = True
    """False where the file system has no locks, so that other writers are neither waited for nor noticed."""

    def __init__(self, path: str, wait: bool) -> None:
        self._path, self._wait, self._pid = path, wait, os.getpid()
        self.holder = f"{_this_process()}\n{secrets.token_hex(8)}"

    def _on_busy(self, other: str) -> None:
        if self._wait:
            return
        if other == _this_process():
            reason = "another run in this process is using it. Close that first, or use `with`."
        else:
            reason = (
                f"another run is using it ({other or 'just starting'}), and two would delete each other's checkpoints. "
                "Stop that run, or choose another folder. The ranks of one job must call init_process_group first."
            )
        raise CheckpointError(reason, path=fs.parent(self._path))

    def check(self) -> None:
        """Before anything is published or deleted. A holder that was frozen for long may have been taken for dead."""
        if not self._is_held():
            other = holder_of(self._path).partition("\n")[0] or "it has since ended, or the lock file was deleted"
            reason = f"another run has taken it over ({other}). Start again, and resume."
            raise CheckpointError(reason, path=fs.parent(self._path))

    def _is_held(self) -> bool:
        return holder_of(self._path) == self.holder

    @abstractmethod
    def close(self) -> None: ...


class _FileLock(Lock):
    """The lock is on a file, since a lock on the folder itself would not reach other hosts over NFS."""

    def __init__(self, path: str, wait: bool) -> None:
        super().__init__(path, wait)
        self._file: io.FileIO | None = None
        if wait:  # nobody is told who it is, and on a full disk the holder must first get to free some room
            self.holder = ""
        self.is_exclusive, started = False, time.monotonic()
        while not self._try_to_take():
            other = holder_of(self._path).partition("\n")[0]
            if time.monotonic() - started > _PATIENCE_SECONDS / (10 if other == _this_process() else 1):
                self._on_busy(other)
            time.sleep(_POLL_SECONDS)

    def _try_to_take(self) -> bool:
        # A mount of a bucket opens no file for writing a second time, and may only refuse when that is closed.
        with syscalls.unless_refused(), contextlib.ExitStack() as unless_taken:
            file = unless_taken.enter_context(not_inherited(io.FileIO(self._path, "a"), by_any_child=True))
            if (is_locked := syscalls.lock_by_name(file.fileno(), self._path)) is False:
                return False
            file.truncate(0)
            if self.holder:
                file.write(self.holder.encode())
            os.close(os.dup(file.fileno()))  # network file systems send a file on when it is closed
            if is_locked:
                self.is_exclusive, self._file = True, file
                unless_taken.pop_all()
        return True

    def _is_held(self) -> bool:
        if (file := self._file) is None:
            return True
        # Clusters purge scratch files that have not changed for weeks.
        if not fs.exists(self._path) and self._try_to_take() and self._file not in (None, file):
            file.close()
            return True
        return syscalls.lock_by_name(file.fileno(), self._path) is not False and super()._is_held()

    def close(self) -> None:
        if self._pid != os.getpid():
            return
        if (file := self._file) is None:  # another writer may have it open, or have removed it
            with contextlib.suppress(FileNotFoundError, PermissionError):
                os.unlink(self._path)
            return
        with file:
            if syscalls.lock_by_name(file.fileno(), self._path) and holder_of(self._path) == self.holder:
                try:
                    os.unlink(self._path)
                except PermissionError:  # a mount of a bucket removes no file that is open
                    file.close()
                    os.unlink(self._path)


class _Lease(Lock):
    """A small file that its holder writes again and again."""

    def __init__(self, path: str, wait: bool) -> None:
        super().__init__(path, wait)
        self._closed, self._renewing = threading.Event(), threading.Lock()
        _leases_held.add(self.holder)
        try:
            self._take()
        except BaseException:
            _leases_held.discard(self.holder)
            raise
        self._beating = threading.Thread(target=self._beat, name="safeckpt-lease", daemon=True)
        with contextlib.suppress(RuntimeError):  # at exit, when it is not needed for long
            self._beating.start()

    def _write(self, *, overwrite: bool) -> None:
        facts = json.dumps({"time": time.time(), "space": _process_space(), "pid": self._pid})
        fs.storage_of(self._path).put(self._path, f"{self.holder}\n{facts}\n".encode(), overwrite=overwrite)

    def _take(self) -> None:
        seen, since, mentioned = None, time.monotonic(), False
        while True:
            self._write(overwrite=False)
            if (holder := _holder_in(content := _read(self._path))) == self.holder:
                return
            if content is None:
                continue
            if holder in _leases_held or (seen and content != seen and holder == _holder_in(seen)):
                self._on_busy(holder.partition("\n")[0])
            if content != seen:
                seen, since = content, time.monotonic()
            waited = time.monotonic() - since
            if (waited > EXPIRY_SECONDS or _has_expired(content)) and _read(self._path) == content:
                fs.remove(self._path)
                continue
            if waited > 1 and not mentioned:
                mentioned = True
                logger.warning(
                    "%s: waiting up to %d seconds to see if its holder is alive.", self._path, EXPIRY_SECONDS
                )
            time.sleep(min(0.05 + waited / 10, BEAT_SECONDS / 10))

    def _beat(self) -> None:
        while not self._closed.wait(BEAT_SECONDS):
            try:
                with self._renewing:
                    if holder_of(self._path) != self.holder:
                        return
                    self._write(overwrite=True)
            except OSError as error:  # `check` comes before anything that it could harm
                logger.warning("Could not renew the lock: %s", error)

    def _is_held(self) -> bool:
        with self._renewing:
            return super()._is_held()

    def close(self) -> None:
        if self._pid != os.getpid() or self._closed.is_set():
            return
        self._closed.set()
        if self._beating.is_alive() and self._beating is not threading.current_thread():
            self._beating.join()
        _leases_held.discard(self.holder)
        try:
            if holder_of(self._path) == self.holder:
                fs.remove(self._path)
        except OSError as error:  # it runs out by itself
            logger.warning("Could not give up the lock: %s", error)


def _read(path: str) -> bytes | None:
    try:
        return fs.read(path, 1000)
    except FileNotFoundError:
        return None


def _holder_in(content: bytes | None) -> str:
    return "\n".join((content or b"").decode(errors="replace").split("\n")[:2])


def _this_process() -> str:
    return f"process {os.getpid()} on {socket.gethostname()}"


def _process_space() -> str:
    """The same only for processes that can see each other."""
    try:
        with open("/proc/sys/kernel/random/boot_id", encoding="ascii") as boot:
            return f"{boot.read().strip()} {os.readlink('/proc/self/ns/pid')}"
    except OSError:
        return ""


def _has_expired(content: bytes) -> bool:
    """As far as it shows without waiting."""
    try:
        facts: Any = json.loads(content.split(b"\n")[2])
        if time.time() - facts["time"] > _SURELY_OVER_SECONDS:
            return True
        if facts["space"] and facts["space"] == _process_space():
            if facts["pid"] == os.getpid():
                return _holder_in(content) not in _leases_held
            return not os.path.exists(f"/proc/{facts['pid']}")
    except (ValueError, LookupError, TypeError):  # cut short, or a lock of another kind
        pass
    return False

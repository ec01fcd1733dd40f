"""A lock for places that have none: a small file that its holder writes again and again."""

import contextlib
import json
import logging
import os
import secrets
import socket
import threading
import time
from collections.abc import Callable
from typing import Any

from safeckpt.errors import CheckpointError
from safeckpt.storage import fs

logger = logging.getLogger("safeckpt")

BEAT_SECONDS = 10.0
# One that has not changed while we watched for this long is a dead holder's. No two clocks are compared for that.
EXPIRY_SECONDS = 45.0
# Further apart than this, no two hosts' clocks are.
_SURELY_OVER_SECONDS = 900.0

_held: set[str] = set()


def this_process() -> str:
    return f"process {os.getpid()} on {socket.gethostname()}"


def _process_space() -> str:
    """The same only for processes that can see each other."""
    try:
        with open("/proc/sys/kernel/random/boot_id", encoding="ascii") as boot:
            return f"{boot.read().strip()} {os.readlink('/proc/self/ns/pid')}"
    except OSError:
        return ""


def holder_in(content: bytes | None) -> str:
    return "\n".join((content or b"").decode(errors="replace").split("\n")[:2])


def _is_over(content: bytes) -> bool:
    """As far as it shows without waiting."""
    try:
        facts: Any = json.loads(content.split(b"\n")[2])
        if time.time() - facts["time"] > _SURELY_OVER_SECONDS:
            return True
        if facts["space"] and facts["space"] == _process_space():
            return (
                holder_in(content) not in _held
                if facts["pid"] == os.getpid()
                else not os.path.exists(f"/proc/{facts['pid']}")
            )
    except (ValueError, LookupError, TypeError):  # cut short, or a lock of another kind
        pass
    return False


class Lease:
    def __init__(self, path: str, on_busy: Callable[[str], None]) -> None:
        """`on_busy` is told who holds it, once that one is seen to be alive. Unless it raises, the wait goes on."""
        self._path, self._pid = path, os.getpid()
        self.holder = f"{this_process()}\n{secrets.token_hex(8)}"
        self._closed, self._renewing = threading.Event(), threading.Lock()
        _held.add(self.holder)
        try:
            self._take(on_busy)
        except BaseException:
            _held.discard(self.holder)
            raise
        self._beating = threading.Thread(target=self._beat, name="safeckpt-lease", daemon=True)
        with contextlib.suppress(RuntimeError):  # at exit, when it is not needed for long
            self._beating.start()

    def _content(self) -> bytes:
        facts = {"time": time.time(), "space": _process_space(), "pid": self._pid}
        return f"{self.holder}\n{json.dumps(facts)}\n".encode()

    def _read(self) -> bytes | None:
        try:
            return fs.read(self._path, 1000)
        except FileNotFoundError:
            return None

    def _take(self, on_busy: Callable[[str], None]) -> None:
        seen, since, mentioned = None, time.monotonic(), False
        while True:
            fs.create(self._path, self._content())
            if holder_in(content := self._read()) == self.holder:
                return
            if content is None:
                continue
            if holder_in(content) in _held or (seen and content != seen and holder_in(content) == holder_in(seen)):
                on_busy(holder_in(content).partition("\n")[0])
            if content != seen:
                seen, since = content, time.monotonic()
            waited = time.monotonic() - since
            if (waited > EXPIRY_SECONDS or _is_over(content)) and self._read() == content:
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
                    if holder_in(self._read()) != self.holder:
                        return
                    fs.overwrite(self._path, self._content())
            except OSError as error:  # `check` comes before anything that it could harm
                logger.warning("Could not renew the lock: %s", error)

    def check(self) -> None:
        """A holder that was frozen or cut off for long may have been taken for dead."""
        with self._renewing:
            holder = holder_in(self._read())
        if holder != self.holder:
            other = holder.partition("\n")[0] or "and has ended, or the lock was removed"
            raise CheckpointError(
                f"another run has taken it over ({other}). Start again, and resume.", path=fs.parent(self._path)
            )

    def close(self) -> None:
        if self._pid != os.getpid() or self._closed.is_set():
            return
        self._closed.set()
        if self._beating.is_alive() and self._beating is not threading.current_thread():
            self._beating.join()
        _held.discard(self.holder)
        try:
            if holder_in(self._read()) == self.holder:
                fs.remove(self._path)
        except OSError as error:  # it runs out by itself
            logger.warning("Could not give up the lock: %s", error)

"""One live run in a root, for as long as it lives."""

import logging
import os
import secrets
import time
from functools import partial
from typing import NoReturn

from safeckpt.errors import CheckpointError
from safeckpt.runtime.forks import not_inherited
from safeckpt.storage import fs
from safeckpt.storage.folder_lock import POLL_SECONDS, try_to_hold
from safeckpt.storage.lease import Lease, holder_in, this_process

logger = logging.getLogger("safeckpt")

_NAME = ".safeckpt-run.lock"
# A run that was just killed keeps its lock until the kernel has taken back its memory.
_PATIENCE_SECONDS = 3.0


def holder_of(root: str) -> str:
    """What the run that last took the lock says of itself. Empty if there is none."""
    try:
        return holder_in(fs.read(fs.join(root, _NAME), 1000))
    except FileNotFoundError:
        return ""


def _in_use(root: str, other: str) -> NoReturn:
    if other == this_process():
        raise CheckpointError("another run in this process is using it. Close that first, or use `with`.", path=root)
    raise CheckpointError(
        f"another run is using it ({other or 'just starting'}), and two would remove each other's checkpoints. "
        "Stop that run, or choose another root. The ranks of one job must call init_process_group first.",
        path=root,
    )


def lease_on(root: str) -> Lease:
    """For a store, or a mount that is like one."""
    return Lease(fs.join(root, _NAME), partial(_in_use, root))


class RunLock:
    def __init__(self, root: str) -> None:
        self._path = os.path.join(root, _NAME)
        self._pid = os.getpid()
        self.holder = f"{this_process()}\n{secrets.token_hex(8)}"
        started = time.monotonic()
        while (attempt := try_to_hold(self._path)) is None:
            other, waited = holder_of(root).partition("\n")[0], time.monotonic() - started
            if waited > (_PATIENCE_SECONDS / 10 if other == this_process() else _PATIENCE_SECONDS):
                _in_use(root, other)
            time.sleep(POLL_SECONDS)
        self._file, locked = attempt
        not_inherited(self._file, by_any_child=True)
        self._file.truncate(0)
        self._file.write(self.holder.encode())
        os.close(os.dup(self._file.fileno()))  # network file systems send a file on when it is closed
        if not locked:
            logger.warning("%s: the file system has no locks, so a second run there would go unnoticed.", root)

    def close(self) -> None:
        if self._pid != os.getpid() or self._file.closed:
            return
        try:
            if os.name == "nt":  # which cannot remove an open file
                self._file.close()
            if holder_of(os.path.dirname(self._path)) == self.holder:
                os.unlink(self._path)
        finally:
            self._file.close()

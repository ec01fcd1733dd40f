"""Names for unfinished files, and the removal of those whose writers have died."""

import logging
import os
import re
import secrets
import socket
import time

import xxhash

from safeckpt.storage.common import syscalls
from safeckpt.storage.local import copy_replace

logger = logging.getLogger("safeckpt")

_NAME = re.compile(r"\.safeckpt-([0-9a-f]{8})-[0-9a-f]{16}\.tmp")

# Locks may not reach across hosts, so another host's file counts as abandoned only once it is this old.
ABANDONED_AFTER_SECONDS = 3600

# Listing a crowded folder at every save would make filling it quadratic.
_CROWDED = 2000
_CROWDED_SWEEP_SECONDS = 60
_next_sweep: dict[str, float] = {}


def _this_host() -> str:
    return xxhash.xxh32_hexdigest(os.fsencode(socket.gethostname()))


def temporary_name() -> str:
    return f".safeckpt-{_this_host()}-{secrets.token_hex(8)}.tmp"


def is_temporary(name: str) -> bool:
    return bool(_NAME.fullmatch(name))


def sweep(folder: str) -> None:
    """Remove what dead writers left in `folder`. Failing to is logged, and is no reason not to save."""
    if time.monotonic() < _next_sweep.get(folder, 0):
        return
    try:
        names = os.listdir(folder)
    except OSError as error:
        logger.debug("Could not look for unfinished files in %s: %s", folder, error)
        return
    if len(names) >= _CROWDED:
        _next_sweep[folder] = time.monotonic() + _CROWDED_SWEEP_SECONDS
    needed = copy_replace.needed_in(folder, names)
    for match in filter(None, map(_NAME.fullmatch, set(names) - needed)):
        path = os.path.join(folder, match[0])
        try:
            _remove_if_abandoned(path, same_host=match[1] == _this_host())
        except FileNotFoundError:
            continue  # just published, or swept by another writer
        except OSError as error:
            logger.info("Could not remove the unfinished file %s: %s", path, error)


def _remove_if_abandoned(path: str, *, same_host: bool) -> None:
    try:
        file = open(path, "r+b", buffering=0)  # noqa: SIM115
    except OSError as error:  # a mount of a bucket opens no file for writing a second time
        if error.errno not in syscalls.REFUSED:
            raise
        if time.time() - os.stat(path).st_mtime > ABANDONED_AFTER_SECONDS:
            os.unlink(path)
        return
    with file:
        locked = syscalls.try_lock(file.fileno())
        stale = time.time() - os.fstat(file.fileno()).st_mtime > ABANDONED_AFTER_SECONDS
        if locked and (same_host or stale):
            os.unlink(path)  # under the lock, so that a writer that has only just created it finds out
    if locked is None and stale:
        os.unlink(path)  # after closing, as Windows requires

"""Removing the temporary files whose writers have died."""

import logging
import os
import time

from safeckpt.storage.common import interface, syscalls
from safeckpt.storage.common.names import TEMPORARY_FILE, this_host
from safeckpt.storage.local import copy_replace

logger = logging.getLogger("safeckpt")


# Listing a crowded folder at every save would make filling it quadratic.
_CROWDED = 2000
_CROWDED_SWEEP_SECONDS = 60
_next_sweep: dict[str, float] = {}


def sweep(folder: str) -> None:
    """Remove what dead writers left in `folder`. Failing to is logged, and is no reason not to save."""
    if time.monotonic() < _next_sweep.get(folder, 0):
        return
    try:
        names = os.listdir(folder)
    except OSError as error:
        logger.debug("Could not look for temporary files in %s: %s", folder, error)
        return
    if len(names) >= _CROWDED:
        _next_sweep[folder] = time.monotonic() + _CROWDED_SWEEP_SECONDS
    needed = copy_replace.needed_in(folder, names)
    for match in filter(None, map(TEMPORARY_FILE.fullmatch, set(names) - needed)):
        path = os.path.join(folder, match[0])
        try:
            _remove_if_abandoned(path, same_host=match["host"] == this_host())
        except FileNotFoundError:
            continue  # just published, or swept by another writer
        except OSError as error:
            logger.info("Could not remove the temporary file %s: %s", path, error)


def _remove_if_abandoned(path: str, *, same_host: bool) -> None:
    try:
        file = open(path, "r+b", buffering=0)  # noqa: SIM115
    except OSError as error:  # a mount of a bucket opens no file for writing a second time
        if error.errno not in syscalls.REFUSED:
            raise
        if time.time() - os.stat(path).st_mtime > interface.ABANDONED_AFTER_SECONDS:
            os.unlink(path)
        return
    with file:
        locked = syscalls.try_lock(file.fileno())
        stale = time.time() - os.fstat(file.fileno()).st_mtime > interface.ABANDONED_AFTER_SECONDS
        if locked and (same_host or stale):
            os.unlink(path)  # under the lock, so that a writer that has only just created it finds out
    if locked is None and stale:
        os.unlink(path)  # after closing, as Windows requires

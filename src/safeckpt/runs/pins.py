"""Pinning a checkpoint, which takes no lock: a pin is a file in its folder.

Whoever removes a checkpoint first hides or marks it, and then looks for a pin. Whoever pins one first writes the pin,
and then looks whether it is hidden or marked. So at least one of the two sees the other.
"""

import errno
import os
import time

from safeckpt.commit.folders import is_pinned
from safeckpt.errors import CheckpointError
from safeckpt.layouts.detect import detect
from safeckpt.storage import fs
from safeckpt.storage.common.names import PIN, UNFINISHED

# A mark that stays for longer beside a manifest is a killed writer's, and the next one only clears it.
_MARK_SECONDS = 5.0


def pin(path: str) -> None:
    _require_checkpoint(path)
    if not is_pinned(path):
        with fs.atomic_file(fs.join(path, PIN), 0, durable=True):
            pass
    deadline = time.monotonic() + _MARK_SECONDS
    while fs.is_file(fs.join(path, UNFINISHED)) and time.monotonic() < deadline:
        time.sleep(0.05)
    if not detect(path).is_resumable:
        fs.remove_files(path, [PIN])
        raise CheckpointError("it was removed just before it could be pinned.", path=path)


def unpin(path: str) -> bool:
    """Whether it was pinned."""
    if not is_pinned(path):
        _require_checkpoint(path)
        return False
    fs.remove(fs.join(path, PIN))
    fs.sync_folder(path)
    return True


def _require_checkpoint(path: str) -> None:
    if not fs.exists(path):
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(path))
    if not detect(path).is_resumable:
        advice = "Pass the folder of one checkpoint, as `safeckpt list` shows it."
        raise CheckpointError("this is not a complete training checkpoint.", path=path, advice=advice)

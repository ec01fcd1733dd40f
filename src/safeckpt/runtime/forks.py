"""Keeping our open files from a forked child, such as a data loader's worker.

It would hold their locks after we were killed, and the room of a checkpoint on the disk after that was removed.
"""

import contextlib
import io
import os
import threading
import weakref
from collections.abc import Callable

_openers: "weakref.WeakKeyDictionary[io.FileIO, int | None]" = weakref.WeakKeyDictionary()


def in_forked_child(action: Callable[[], None]) -> Callable[[], None]:
    """A decorator. Windows does not fork."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=action)
    return action


def not_inherited(file: io.FileIO, *, by_any_child: bool = False) -> io.FileIO:
    """A child of this very thread may go on with what it was doing, so by default that one keeps the file."""
    _openers[file] = None if by_any_child else threading.get_ident()
    return file


@in_forked_child
def _close_in_child() -> None:
    for file, opener in list(_openers.items()):
        if opener != threading.get_ident():
            with contextlib.suppress(OSError):  # which the parent will hear of too
                file.close()

"""Keeping Python's garbage collector out of the way of a table with many rows."""

import contextlib
import gc
from collections.abc import Iterator

from safeckpt.runtime.forks import in_forked_child

# Fewer rows than this set off no full collection.
_MANY = 1000
_pauses: list[None] = []


@contextlib.contextmanager
def paused(rows: int) -> Iterator[None]:
    """For a brief block whose objects all stay alive. Each collection would walk them, and all of torch."""
    if rows < _MANY or not gc.isenabled():
        yield
        return
    try:
        _pauses.append(None)
        gc.disable()
        yield
    finally:
        _resume()


@in_forked_child  # the thread that would end the pause is not in the child
def _resume() -> None:
    if _pauses:
        gc.enable()
        _pauses.clear()

"""What follows a commit on the main rank: a line in the log, and the user's hook."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

from safeckpt.runtime.log import size_of


@dataclass(frozen=True)
class Committed:
    """A checkpoint that is durable, as `on_commit` is told of it."""

    step: int
    path: str
    nbytes: int
    """The size of its files, from all ranks."""
    bytes_written: int
    """How many of those bytes this save wrote. An incremental one shares the others with an earlier checkpoint."""
    stall_seconds: float
    """How long training waited for it, and for the save before."""
    write_seconds: float
    """From the first write until it was durable."""
    diverged: bool
    """Whether a resume will skip it for NaN or infinite values."""

    def __str__(self) -> str:
        amount = f"{size_of(self.nbytes)} in {self.write_seconds:.2f} s"
        if self.bytes_written < self.nbytes:
            amount += f", of which {size_of(self.bytes_written)} had to be written"
        return f"Saved {self.path}: {amount}. Training waited {self.stall_seconds:.2f} s."


OnCommit: TypeAlias = Callable[[Committed], object]


def checked_hook(on_commit: OnCommit | None) -> OnCommit | None:
    if on_commit is not None and (not callable(on_commit) or inspect.iscoroutinefunction(on_commit)):
        raise TypeError(f"on_commit takes a plain function of one argument, not {on_commit!r:.60}.")
    return on_commit

"""The progress bar of the save or load that this thread is doing, if it has one. No torch."""

import contextlib
import os
import sys
import threading
from collections.abc import Iterator
from typing import Any

# Anything shorter is over before a bar could be read.
_LONG_SECONDS = 2.0

_current = threading.local()


def _is_watched() -> bool:
    """Whether a person could see this process's bar, and no other rank would draw over it."""
    distributed = sys.modules.get("torch.distributed")
    if distributed is not None and distributed.is_available() and distributed.is_initialized():
        first = distributed.get_rank() == 0
    else:
        ranks = (os.environ.get(name) for name in ("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID"))
        first = next(filter(None, ranks), "0") in ("0", "-1")
    return first and sys.stderr is not None and not sys.stderr.closed and sys.stderr.isatty()


@contextlib.contextmanager
def shown(verb: str, place: object, wanted: bool | None) -> Iterator[None]:
    """Show what the block moves. With `wanted=None`: only once it has taken a while, in rank 0's terminal."""
    if wanted is False or (wanted is None and not _is_watched()):
        yield
        return
    from tqdm import tqdm

    name = os.path.basename(os.path.normpath(os.fsdecode(place))) if isinstance(place, (str, os.PathLike)) else ""
    delay = 0 if wanted else _LONG_SECONDS
    with (
        tqdm(desc=f"{verb} {name}".strip(), total=0, unit="B", unit_scale=True, delay=delay, leave=not delay) as bar,
        counted_by(bar),
    ):
        yield


@contextlib.contextmanager
def counted_by(bar: Any) -> Iterator[None]:
    """`bar` has tqdm's `total`, `n` and `update`. With None, nothing counts what the block moves."""
    outer, _current.bar = getattr(_current, "bar", None), bar
    try:
        yield
    finally:
        _current.bar = outer


def is_counted() -> bool:
    return getattr(_current, "bar", None) is not None


def expect(nbytes: int) -> None:
    """Say that `nbytes` more are to come, unless a caller that knows of more has said so already."""
    bar: Any = getattr(_current, "bar", None)
    if bar is not None:
        bar.total = max(bar.total, bar.n + nbytes)


def advance(nbytes: int) -> None:
    bar: Any = getattr(_current, "bar", None)
    if bar is not None:
        bar.update(nbytes)

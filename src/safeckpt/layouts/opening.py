"""From whatever a user points at to an open checkpoint."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from safeckpt.layouts import hub
from safeckpt.layouts.base import View
from safeckpt.layouts.detect import detect
from safeckpt.layouts.files.opener import Wanted, opened
from safeckpt.storage.locations import PathOrFile, path_of
from safeckpt.tensorio import in_flight
from safeckpt.tensorio.read.checkpoint import Checkpoint

_RANK_0 = View()


def under(entry: str | None) -> Wanted | None:
    """Picks the top-level entry that a dotted path starts with."""
    if entry is not None and not isinstance(entry, str):
        raise TypeError(f"entry takes a dotted path as a string, such as 'models.1', not {entry!r}.")
    return entry.partition(".")[0].__eq__ if entry else None


def ready_to_read(f: PathOrFile) -> PathOrFile:
    """`f` once it is downloaded from the Hub, or once this process's background save to it has ended."""
    if hub.is_named_by(f):
        return hub.download(str(f))
    if (path := path_of(f)) is not None:
        in_flight.wait_for(path)
    return f


@contextmanager
def open_checkpoint(
    f: PathOrFile, *, wanted: Wanted | None = None, view: View = _RANK_0, **options: Any
) -> Iterator[Checkpoint]:
    """The `options` are those of `Opener`."""
    ready = ready_to_read(f)
    with opened(ready, lambda opener: detect(ready).open(opener, wanted, view), **options) as checkpoint:
        if hub.is_named_by(f):
            checkpoint.folder = checkpoint.folder or os.path.dirname(str(ready))
        yield checkpoint

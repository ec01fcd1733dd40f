"""From the `f` that a caller passes to a source or a sink."""

import io
import os
import re
import stat
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import IO, Any, TypeAlias

from safeckpt.storage.base import Sink, Source, naming
from safeckpt.storage.local import LocalSource
from safeckpt.storage.publish import atomic_file
from safeckpt.storage.streams import SeekableSource, SpooledSource, StreamSink, can_seek, stream_name

Place: TypeAlias = str | bytes | os.PathLike[str] | IO[bytes]


def local_path(f: Place) -> str | None:
    """The path that `f` names, or None if `f` is not a path."""
    if not isinstance(f, (str, bytes, os.PathLike)):
        return None
    path = os.fsdecode(f)
    if not path:
        raise ValueError("The path is empty. Pass the name of a checkpoint.")
    if "\0" in path:
        raise ValueError("A path cannot hold a NUL. To load a checkpoint from its bytes, pass io.BytesIO(data).")
    if url := re.match(r"([A-Za-z][A-Za-z0-9+.-]+)://", path):
        raise ValueError(
            f"{url[0]} URLs are not supported here. Open the URL yourself, with fsspec.open for "
            "example, and pass the file object."
        )
    return os.path.expanduser(path)


def _binary_file(f: Any, method: str, mode: str) -> Any:
    if isinstance(f, io.TextIOBase):
        raise TypeError(f"{stream_name(f)} is open in text mode. Open it with mode {mode!r}.")
    if not callable(getattr(f, method, None)):
        raise TypeError(f"Expected a path or a binary file object, but got a {type(f).__name__}.")
    return f


@contextmanager
def open_source(f: Place) -> Iterator[Source]:
    path = local_path(f)
    with ExitStack() as stack:
        if path is not None:
            file = stack.enter_context(io.FileIO(path))
            regular = stat.S_ISREG(os.fstat(file.fileno()).st_mode)
            yield stack.enter_context(closing(LocalSource(path, file) if regular else SpooledSource(file, path)))
        elif can_seek(_binary_file(f, "read", "rb")):
            yield SeekableSource(f, stream_name(f))
        else:
            yield stack.enter_context(closing(SpooledSource(f, stream_name(f))))


@contextmanager
def open_sink(f: Place, size: int, *, durable: bool) -> Iterator[Sink]:
    path = local_path(f)
    if path is not None and (os.path.isfile(path) or not os.path.exists(path)):
        with atomic_file(path, size, durable=durable) as atomic:
            yield atomic
        return
    name = path or stream_name(f)
    # A pipe or a device, such as /dev/null, must be written to and never replaced.
    with naming(name, saving=True), ExitStack() as stack:
        file = stack.enter_context(io.FileIO(path, "w")) if path else _binary_file(f, "write", "wb")
        sink = StreamSink(file, name)
        yield sink
        sink.finish(durable=durable)

"""From the `f` that a caller passes to a source or a sink."""

import io
import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from typing import IO, Any, TypeAlias, TypeVar

from safeckpt.storage import fs
from safeckpt.storage.common.interface import Sink, Source, naming
from safeckpt.storage.common.retrying import retrying
from safeckpt.storage.common.streams import SeekableSource, SpooledSource, StreamSink, can_seek, stream_name
from safeckpt.storage.remote.secrets import parts_of, without_credentials
from safeckpt.storage.remote.url import Url

PathOrFile: TypeAlias = str | bytes | os.PathLike[str] | IO[bytes]
StorageOptions: TypeAlias = Mapping[str, Any] | None
P = TypeVar("P")

HUB = "hf://"


def resolve(f: P, storage_options: StorageOptions) -> P | str:
    """`f`, bound to its store if it is a URL. The options do nothing for any other place."""
    if storage_options is not None and not isinstance(storage_options, Mapping):
        raise TypeError(f"storage_options takes a dict, not a {type(storage_options).__name__}.")
    if isinstance(f, Url) or not isinstance(f, (str, bytes, os.PathLike)):
        return f
    # universal_pathlib's paths bring their own options.
    own, text = getattr(f, "storage_options", {}), str(f) if hasattr(f, "protocol") else os.fsdecode(f)
    if text.startswith(HUB):
        return f
    if re.match(r"[a-z]+::.*://", text):
        raise ValueError(f"{without_credentials(text)}: a chained URL is not supported. Pass the store's own URL.")
    if (url := parts_of(text)) is None:
        if mangled := re.match(r"\s*(https?):/|(?:.*[/\s])?(s3a?|gs|gcs):/", text):
            raise ValueError(
                f"This path has {mangled[1] or mangled[2]}:/ in it, and is no URL. Pass the URL as a string, "
                "untouched by pathlib or os.path."
            )
        return f
    if url.scheme in ("file", "local"):
        return text.partition("://")[2]
    from safeckpt.storage.remote.connecting import connect

    return connect(url, {**own, **(storage_options or {})})


def path_of(f: PathOrFile) -> str | None:
    """The path or the `Url` that `f` names. None for a file object."""
    if isinstance(f := resolve(f, None), Url):
        return f
    if not isinstance(f, (str, bytes, os.PathLike)):
        return None
    path = os.fsdecode(f)
    if not path:
        raise ValueError("The path is empty. Pass the name of a checkpoint.")
    if "\0" in path:
        raise ValueError("A path cannot hold a NUL. To load a checkpoint from its bytes, pass io.BytesIO(data).")
    if path.startswith(HUB):
        raise ValueError(f"{path}: the Hub can only be loaded from. Save to a folder, and upload that.")
    return os.path.expanduser(path)


def on_disk(f: PathOrFile, instead: str) -> str:
    """For code that needs a real folder."""
    if (path := path_of(f)) is None:
        raise TypeError(f"Expected the path of a folder, but got a {type(f).__name__}.")
    if not fs.is_local(path):
        raise ValueError(f"{path}: this takes a local folder, not a URL. {instead}")
    return path


def retrying_paths(action: Callable[[], P], *places: object) -> P:
    """Start over after a passing failure, or if a file is replaced under a reader. A file object gets one chance."""
    return retrying(action) if all(isinstance(f, (str, bytes, os.PathLike)) for f in places) else action()


def _binary_file(f: Any, method: str, mode: str) -> Any:
    if isinstance(f, io.TextIOBase):
        raise TypeError(f"{stream_name(f)} is open in text mode. Open it with mode {mode!r}.")
    if not callable(getattr(f, method, None)):
        raise TypeError(f"Expected a path or a binary file object, but got a {type(f).__name__}.")
    return f


@contextmanager
def open_source(f: PathOrFile) -> Iterator[Source]:
    path = path_of(f)
    with ExitStack() as stack:
        if path is not None:
            yield stack.enter_context(fs.open_file(path))
        elif can_seek(_binary_file(f, "read", "rb")):
            yield SeekableSource(f, stream_name(f))
        else:
            yield stack.enter_context(closing(SpooledSource(f, stream_name(f))))


@contextmanager
def open_sink(f: PathOrFile, size: int, *, durable: bool) -> Iterator[Sink]:
    path = path_of(f)
    if path is not None and not fs.is_device(path):
        with fs.atomic_file(path, size, durable=durable) as atomic:
            yield atomic
        return
    name = path or stream_name(f)
    with naming(name, saving=True), ExitStack() as stack:
        file = stack.enter_context(io.FileIO(path, "w")) if path else _binary_file(f, "write", "wb")
        sink = StreamSink(file, name)
        yield sink
        sink.finish(durable=durable)


def folder_path(root: PathOrFile, storage_options: StorageOptions) -> str:
    if (path := path_of(resolve(root, storage_options))) is None:
        raise TypeError(f"root takes the path of a folder, not a {type(root).__name__}.")
    return path

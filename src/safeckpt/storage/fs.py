"""Files and folders, on a disk or in a store alike. A path is a string, or a `Url` that carries its storage.

Unlike those of `os.path`, these do not take a failing disk or network for a missing file.
"""

import contextlib
import errno
import logging
import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any, TypeVar

from safeckpt.runtime.workers import Workers
from safeckpt.storage.common.interface import Info, Sink, Source, Storage
from safeckpt.storage.common.retrying import retrying
from safeckpt.storage.local.storage import LocalStorage
from safeckpt.storage.remote.secrets import parts_of
from safeckpt.storage.remote.url import Url

logger = logging.getLogger("safeckpt")
T = TypeVar("T")

_LOCAL = LocalStorage()
_PIECE = 8 << 20
_PIECES_AHEAD = 8


def storage_of(path: str) -> Storage[Any]:
    return path.storage if isinstance(path, Url) else _LOCAL


def is_local(path: str) -> bool:
    return storage_of(path).is_local


def join(path: str, *names: str) -> str:
    return storage_of(path).join(path, *names)


def parent(path: str) -> str:
    return storage_of(path).parent(path)


def absolute(path: str) -> str:
    """With no slash at its end."""
    return storage_of(path).absolute(path)


def real(path: str) -> str:
    """For telling whether two paths are one place."""
    return storage_of(path).absolute(path, follow_links=True)


def relative(path: str, start: str) -> str:
    """In a store, `path` must be within `start`."""
    return os.path.relpath(path, start) if is_local(start) else path[len(start.rstrip("/")) :].strip("/")


def info(path: str) -> Info | None:
    # Or it would be taken for a relative path. Every write is preceded by a look.
    assert not is_local(path) or parts_of(path) is None, f"{path} has lost its store"
    return storage_of(path).info(path)


def exists(path: str) -> bool:
    """A broken link does too."""
    return info(path) is not None or is_link(path)


def is_link(path: str) -> bool:
    return storage_of(path).is_link(path)


def is_folder(path: str) -> bool:
    return (found := info(path)) is not None and found.is_folder


def is_file(path: str) -> bool:
    return size_of(path) is not None


def is_device(path: str) -> bool:
    """Or a pipe: such as /dev/null, which must be written to and never replaced, and cannot be read back."""
    return is_local(path) and os.path.exists(path) and not os.path.isfile(path)


def size_of(path: str) -> int | None:
    """None unless it is a file."""
    found = storage_of(path).file_info(path)
    return None if found is None or found.is_folder else found.size


def for_each(action: Callable[[str], T], paths: Sequence[str]) -> list[T]:
    """In a store, many at a time."""
    with Workers(storage_of(paths[0]).parallel_requests if len(paths) > 1 else 0) as workers:
        return [job.result() for job in [workers.submit(partial(action, path)) for path in paths]]


def listdir(path: str) -> list[str]:
    """A store has no empty folders, so there one is missing."""
    if not (names := names_in(path)) and not is_folder(path):
        code = errno.ENOTDIR if info(path) else errno.ENOENT
        raise OSError(code, os.strerror(code), str(path))
    return names


def names_in(path: str) -> list[str]:
    """Empty if there is no such folder."""
    return storage_of(path).names_in(path)


def files_in(folder: str) -> list[str]:
    """At any depth, with forward slashes."""
    return sorted(storage_of(folder).names_in(folder, deep=True))


def open_file(path: str) -> contextlib.AbstractContextManager[Source]:
    return storage_of(path).open(path)


def read(path: str, most: int = 1 << 62) -> bytes:
    def attempt() -> bytes:
        with open_file(path) as source:
            return bytes(source.read(0, source.extent(most)))

    return retrying(attempt)


def pieces_of(source: Source) -> Generator[bytearray, None, None]:
    """All of it, in order. A store is asked ahead."""
    size, ahead = source.extent(1 << 62), deque[Future[bytearray]]()
    with Workers(_PIECES_AHEAD if source.distant and source.concurrent and size > _PIECE else 0) as workers:
        for offset in range(0, size, _PIECE):
            ahead.append(workers.submit(partial(source.read, offset, min(_PIECE, size - offset))))
            if len(ahead) == _PIECES_AHEAD or ahead[0].done():
                yield ahead.popleft().result()
        while ahead:
            yield ahead.popleft().result()


def atomic_file(path: str, size: int, **options: bool) -> contextlib.AbstractContextManager[Sink]:
    return storage_of(path).replace(path, size, **options)


def new_file(path: str, size: int) -> contextlib.AbstractContextManager[Sink]:
    return storage_of(path).create(path, size)


def write_new(path: str, content: bytes) -> None:
    storage_of(path).write_new(path, content)


def copy(source: str, target: str, *, atomically: bool = False) -> None:
    """Never through a link. Unless `atomically`, `target` is as for `new_file`, and any file there goes first."""
    if storage_of(source) is storage_of(target) and storage_of(source).copy(source, target):
        return

    def attempt() -> None:
        with open_file(source) as whole, contextlib.ExitStack() as stack:
            size, offset = whole.extent(1 << 62), 0
            if atomically:
                make_folder(parent(target), durable=True)
            elif is_file(target):
                remove(target)
            opened = (
                atomic_file(target, size, durable=True, follow_link=False) if atomically else new_file(target, size)
            )
            sink = stack.enter_context(opened)
            for piece in stack.enter_context(contextlib.closing(pieces_of(whole))):
                sink.write(memoryview(piece), offset)
                offset += len(piece)

    retrying(attempt)


def remove(path: str) -> None:
    """A file, if it is there."""
    storage_of(path).remove(path)


def remove_files(folder: str, names: Iterable[str]) -> None:
    """And the empty folders there, `folder` too."""
    files = list(names)
    for_each(remove, [join(folder, name) for name in files])
    storage_of(folder).remove_empty_folders(folder, files)


def make_folder(path: str, *, durable: bool) -> None:
    storage_of(path).make_folder(path, durable=durable)


def sync_folder(path: str) -> None:
    storage_of(path).sync(path, is_folder=True)


def sync_written(path: str) -> None:
    """For a file that other code has written and closed. Its data is synced, and its name is not."""
    storage_of(path).sync(path, is_folder=False)

"""Files and folders, on a disk or in a store alike. A path is a string, or a `Url` that carries its storage.

Unlike those of `os.path`, these do not take a failing disk or network for a missing file.
"""

import contextlib
import errno
import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any, Concatenate, ParamSpec, TypeVar

from safeckpt.runtime.workers import Workers
from safeckpt.storage.common.interface import Fence, Info, Source, Storage, unfenced
from safeckpt.storage.common.retrying import retrying
from safeckpt.storage.local.storage import LocalStorage
from safeckpt.storage.remote.secrets import parts_of
from safeckpt.storage.remote.url import Url

P = ParamSpec("P")
T = TypeVar("T")

_LOCAL = LocalStorage()
_CHUNK = 8 << 20
_CHUNKS_AHEAD = 8


def storage_of(path: str) -> Storage[Any]:
    return path.storage if isinstance(path, Url) else _LOCAL


def _on_its_storage(method: Callable[Concatenate[Storage[Any], str, P], T]) -> Callable[Concatenate[str, P], T]:
    return lambda path, /, *given, **options: getattr(storage_of(path), method.__name__)(path, *given, **options)


join = _on_its_storage(Storage[Any].join)
parent = _on_its_storage(Storage[Any].parent)
absolute = _on_its_storage(Storage[Any].absolute)
modified_at = _on_its_storage(Storage[Any].modified_at)
is_link = _on_its_storage(Storage[Any].is_link)
names_in = _on_its_storage(Storage[Any].names_in)
open_file = _on_its_storage(Storage[Any].open_file)
atomic_file = _on_its_storage(Storage[Any].atomic_file)
new_file = _on_its_storage(Storage[Any].new_file)
write_new = _on_its_storage(Storage[Any].write_new)
share = _on_its_storage(Storage[Any].share)
remove = _on_its_storage(Storage[Any].remove)
peek = _on_its_storage(Storage[Any].peek)
swap = _on_its_storage(Storage[Any].swap)
make_folder = _on_its_storage(Storage[Any].make_folder)
sync_folder = _on_its_storage(Storage[Any].sync_folder)
sync_written = _on_its_storage(Storage[Any].sync_written)


def is_local(path: str) -> bool:
    return storage_of(path).is_local


def real(path: str) -> str:
    """For telling whether two paths are one place."""
    return absolute(path, follow_links=True)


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


def is_folder(path: str) -> bool:
    return (found := info(path)) is not None and found.is_folder


def is_file(path: str) -> bool:
    return size_of(path) is not None


def is_device(path: str) -> bool:
    """Or a pipe: such as /dev/null, which must be written to and never replaced, and cannot be read back."""
    return is_local(path) and os.path.exists(path) and not os.path.isfile(path)


def is_same_file(first: str, second: str) -> bool:
    """Whether the two are links to one file."""
    return is_local(first) and is_file(first) and is_file(second) and os.path.samefile(first, second)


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


def files_in(folder: str) -> list[str]:
    """At any depth, with forward slashes."""
    return sorted(names_in(folder, deep=True))


def read(path: str, most: int = 1 << 62) -> bytes:
    def attempt() -> bytes:
        with open_file(path) as source:
            return bytes(source.read(0, source.extent(most)))

    return retrying(attempt)


def chunks_of(source: Source) -> Generator[bytearray, None, None]:
    """All of it, in order. A store is asked ahead."""
    size, ahead = source.extent(1 << 62), deque[Future[bytearray]]()
    with Workers(_CHUNKS_AHEAD if source.distant and source.concurrent and size > _CHUNK else 0) as workers:
        for offset in range(0, size, _CHUNK):
            ahead.append(workers.submit(partial(source.read, offset, min(_CHUNK, size - offset))))
            if len(ahead) == _CHUNKS_AHEAD or ahead[0].done():
                yield ahead.popleft().result()
        while ahead:
            yield ahead.popleft().result()


def copy(source: str, target: str, fence: Fence = unfenced, *, atomically: bool = False) -> None:
    """Never through a link. Unless `atomically`, `target` is as for `new_file`, and any file there goes first."""
    if storage_of(source) is storage_of(target):
        fence()
        if storage_of(source).copy(source, target):
            return

    def attempt() -> None:
        with open_file(source) as whole, contextlib.ExitStack() as stack:
            size, offset = whole.extent(1 << 62), 0
            if atomically:
                make_folder(parent(target), durable=True)
            elif is_file(target):
                remove(target, fence)
            create = partial(atomic_file, durable=True, follow_link=False) if atomically else new_file
            opened = create(target, size, fence)
            sink = stack.enter_context(opened)
            for chunk in stack.enter_context(contextlib.closing(chunks_of(whole))):
                sink.write(memoryview(chunk), offset)
                offset += len(chunk)

    retrying(attempt)


def remove_files(folder: str, names: Iterable[str], fence: Fence = unfenced, *, may_return: bool = False) -> None:
    """And the empty folders there, `folder` too."""
    files = list(names)
    for_each(lambda path: remove(path, fence, may_return=may_return), [join(folder, name) for name in files])
    storage_of(folder).remove_empty_folders(folder, files)

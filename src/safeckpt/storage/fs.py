"""Files and folders, on a disk or in a store alike. A path is a string, or a `Url`.

Unlike those of `os.path`, these do not take a failing disk or network for a missing file.
"""

import contextlib
import errno
import io
import logging
import os
import stat
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import TypeVar

from safeckpt.runtime.workers import Workers
from safeckpt.storage.common import syscalls
from safeckpt.storage.common.interface import Sink, Source
from safeckpt.storage.common.retrying import retrying
from safeckpt.storage.common.streams import SpooledSource
from safeckpt.storage.local import atomic, copy_replace, temp_files
from safeckpt.storage.local.files import LocalSource
from safeckpt.storage.remote.parts import SMALLEST_PART
from safeckpt.storage.remote.secrets import parts_of
from safeckpt.storage.remote.source import open_remote
from safeckpt.storage.remote.store import IN_FLIGHT, Info
from safeckpt.storage.remote.url import Url

logger = logging.getLogger("safeckpt")

T = TypeVar("T")

_ABSENT = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG)
_PIECE = 8 << 20
_PIECES_AHEAD = 8


def join(path: str, *names: str) -> str:
    return path.child("/".join(filter(None, names))) if isinstance(path, Url) else os.path.join(path, *names)


def parent(path: str) -> str:
    return path.parent if isinstance(path, Url) else os.path.dirname(path)


def absolute(path: str) -> str:
    return path if isinstance(path, Url) else os.path.abspath(path)


def real(path: str) -> str:
    """For telling whether two paths are one place."""
    return Url(path.rstrip("/"), path.store, path.key) if isinstance(path, Url) else os.path.realpath(path)


def info(path: str) -> Info | None:
    if isinstance(path, Url):
        return path.store.info(path)
    # Or it would be taken for a relative path. Every write is preceded by a look.
    assert parts_of(path) is None, f"{path} has lost its store"
    try:
        status = retrying(lambda: os.stat(copy_replace.to_read(path)))
    except OSError as error:
        if error.errno in _ABSENT:
            return None
        raise
    return Info(status.st_size, stat.S_ISDIR(status.st_mode), f"{status.st_ino} {status.st_mtime_ns}")


def exists(path: str) -> bool:
    """A broken link does too."""
    return info(path) is not None or is_link(path)


def is_link(path: str) -> bool:
    return not isinstance(path, Url) and os.path.islink(path)


def is_folder(path: str) -> bool:
    return (found := info(path)) is not None and found.is_folder


def is_file(path: str) -> bool:
    return size_of(path) is not None


def size_of(path: str) -> int | None:
    """None unless it is a file."""
    found = path.store.file_info(path) if isinstance(path, Url) else info(path)
    return None if found is None or found.is_folder else found.size


def for_each(action: Callable[[str], T], paths: Sequence[str]) -> list[T]:
    """In a store, many at a time."""
    is_distant = len(paths) > 1 and isinstance(paths[0], Url) and paths[0].store.concurrent
    with Workers(IN_FLIGHT if is_distant else 0) as workers:
        return [job.result() for job in [workers.submit(partial(action, path)) for path in paths]]


def listdir(path: str) -> list[str]:
    """Never from a cache. A store has no empty folders, so there one is missing."""
    if not isinstance(path, Url):
        return copy_replace.with_noted(path, retrying(lambda: os.listdir(path)))
    if not (names := path.store.names_in(path)) and not is_folder(path):
        code = errno.ENOTDIR if exists(path) else errno.ENOENT
        raise OSError(code, os.strerror(code), str(path))
    return names


def names_in(path: str) -> list[str]:
    """Empty if there is no such folder."""
    try:
        return path.store.names_in(path) if isinstance(path, Url) else listdir(path)
    except (FileNotFoundError, NotADirectoryError):
        if isinstance(path, Url):  # no such bucket
            raise
        return []


def files_in(folder: str) -> list[str]:
    """At any depth, with forward slashes."""
    if isinstance(folder, Url):
        return sorted(folder.store.names_in(folder, deep=True))
    return sorted(path.relative_to(folder).as_posix() for path in Path(folder).rglob("*") if path.is_file())


@contextlib.contextmanager
def open_file(path: str) -> Iterator[Source]:
    if isinstance(path, Url):
        with open_remote(path) as remote:
            yield remote
        return
    with retrying(lambda: io.FileIO(copy_replace.to_read(path))) as file:
        is_regular = stat.S_ISREG(os.fstat(file.fileno()).st_mode)
        with contextlib.closing(LocalSource(path, file) if is_regular else SpooledSource(file, path)) as source:
            yield source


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


@contextlib.contextmanager
def atomic_file(path: str, size: int, *, durable: bool, **local: bool) -> Iterator[Sink]:
    """A sink whose contents replace `path` when the block ends, and vanish if it raises."""
    with (
        path.store.upload(path, size)
        if isinstance(path, Url)
        else atomic.atomic_file(path, size, durable=durable, **local) as sink
    ):
        yield sink
    if size > SMALLEST_PART:
        drop_uploads(path, idle_for=temp_files.ABANDONED_AFTER_SECONDS)


def new_file(path: str, size: int) -> contextlib.AbstractContextManager[Sink]:
    """In a checkpoint that is not committed yet. Its folder is made, and no name is synced."""
    if isinstance(path, Url):
        return path.store.upload(path, size, only_new=True)
    os.makedirs(os.path.dirname(path), exist_ok=True)
    return atomic.new_file(path, size)


def write_new(path: str, content: bytes) -> None:
    def attempt() -> None:
        with new_file(path, len(content)) as sink:
            sink.write(memoryview(content), 0)

    retrying(attempt)


def create(path: str, content: bytes) -> None:
    """Unless it exists."""
    with contextlib.suppress(FileExistsError):
        path.store.create(path, content) if isinstance(path, Url) else write_new(path, content)


def overwrite(path: str, content: bytes) -> None:
    """On a mount, it may be missing or short for a moment."""
    if isinstance(path, Url):
        with path.store.upload(path, len(content)) as sink:
            sink.write(memoryview(content), 0)
        return
    with copy_replace.opened_anew(path) as file:
        file.write(content)


def copy(source: str, target: str, *, atomically: bool = False) -> None:
    """Never through a link. Unless `atomically`, `target` is as for `new_file`, and any file there goes first."""
    if (
        isinstance(source, Url)
        and isinstance(target, Url)
        and source.store is target.store
        and source.store.copy(source, target)
    ):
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
    if isinstance(path, Url):
        path.store.remove(path)
        return
    copy_replace.forget(path)
    if os.path.lexists(path):
        with contextlib.suppress(FileNotFoundError):
            retrying(lambda: os.unlink(path))


def remove_files(folder: str, names: Iterable[str]) -> None:
    """And the empty folders there, `folder` too."""
    files = list(names)
    for_each(remove, [join(folder, name) for name in files])
    if isinstance(folder, Url):
        for inner in sorted(
            {"", *(up.as_posix() for name in files for up in Path(name).parents)} - {"."}, reverse=True
        ):
            folder.store.remove_empty_folder(folder.child(inner))
        return
    for inner, _, held in os.walk(folder, topdown=False):
        if not held and not os.listdir(inner):
            with contextlib.suppress(PermissionError, FileNotFoundError):  # a bucket's go with their last file
                os.rmdir(inner)


def drop_uploads(path: str, *, idle_for: float = 0) -> None:
    """As `Store.drop_uploads`. Failing to is no reason not to save."""
    try:
        if isinstance(path, Url):
            path.store.drop_uploads(path, idle_for=idle_for)
    except OSError as error:
        logger.info("Could not look for unfinished uploads: %s", error)


def as_folder(path: str) -> str:
    return Url(f"{path.rstrip('/')}/", path.store, path.key) if isinstance(path, Url) else path


def make_folder(path: str, *, durable: bool) -> None:
    if not isinstance(path, Url):
        retrying(lambda: atomic.make_folder(path, durable=durable))


def sync_folder(path: str) -> None:
    if not isinstance(path, Url):
        retrying(lambda: syscalls.sync_folder(path))


def sync_written(path: str) -> None:
    if not isinstance(path, Url):
        atomic.sync_written(path)

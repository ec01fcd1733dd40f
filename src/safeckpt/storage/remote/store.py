"""The storage interface, for any file system of fsspec's."""

import contextlib
import errno
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import PurePosixPath
from typing import Any, TypeVar

from safeckpt.errors import CorruptCheckpointError
from safeckpt.runtime.log import logger
from safeckpt.storage.common import interface, names
from safeckpt.storage.common.interface import Fence, Info, Sink, Source, Storage, replaced, unfenced
from safeckpt.storage.common.retrying import retrying
from safeckpt.storage.remote.parts import SMALLEST_PART
from safeckpt.storage.remote.secrets import Secrets
from safeckpt.storage.remote.source import RemoteSource
from safeckpt.storage.remote.url import Url

T = TypeVar("T")

# One stream moves less than 100 MB/s on the large stores.
IN_FLIGHT = 16

DENIED = (
    "Check the credentials in storage_options or the environment, and that they may list, read, write and delete here"
)

_TRANSIENT_STATUSES = (408, 429, 500, 502, 503, 504)
_STAMPS = ("generation", "ETag", "etag", "mtime", "last_modified", "modify", "created")
# How long a store may take over a move that its client has reported as done.
_MOVE_SECONDS = 600.0


class Store(Storage[Url]):
    checks_versions = False
    """Whether `read_into` itself notices that an object has been replaced."""
    _client_retries = False

    def __init__(self, filesystem: Any, secrets: Secrets) -> None:
        self._fs = filesystem
        self._secrets = secrets
        self.concurrent = bool(filesystem.async_impl)
        self.parallel_requests = IN_FLIGHT * self.concurrent
        self._turn: Any = contextlib.nullcontext() if self.concurrent else threading.RLock()

    def _once(self, url: Url, action: Callable[[], T]) -> T:
        """The client's own error may quote credentials, so it is not even kept as the cause."""
        try:
            with self._turn:
                return action()
        except MemoryError:
            raise
        except Exception as error:
            code, cause = self._explained(error)
        raise OSError(code, self._secrets.hidden_in(cause).rstrip("."), str(url))

    def _call(self, url: Url, action: Callable[[], T]) -> T:
        return retrying(lambda: self._once(url, action), frozenset({errno.ECONNRESET, errno.ETIMEDOUT}))

    def _explained(self, error: Exception) -> tuple[int, str]:
        status = getattr(error, "status", None) or getattr(error, "code", None)
        if isinstance(error, FileNotFoundError) or status == 404:
            return errno.ENOENT, os.strerror(errno.ENOENT)
        if isinstance(error, PermissionError) or status in (401, 403) or str(error).startswith("Forbidden"):
            return errno.EACCES, f"Access is denied ({error}). {DENIED}"
        cause = f"{type(error).__name__}: {error}"
        is_transient = isinstance(error, (ConnectionError, TimeoutError, EOFError)) or status in _TRANSIENT_STATUSES
        if is_transient and not self._client_retries:
            return errno.ECONNRESET, cause
        return error.errno if isinstance(error, OSError) and error.errno == errno.ENOSPC else errno.EIO, cause

    def join(self, url: Url, *names: str) -> Url:
        return url.child("/".join(filter(None, names)))

    def parent(self, url: Url) -> Url:
        return url.parent

    def absolute(self, url: Url, *, follow_links: bool = False) -> Url:
        return Url(url.rstrip("/"), self, url.key)

    def info(self, url: Url) -> Info | None:
        def ask() -> Info | None:
            self._fs.invalidate_cache()
            try:
                found = self._fs.info(url.key)
            except (FileNotFoundError, NotADirectoryError):
                return None
            version = next((str(found[name]) for name in _STAMPS if found.get(name)), "")
            return Info(int(found.get("size") or 0), found["type"] == "directory", version)

        return self._call(url, ask)

    def names_in(self, url: Url, *, deep: bool = False) -> list[str]:
        def ask() -> list[str]:
            self._fs.invalidate_cache()
            try:
                keys = self._fs.find(url.key) if deep else self._fs.ls(url.key, detail=False)
            except FileNotFoundError:
                return []
            start = f"{url.key.strip('/')}/".lstrip("/")
            return [key[len(start) :] for key in (key.strip("/") for key in keys) if key.startswith(start) and key]

        return self._call(url, ask)

    @contextlib.contextmanager
    def open_file(self, url: Url) -> Iterator[Source]:
        if (info := self.info(url)) is None or info.is_folder:
            code = errno.ENOENT if info is None else errno.EISDIR
            raise OSError(code, os.strerror(code), str(url))

        def check_unchanged() -> None:
            if not self.checks_versions and self.info(url) != info:
                raise replaced(url)

        try:
            yield RemoteSource(url, info.size, partial(self.read_into, url, info), self.parallel_requests)
        except CorruptCheckpointError:
            check_unchanged()
            raise
        check_unchanged()

    def read_into(self, url: Url, info: Info, out: memoryview, offset: int) -> None:
        def fetch() -> bytes:
            try:
                return bytes(self._fs.cat_file(url.key, start=offset, end=offset + len(out)))
            except FileNotFoundError:
                return b""

        if len(data := self._call(url, fetch)) != len(out):
            raise replaced(url)
        out[:] = data

    @contextlib.contextmanager
    def atomic_file(self, url: Url, size: int, /, fence: Fence = unfenced, **options: bool) -> Iterator[Sink]:
        with self.upload(url, size, fence) as sink:
            yield sink
        if size > SMALLEST_PART:
            self._try_to_drop_uploads(url, idle_for=interface.ABANDONED_AFTER_SECONDS)

    def new_file(self, url: Url, size: int, /, fence: Fence = unfenced) -> contextlib.AbstractContextManager[Sink]:
        return self.upload(url, size, fence, only_new=True)

    @contextlib.contextmanager
    def _unchanged(self, url: Url, version: str) -> Iterator[Info]:
        """Raises unless the object has this version both before and after the block."""
        if (found := self.file_info(url)) is None or found.version != version:
            raise replaced(url)
        yield found
        if self.file_info(url) != found:
            raise replaced(url)

    def _put(self, url: Url, content: bytes, *, overwrite: bool) -> None:
        if overwrite:
            with self.upload(url, len(content)) as sink:
                sink.write(memoryview(content), 0)
        else:
            self._put_if_absent(url, content)

    def _put_if_absent(self, url: Url, content: bytes) -> None:
        def put() -> None:
            self._make_parent(url)
            with contextlib.suppress(FileExistsError):
                self._fs.pipe_file(url.key, content, mode="create")

        self._call(url, put)

    def _make_parent(self, url: Url) -> None:
        if not self.concurrent:  # an object store has no folders, and would take this for a wish for a bucket
            self._fs.makedirs(url.parent.key, exist_ok=True)

    @contextlib.contextmanager
    def upload(self, url: Url, size: int, fence: Fence = unfenced, *, only_new: bool = False) -> Iterator[Sink]:
        """The object appears when the block ends, and not at all if it raises.

        `only_new` keeps a writer that was taken for dead from replacing its successor's file, where the store can.
        """
        # Some file systems show a file while it is written, so it has another name until it is whole.
        temporary = url.parent.child(names.temporary_file())
        try:
            with self._stream(url, temporary.key) as sink:
                yield sink
            self._move(temporary, url, size, fence)
        except BaseException:
            with contextlib.suppress(OSError):  # the first failure is the one to report
                self.remove(temporary)
            raise

    def _move(self, source: Url, target: Url, size: int, fence: Fence) -> None:
        """A move may be a copy on the server, which goes on after the client has returned."""
        old, started = self.info(target), time.monotonic()
        fence()
        self._once(target, lambda: self._fs.mv(source.key, target.key))
        while not self._has_arrived(source, target, size, old):
            if (waited := time.monotonic() - started) > _MOVE_SECONDS:
                raise OSError(errno.EIO, "The store has not finished moving it into place. Save again", str(target))
            time.sleep(min(0.05 + waited / 10, 2))

    def _has_arrived(self, source: Url, target: Url, size: int, old: Info | None) -> bool:
        if (now := self.info(target)) is None or self.info(source) is not None:
            return False
        return now.size == size or (now.size > 0 and now != old)  # another writer may have replaced it since

    @contextlib.contextmanager
    def _stream(self, url: Url, key: str, fence: Fence = unfenced) -> Iterator[Sink]:
        from fsspec.spec import AbstractBufferedFile

        self._call(url, lambda: self._make_parent(url))
        file = self._call(url, lambda: self._fs.open(key, "wb", block_size=32 << 20))
        try:
            yield _Stream(url, lambda data: self._once(url, lambda: file.write(data)))
            fence()
            self._once(url, file.close)
        except BaseException:
            is_upload = isinstance(file, AbstractBufferedFile)
            with contextlib.suppress(OSError):
                self._once(url, file.discard if is_upload else file.close)
            if is_upload:  # closing it, as its finalizer would, commits what it has
                file.closed = True
            raise

    def remove(self, url: Url, /, fence: Fence = unfenced, *, may_return: bool = False) -> None:
        fence()
        with contextlib.suppress(FileNotFoundError):
            self._call(url, lambda: self._fs.rm_file(url.key))

    def remove_empty_folders(self, url: Url, removed: Iterable[str]) -> None:
        folders = {"", *(up.as_posix() for name in removed for up in PurePosixPath(name).parents)} - {"."}
        for folder in () if self.concurrent else map(url.child, sorted(folders, reverse=True)):
            if not self.names_in(folder):
                with contextlib.suppress(FileNotFoundError):
                    self._call(folder, partial(self._fs.rmdir, folder.key))

    def drop_unfinished(
        self, folder: Url, /, fence: Fence = unfenced, only: Callable[[str], bool] | None = None
    ) -> None:
        self._try_to_drop_uploads(Url(f"{folder.rstrip('/')}/", self, folder.key), idle_for=0, fence=fence, only=only)

    def _try_to_drop_uploads(self, url: Url, **which: Any) -> None:
        try:
            self.drop_uploads(url, **which)
        except OSError as error:  # no reason not to save
            logger.info("Could not look for unfinished uploads: %s", error)

    def drop_uploads(
        self, url: Url, *, idle_for: float, fence: Fence = unfenced, only: Callable[[str], bool] | None = None
    ) -> None:
        """Free what killed writers have left of the object, or of those in the folder if `url` ends in a slash."""
        folder = url if url.endswith("/") else url.parent
        for name in self.names_in(folder) if only is None else ():  # a temporary name does not say whose it is
            if names.TEMPORARY_FILE.fullmatch(name) and self._idle_seconds(folder.child(name)) >= idle_for:
                self.remove(folder.child(name), fence)

    def _idle_seconds(self, url: Url) -> float:
        return 0 if (modified := self.modified_at(url)) is None else time.time() - modified

    def modified_at(self, url: Url) -> float | None:
        def ask() -> float | None:
            try:
                return float(self._fs.modified(url.key).timestamp())
            except (NotImplementedError, FileNotFoundError):
                return None

        return self._call(url, ask)


class BlobStore(Store):
    """An upload shows only once it is finished, as in Azure, whose client does not wait for a copy or a move."""

    _client_retries = True

    def upload(self, url: Url, size: int, fence: Fence = unfenced, *, only_new: bool = False) -> Any:
        return self._stream(url, url.key, fence)

    def drop_uploads(self, url: Url, **which: Any) -> None:
        """The store forgets them by itself."""


class GoogleStore(BlobStore):
    can_share = True

    def share(self, source: Url, target: Url, version: str, /, fence: Fence = unfenced) -> None:
        with self._unchanged(source, version):
            fence()
            self.copy(source, target)

    def copy(self, source: Url, target: Url) -> bool:
        self._call(target, lambda: self._fs.cp_file(source.key, target.key))
        return True


class _Stream(Sink):
    sequential = True

    def __init__(self, name: str, write: Callable[[bytes], object]) -> None:
        self.name = name
        self._write = write

    def write(self, data: memoryview, offset: int) -> None:
        self._write(bytes(data))

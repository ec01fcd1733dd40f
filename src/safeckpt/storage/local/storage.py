"""The storage interface, for a disk or a mount."""

import contextlib
import errno
import io
import os
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path

from safeckpt.storage.common import syscalls
from safeckpt.storage.common.interface import Fence, Info, Sink, Source, Storage, replaced, unfenced
from safeckpt.storage.common.retrying import retrying
from safeckpt.storage.common.streams import SpooledSource
from safeckpt.storage.local import atomic, copy_replace
from safeckpt.storage.local.files import LocalSource, ReopeningSource, is_bucket_mount

_ABSENT = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG)
# A file that is being read takes up to three descriptors, and the program needs some too.
_DESCRIPTORS_PER_OPEN_FILE = 8
_open: set[io.FileIO] = set()


def _raise_if_unexpected(error: OSError) -> None:
    """A live run may have just removed a folder, and one such as lost+found is another user's."""
    if error.errno not in _ABSENT and not isinstance(error, PermissionError):
        raise error


class LocalStorage(Storage[str]):
    is_local = can_share = True

    def join(self, path: str, *names: str) -> str:
        return os.path.join(path, *names)

    def parent(self, path: str) -> str:
        return os.path.dirname(path)

    def absolute(self, path: str, *, follow_links: bool = False) -> str:
        return os.path.realpath(path) if follow_links else os.path.abspath(path)

    def info(self, path: str) -> Info | None:
        try:
            status = retrying(lambda: os.stat(copy_replace.to_read(path)))
        except OSError as error:
            if error.errno in _ABSENT:
                return None
            raise
        return Info(status.st_size, stat.S_ISDIR(status.st_mode), f"{status.st_ino} {status.st_mtime_ns}")

    def modified_at(self, path: str) -> float | None:
        return os.stat(path).st_mtime

    def is_link(self, path: str) -> bool:
        return os.path.islink(path)

    def names_in(self, path: str, *, deep: bool = False) -> list[str]:
        if deep:
            folders = os.walk(path or os.curdir, onerror=_raise_if_unexpected)
            held = (Path(inner, name) for inner, _, names in folders for name in names)
            return [file.relative_to(path).as_posix() for file in held if file.is_file()]
        try:
            return copy_replace.with_noted(path, retrying(lambda: os.listdir(path)))
        except (FileNotFoundError, NotADirectoryError):
            return []

    @contextlib.contextmanager
    def open_file(self, path: str) -> Iterator[Source]:
        with retrying(lambda: io.FileIO(copy_replace.to_read(path))) as file:
            is_regular = stat.S_ISREG(os.fstat(file.fileno()).st_mode)
            if is_regular and len(_open) * _DESCRIPTORS_PER_OPEN_FILE >= syscalls.open_file_limit():
                closed = ReopeningSource(path, file)
                file.close()
                yield closed
                return
            with contextlib.closing(LocalSource(path, file) if is_regular else SpooledSource(file, path)) as source:
                _open.add(file)
                try:
                    yield source
                finally:
                    _open.discard(file)

    def atomic_file(
        self, path: str, size: int, /, fence: Fence = unfenced, **options: bool
    ) -> contextlib.AbstractContextManager[Sink]:
        return atomic.atomic_file(path, size, fence, **options)

    def new_file(self, path: str, size: int, /, fence: Fence = unfenced) -> contextlib.AbstractContextManager[Sink]:
        fence()
        os.makedirs(os.path.dirname(path), exist_ok=True)
        return atomic.new_file(path, size)

    def share(self, source: str, target: str, version: str, /, fence: Fence = unfenced) -> None:
        fence()
        os.makedirs(os.path.dirname(target), exist_ok=True)
        if os.path.islink(source):  # to a file that is someone else's
            raise replaced(source)
        os.link(source, target)
        self.sync_written(target)  # the count of its links, and its data if it is a copy that nobody has synced
        syscalls.evict(target)  # so that the disk is checked, and not the cache

    def _put(self, path: str, content: bytes, *, overwrite: bool) -> None:
        with (
            contextlib.suppress(FileExistsError),
            copy_replace.opened_anew(path) if overwrite else io.FileIO(path, "x") as file,
        ):
            file.write(content)

    def remove(self, path: str, /, fence: Fence = unfenced, *, may_return: bool = False) -> None:
        fence()
        copy_replace.forget(path)
        if os.path.lexists(path):
            with contextlib.suppress(FileNotFoundError):
                retrying(lambda: os.unlink(path))

    def remove_empty_folders(self, path: str, removed: Iterable[str]) -> None:
        for inner, _, held in os.walk(path, topdown=False):
            with contextlib.suppress(PermissionError, FileNotFoundError):  # a bucket's go with their last file
                if not held and not os.listdir(inner):
                    os.rmdir(inner)

    def make_folder(self, path: str, *, durable: bool) -> None:
        """With its parents, so that they too outlast a power cut."""
        if os.path.isdir(path := os.path.abspath(path)):
            return
        if (parent := os.path.dirname(path)) != path:
            self.make_folder(parent, durable=durable)
        retrying(lambda: os.makedirs(path, exist_ok=True))
        if durable:
            self.sync_folder(parent)

    def sync_folder(self, path: str) -> None:
        retrying(lambda: syscalls.sync_folder(path))

    def sync_written(self, path: str) -> None:
        with open(path, "r+b" if os.name == "nt" else "rb") as file:  # Windows syncs only what is open for writing
            syscalls.sync_file(file.fileno())

    def can_rename(self, path: str) -> bool:
        # A bucket's rename is a copy, if it has one.
        return atomic.renames_folders(path) and not is_bucket_mount(path)

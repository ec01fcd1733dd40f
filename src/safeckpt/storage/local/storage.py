"""The storage interface, for a disk or a mount."""

import contextlib
import errno
import io
import os
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path

from safeckpt.storage.common import syscalls
from safeckpt.storage.common.interface import Info, Sink, Source, Storage
from safeckpt.storage.common.retrying import retrying
from safeckpt.storage.common.streams import SpooledSource
from safeckpt.storage.local import atomic, copy_replace
from safeckpt.storage.local.files import LocalSource, takes_any_order

_ABSENT = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG)


class LocalStorage(Storage[str]):
    is_local = True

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

    def is_link(self, path: str) -> bool:
        return os.path.islink(path)

    def names_in(self, path: str, *, deep: bool = False) -> list[str]:
        if deep:
            return [file.relative_to(path).as_posix() for file in Path(path).rglob("*") if file.is_file()]
        try:
            return copy_replace.with_noted(path, retrying(lambda: os.listdir(path)))
        except (FileNotFoundError, NotADirectoryError):
            return []

    @contextlib.contextmanager
    def open_file(self, path: str) -> Iterator[Source]:
        with retrying(lambda: io.FileIO(copy_replace.to_read(path))) as file:
            is_regular = stat.S_ISREG(os.fstat(file.fileno()).st_mode)
            with contextlib.closing(LocalSource(path, file) if is_regular else SpooledSource(file, path)) as source:
                yield source

    def atomic_file(self, path: str, size: int, /, **options: bool) -> contextlib.AbstractContextManager[Sink]:
        return atomic.atomic_file(path, size, **options)

    def new_file(self, path: str, size: int) -> contextlib.AbstractContextManager[Sink]:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        return atomic.new_file(path, size)

    def put(self, path: str, content: bytes, *, overwrite: bool) -> None:
        if overwrite:
            with copy_replace.opened_anew(path) as file:
                file.write(content)
        else:
            with contextlib.suppress(FileExistsError):
                self.write_new(path, content)

    def remove(self, path: str) -> None:
        copy_replace.forget(path)
        if os.path.lexists(path):
            with contextlib.suppress(FileNotFoundError):
                retrying(lambda: os.unlink(path))

    def remove_empty_folders(self, path: str, removed: Iterable[str]) -> None:
        for inner, _, held in os.walk(path, topdown=False):
            if not held and not os.listdir(inner):
                with contextlib.suppress(PermissionError, FileNotFoundError):  # a bucket's go with their last file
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
        # A mount that takes writes only in order is a bucket, whose rename is a copy if it has one.
        return atomic.renames_folders(path) and takes_any_order(path)

"""What safeckpt needs of a disk or a store, and of a file in one."""

import errno
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Generic, NamedTuple, TypeAlias, TypeVar

from safeckpt.errors import CorruptCheckpointError
from safeckpt.storage.common.retrying import retrying

P = TypeVar("P", bound=str)

Fence: TypeAlias = Callable[[], None]
"""Raises unless the caller may still change the folder. Storage calls it as late before a change as it can."""

# Direct I/O needs offsets, lengths and addresses in whole device blocks; this covers every common device.
PAGE = 4096
# Locks may not reach across hosts, so another host's file counts as abandoned only once it is this old.
ABANDONED_AFTER_SECONDS = 3600
LOCK_BYTES = 1000


def unfenced() -> None:
    """For a change that needs no lock."""


class Source(ABC):
    """A file to read."""

    name: str
    concurrent = False
    """Whether several threads may read at once."""
    distant = False
    """Whether each read takes a round trip, so that they had better be few and large."""
    may_continue = False
    """Whether other data may follow the checkpoint, as in a stream."""

    @abstractmethod
    def extent(self, wanted: int) -> int:
        """How many of the first `wanted` bytes exist."""

    @abstractmethod
    def read_into(self, out: memoryview, offset: int) -> None:
        """Fill `out`, or raise."""

    def read(self, offset: int, size: int) -> bytearray:
        data = bytearray(size)
        self.read_into(memoryview(data), offset)
        return data

    def start_bulk_read(self, nbytes: int) -> bool:
        """Prepare to read `nbytes`. True where `read_pages` will be faster than `read_into`."""
        return False

    def read_pages(self, out: memoryview, offset: int, size: int) -> None:
        """Read `size` bytes. `out` and `offset` are page-aligned, and `out` has room for whole pages."""
        self.read_into(out[:size], offset)

    def mapping(self) -> memoryview | None:
        """The whole file, mapped so that writes stay private. None where it cannot be."""
        return None

    def reopenable_path(self) -> str | None:
        """A path to this very file, for a library that takes nothing else. None where there is none."""
        return None

    def leave_at(self, offset: int) -> None:  # noqa: B027
        """Note where the checkpoint ends, for whoever reads a stream next."""

    def _cut_short(self) -> CorruptCheckpointError:
        return CorruptCheckpointError(
            "the file was cut short while it was being read. Another program is writing it "
            "in place; load it again when that has finished.",
            path=self.name,
        )


class Sink(ABC):
    """A file to write."""

    name: str
    sequential = False
    """Whether bytes must arrive in order, from the calling thread."""

    @abstractmethod
    def write(self, data: memoryview, offset: int) -> None:
        """Write all of `data`, or raise."""

    def write_pages(self, data: memoryview, offset: int) -> None:
        """As `write`, for whole pages at a page-aligned address and offset."""
        self.write(data, offset)

    def flush(self) -> None:  # noqa: B027
        """Once all is written: pass on what was held back, so that a full disk shows now."""


class Info(NamedTuple):
    size: int
    is_folder: bool = False
    version: str = ""


class Seen(NamedTuple):
    """A lock file, as it was at one moment."""

    content: bytes
    version: str = ""


class Storage(ABC, Generic[P]):
    """Callers go through `storage.fs`. The defaults suit a store, which has no links and no folders of its own."""

    is_local = False
    parallel_requests = 0
    """How many are worth making at once. 0 where threads gain nothing."""
    can_share = False
    """Whether `share` is worth a try."""

    @abstractmethod
    def join(self, path: P, /, *names: str) -> str: ...

    @abstractmethod
    def parent(self, path: P, /) -> str: ...

    @abstractmethod
    def absolute(self, path: P, /, *, follow_links: bool = False) -> str:
        """With no slash at its end."""

    @abstractmethod
    def info(self, path: P, /) -> Info | None: ...

    def file_info(self, path: P, /) -> Info | None:
        """For a caller to whom a folder is as good as nothing, which may spare a request."""
        return self.info(path)

    @abstractmethod
    def modified_at(self, path: P, /) -> float | None:
        """Of a file, in seconds since 1970. None where the storage does not say."""

    def is_link(self, path: P, /) -> bool:
        return False

    @abstractmethod
    def names_in(self, path: P, /, *, deep: bool = False) -> list[str]:
        """What the folder holds, or with `deep` the files below it. Empty if it does not exist. Never cached."""

    @abstractmethod
    def open_file(self, path: P, /) -> AbstractContextManager[Source]: ...

    @abstractmethod
    def atomic_file(
        self, path: P, size: int, /, fence: Fence = unfenced, **options: bool
    ) -> AbstractContextManager[Sink]:
        """A sink whose contents replace `path` when the block ends, and vanish if it raises.

        The `options` are those of `local.atomic.atomic_file`.
        """

    @abstractmethod
    def new_file(self, path: P, size: int, /, fence: Fence = unfenced) -> AbstractContextManager[Sink]:
        """A file in a checkpoint that is not committed yet. Its folder is made, and no name is synced."""

    def write_new(self, path: P, content: bytes, /, fence: Fence = unfenced) -> None:
        def attempt() -> None:
            with self.new_file(path, len(content), fence) as sink:
                sink.write(memoryview(content), 0)

        retrying(attempt)

    def peek(self, path: P, /) -> Seen | None:
        """Read a lock file, if it is there."""

        def attempt() -> Seen:
            with self.open_file(path) as source:
                return Seen(bytes(source.read(0, source.extent(LOCK_BYTES))))

        try:
            return retrying(attempt)
        except FileNotFoundError:
            return None

    def swap(self, path: P, old: Seen | None, new: bytes | None, /) -> None:
        """Write a lock file, or remove it, if it is still `old`. Only another look tells whether it was.

        That is one step only in a store with conditional writes.
        """
        if self.peek(path) != old:
            return
        if new is None:
            self.remove(path)
        else:
            self._put(path, new, overwrite=old is not None)

    @abstractmethod
    def _put(self, path: P, content: bytes, /, *, overwrite: bool) -> None:
        """Without `overwrite`, a file that is there stays, and of two callers one should win."""

    def copy(self, source: P, target: P, /) -> bool:
        """Without moving the bytes through this host. False where that cannot be done."""
        return False

    def share(self, source: P, target: P, version: str, /, fence: Fence = unfenced) -> None:
        """As `new_file`, with the contents of `source`, and without writing them. It raises where that is refused.

        A store holds `source` to its `version`. On a disk that would prove little, so the caller reads `target` back.
        """
        raise OSError(errno.ENOTSUP, "This storage has neither links nor copies on the server", str(target))

    @abstractmethod
    def remove(self, path: P, /, fence: Fence = unfenced, *, may_return: bool = False) -> None:
        """A file, if it is there. `may_return` says that the next writer may put the same bytes under its name."""

    @abstractmethod
    def remove_empty_folders(self, path: P, removed: Iterable[str], /) -> None:
        """After the files `removed` have gone from it. `path` itself counts."""

    def drop_unfinished(self, folder: P, /, fence: Fence = unfenced, only: Callable[[str], bool] | None = None) -> None:
        """Abort the uploads of earlier writers, dead or stalled, which no listing shows. `only` picks them by name."""

    def make_folder(self, path: P, /, *, durable: bool) -> None: ...

    def sync_folder(self, path: P, /) -> None: ...

    def sync_written(self, path: P, /) -> None:
        """For a file that other code has written and closed. Its data is synced, and its name is not."""

    def can_rename(self, folder: P, /) -> bool:
        """Whether the folders in it can be renamed in one step."""
        return False


def replaced(path: str) -> OSError:
    """A passing failure, after which a reader starts over."""
    return OSError(errno.ESTALE, "It was replaced or removed while it was being read", str(path))


_ADVICE = {
    errno.ENOSPC: "Free some space: the new checkpoint is written in full before the old one is removed",
    errno.EDQUOT: "Raise the quota or free some space",
    errno.EFBIG: "Raise the file size limit, or use a file system that takes larger files",
    errno.EACCES: "Saving needs write permission on the file and on its folder",
    errno.EROFS: "Save to a file system that is mounted for writing",
    errno.ENOENT: "Create the folder first",
}


@contextmanager
def naming(path: str, *, saving: bool = False) -> Iterator[None]:
    """Make an `OSError` name the caller's path, where it would name a temporary file or nothing."""
    try:
        yield
    except OSError as error:
        if error.errno is None or error.filename == path or "://" in path:
            raise
        advice = _ADVICE.get(error.errno) if saving else None
        cause = f"{error.strerror}. {advice}" if advice else error.strerror
        raise OSError(error.errno, cause, path) from error

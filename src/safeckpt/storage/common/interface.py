"""What the reader and the writer need from a place that holds bytes."""

import errno
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager

from safeckpt.errors import CorruptCheckpointError

# Direct I/O needs offsets, lengths and addresses in whole device blocks; this covers every common device.
PAGE = 4096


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

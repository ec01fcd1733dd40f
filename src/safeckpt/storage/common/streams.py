"""Binary file objects, pipes and devices."""

import errno
import io
import os
import stat
import sys
import tempfile
from typing import Any

from safeckpt.storage.common import syscalls
from safeckpt.storage.common.interface import Sink, Source, naming

_PIECE = 8 << 20
_SPOOL_IN_MEMORY = 32 << 20
_OS_FILES = (io.FileIO, io.BufferedWriter, io.BufferedRandom)


def stream_name(file: Any) -> str:
    name = getattr(file, "name", None)
    return name if isinstance(name, str) else f"<{type(file).__name__}>"


def can_seek(file: Any) -> bool:
    if hasattr(file, "seekable"):
        return bool(file.seekable())
    return hasattr(file, "seek") and hasattr(file, "tell")


class SeekableSource(Source):
    """Reads from the file object's current position."""

    may_continue = True

    def __init__(self, file: Any, name: str) -> None:
        self.name = name
        self._file = file
        self._start: int = file.tell()
        file.seek(0, os.SEEK_END)
        self._size: int = max(0, file.tell() - self._start)
        file.seek(self._start)

    def extent(self, wanted: int) -> int:
        return min(wanted, self._size)

    def read_into(self, out: memoryview, offset: int) -> None:
        done = 0
        with naming(self.name):
            self._file.seek(self._start + offset)
            while done < len(out):
                count = self._read_some(out[done : done + _PIECE])
                if not count:
                    raise self._cut_short()
                done += count

    def _read_some(self, out: memoryview) -> int:
        if isinstance(self._file, (io.BytesIO, io.BufferedReader, *_OS_FILES)):
            return self._file.readinto(out) or 0
        data = self._file.read(len(out))
        out[: len(data)] = data
        return len(data)

    def leave_at(self, offset: int) -> None:
        self._file.seek(self._start + offset)


class SpooledSource(SeekableSource):
    """Copies a stream that cannot seek to a temporary file, as far as asked and no further.

    Sizes in a header can then be checked against bytes that have really arrived.
    """

    def __init__(self, stream: Any, name: str) -> None:
        super().__init__(tempfile.SpooledTemporaryFile(_SPOOL_IN_MEMORY), name)  # noqa: SIM115
        self._stream = stream

    def extent(self, wanted: int) -> int:
        with naming(self.name):
            self._file.seek(self._size)
            while self._size < wanted and (data := self._stream.read(min(_PIECE, wanted - self._size))):
                self._size += self._file.write(data)
        return min(wanted, self._size)

    def close(self) -> None:
        self._file.close()


class Window(Source):
    """A range of another source."""

    def __init__(self, whole: Source, start: int, size: int) -> None:
        self.name, self.distant, self.concurrent = whole.name, whole.distant, whole.concurrent
        self._whole, self.start, self._size = whole, start, size

    def extent(self, wanted: int) -> int:
        return min(wanted, self._size)

    def read_into(self, out: memoryview, offset: int) -> None:
        if offset + len(out) > self._size:
            raise self._cut_short()
        self._whole.read_into(out, self.start + offset)


class SourceFile(io.RawIOBase):
    """A source as a file object, for libraries that need one."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origin = self._source.extent(sys.maxsize) if whence == os.SEEK_END else self._position if whence else 0
        if origin + offset < 0:
            raise OSError(errno.EINVAL, "seek before the start")
        self._position = origin + offset
        return self._position

    def readinto(self, buffer: Any) -> int:
        out = memoryview(buffer).cast("B")
        count = max(0, self._source.extent(self._position + len(out)) - self._position)
        self._source.read_into(out[:count], self._position)
        self._position += count
        return count


def as_file(source: Source) -> io.BufferedReader:
    return io.BufferedReader(SourceFile(source), _PIECE if source.distant else io.DEFAULT_BUFFER_SIZE)


class SinkFile(io.RawIOBase):
    """A sink as a file object, for libraries that need one."""

    def __init__(self, sink: Sink) -> None:
        self._sink, self._position = sink, 0
        self._failure: OSError | None = None

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        view = memoryview(data).cast("B")
        try:
            self._sink.write(view, self._position)
        except OSError as error:
            self._failure = self._failure or error
            raise
        self._position += len(view)
        return len(view)

    def __exit__(self, *_: object) -> None:
        if self._failure is not None:  # torch reports a full disk as a wrong position
            raise self._failure


class StreamSink(Sink):
    """Writes from the file object's current position.

    It never seeks, because `seekable()` cannot be trusted: a file opened for appending and a gzip
    stream both claim it.
    """

    sequential = True

    def __init__(self, file: Any, name: str) -> None:
        self.name = name
        self._file = file

    def write(self, data: memoryview, offset: int) -> None:
        while data:
            # An unknown object may keep what it is given, and our buffer is about to be reused.
            count = self._file.write(data if type(self._file) in (io.BytesIO, *_OS_FILES) else bytes(data))
            if count is None and not isinstance(self._file, io.RawIOBase):
                return
            if not count:
                raise OSError(errno.EAGAIN, "the stream accepted no data; open it in blocking mode")
            data = data[count:]

    def finish(self, *, durable: bool) -> None:
        if hasattr(self._file, "flush"):
            self._file.flush()
        raw = getattr(self._file, "raw", self._file)
        if durable and isinstance(raw, io.FileIO) and stat.S_ISREG(os.fstat(raw.fileno()).st_mode):
            syscalls.sync_file(raw.fileno())

"""Reading and writing a regular file from several threads, with direct I/O where it pays."""

import contextlib
import errno
import io
import os
import threading

from safeckpt.runtime.forks import not_inherited
from safeckpt.storage.common import names, syscalls
from safeckpt.storage.common.interface import PAGE, Sink, Source, naming, replaced
from safeckpt.storage.common.retrying import TRANSIENT, retrying

# Below this, the page cache is at least as fast as direct I/O.
DIRECT_FROM = 16 << 20
# A file this small is written in one call, which any mount takes.
_GATHERED_UP_TO = 256 << 10
_CACHE_SAMPLES = 64
# macOS and Windows refuse a single read or write of 2 GiB.
_LARGEST_CALL = 1 << 30


class _Descriptors:
    """A file's ordinary descriptor, and a direct one for as long as the file system honours it."""

    def __init__(self, file: io.FileIO) -> None:
        self.fd = file.fileno()
        self._file = not_inherited(file)
        self._direct_file: io.FileIO | None = None
        self._direct = False
        self._position = threading.Lock()  # stands in for pread and pwrite

    def _go_direct(self, path: str, flags: int) -> None:
        if self._direct_file is None and (fd := syscalls.reopen_direct(path, self.fd, flags)) is not None:
            self._direct_file, self._direct = not_inherited(io.FileIO(fd)), True

    def _give_up_direct(self, error: OSError) -> None:
        # Some file systems accept O_DIRECT when opening and refuse it only now, and some drivers'
        # pinned memory cannot take part in it. A stale handle is dealt with on the ordinary way.
        if error.errno not in (*syscalls.UNSUPPORTED, errno.EFAULT, errno.ESTALE):
            raise error
        self._direct = False

    def close(self) -> None:
        try:
            if self._direct_file is not None:
                self._direct_file.close()
        finally:
            self._file.close()


class LocalSource(_Descriptors, Source):
    concurrent = True

    def __init__(self, path: str, file: io.FileIO) -> None:
        super().__init__(file)
        self.name = path
        self._status = os.fstat(self.fd)
        self.size = self._status.st_size

    def extent(self, wanted: int) -> int:
        return min(wanted, self.size)

    def read_into(self, out: memoryview, offset: int) -> None:
        done = 0
        try:
            while done < len(out):
                count = self._read_some(out[done : done + _LARGEST_CALL], offset + done)
                if not count:
                    raise self._cut_short()
                done += count
        except OSError as error:
            with naming(self.name):  # entered only now, since this runs for every chunk
                if error.errno not in TRANSIENT or not retrying(lambda: self._read_anew(out[done:], offset + done)):
                    raise

    def _read_anew(self, out: memoryview, offset: int) -> bool:
        """NFS may forget a handle while the file stays. False if the name is another file's by now."""
        with io.FileIO(self.name) as file:
            if not _is_unchanged(file, self._status):
                return False
            os.dup2(file.fileno(), self.fd, inheritable=False)
        while out:
            if not (count := self._read_some(out[:_LARGEST_CALL], offset)):
                raise self._cut_short()
            out, offset = out[count:], offset + count
        return True

    def _read_some(self, out: memoryview, offset: int) -> int:
        if hasattr(os, "preadv"):
            return os.preadv(self.fd, [out], offset)
        with self._position:
            self._file.seek(offset)
            return self._file.readinto(out) or 0

    def mapping(self) -> memoryview:
        with naming(self.name):
            return memoryview(syscalls.map_privately(self.fd))

    def reopenable_path(self) -> str | None:
        # Not its name, which a newer file may have taken, and from which torch would guess a format.
        path = f"/proc/self/fd/{self.fd}"
        return path if os.path.exists(path) else None

    def start_bulk_read(self, nbytes: int) -> bool:
        if nbytes < DIRECT_FROM or not self._is_cold():
            return False
        self._go_direct(self.name, os.O_RDONLY)
        # Direct reads leave the cache empty, so a file that is loaded often would stay cold for good.
        # Its last page in the cache tells the next reader to go through the cache instead.
        self.read(self.size - 1, 1)
        return self._direct

    def _is_cold(self) -> bool:
        spread = [self.size * (2 * n + 1) // (2 * _CACHE_SAMPLES) for n in range(_CACHE_SAMPLES)]
        cached = syscalls.cached_pages(self.fd, [*spread, self.size - 1])
        return cached is not None and not cached[-1] and sum(cached) < _CACHE_SAMPLES // 2

    def read_pages(self, out: memoryview, offset: int, size: int) -> None:
        done = 0
        if self._direct and self._direct_file is not None:
            with naming(self.name):
                try:
                    done = os.preadv(self._direct_file.fileno(), [out[: size + -size % PAGE]], offset)
                except OSError as error:
                    self._give_up_direct(error)
        if done < size:
            self.read_into(out[done:size], offset + done)


class ReopeningSource(Source):
    """Holds no descriptor between reads, for a checkpoint of more files than a process may have open."""

    concurrent = True

    def __init__(self, path: str, file: io.FileIO) -> None:
        self.name, self._path, self._status = path, os.path.abspath(file.name), os.fstat(file.fileno())

    def extent(self, wanted: int) -> int:
        return min(wanted, self._status.st_size)

    def read_into(self, out: memoryview, offset: int) -> None:
        with contextlib.suppress(FileNotFoundError), io.FileIO(self._path) as file:
            if _is_unchanged(file, self._status):
                return LocalSource(self.name, file).read_into(out, offset)
        raise replaced(self.name)


def _is_unchanged(file: io.FileIO, before: os.stat_result) -> bool:
    now = os.fstat(file.fileno())
    return all(getattr(now, fact) == getattr(before, fact) for fact in ("st_ino", "st_size", "st_mtime_ns"))


class LocalSink(_Descriptors, Sink):
    def __init__(self, name: str, file: io.FileIO) -> None:
        super().__init__(file)
        self.name = name
        self._gathered: memoryview | None = None

    def prepare(self, path: str, size: int, *, durable: bool) -> None:
        if 0 < size <= _GATHERED_UP_TO:  # 0 also stands for a size that is not known
            self._gathered = memoryview(bytearray(size))
        elif not takes_any_order(os.path.dirname(path)):
            self.sequential = True
        elif size >= DIRECT_FROM:
            syscalls.reserve(self.fd, size)
            if durable:  # without a sync to wait for, the page cache is the faster way
                self._go_direct(path, os.O_WRONLY)

    def flush(self) -> None:
        gathered, self._gathered = self._gathered, None
        if gathered is not None:
            self.write(gathered, 0)

    def write(self, data: memoryview, offset: int) -> None:
        if self._gathered is not None:
            self._gathered[offset : offset + len(data)] = data
            return
        done = 0
        while done < len(data):
            count = self._write_some(data[done : done + _LARGEST_CALL], offset + done)
            if not count:
                raise OSError(errno.EIO, "the file system accepted no data")
            done += count

    def _write_some(self, data: memoryview, offset: int) -> int:
        if hasattr(os, "pwrite"):
            return os.pwrite(self.fd, data, offset)
        with self._position:
            self._file.seek(offset)
            return self._file.write(data) or 0

    def write_pages(self, data: memoryview, offset: int) -> None:
        done = 0
        if self._direct and self._direct_file is not None:
            try:
                done = os.pwrite(self._direct_file.fileno(), data, offset)
            except OSError as error:
                self._give_up_direct(error)
        self.write(data[done:], offset + done)


def is_bucket_mount(folder: str) -> bool:
    """This also answers on a full disk, which a bucket never is."""
    with syscalls.unless_refused(syscalls.FULL):
        return not takes_any_order(folder)
    return False


def takes_any_order(folder: str) -> bool:
    """A mount of a bucket may take a file only from start to end, and spoils one on which anything else is tried."""
    path = os.path.join(folder, names.temporary_file())
    try:
        with syscalls.unless_refused():
            with io.FileIO(path, "x") as trial:
                for offset in (0, 2, 1) if hasattr(os, "pwrite") else ():
                    os.pwrite(trial.fileno(), b"\0", offset)
            return True
        return False
    finally:
        with contextlib.suppress(OSError):  # a sweep follows
            os.unlink(path)

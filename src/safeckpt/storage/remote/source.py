"""Reading an object by ranges."""

from collections.abc import Callable
from functools import partial

from safeckpt.runtime.workers import Workers
from safeckpt.storage.common.interface import Source

# Most headers, and most small files, then take one request.
_HEAD = 64 << 10
_RANGE = 8 << 20


class RemoteSource(Source):
    distant = True

    def __init__(self, name: str, size: int, read: Callable[[memoryview, int], None], threads: int) -> None:
        self.name, self._size, self._read, self._threads = name, size, read, threads
        self.concurrent = bool(threads)
        self._head = memoryview(bytearray(min(_HEAD, size)))
        read(self._head, 0)

    def extent(self, wanted: int) -> int:
        return min(wanted, self._size)

    def read_into(self, out: memoryview, offset: int) -> None:
        if offset + len(out) > self._size:
            raise self._cut_short()
        known = self._head[offset : offset + len(out)]
        out[: len(known)] = known
        starts = range(len(known), len(out), _RANGE)
        with Workers(self._threads if len(starts) > 1 else 0) as workers:
            for job in [workers.submit(partial(self._read, out[at : at + _RANGE], offset + at)) for at in starts]:
                job.result()

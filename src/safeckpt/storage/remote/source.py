"""Reading an object by ranges."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from safeckpt.errors import CorruptCheckpointError
from safeckpt.runtime.workers import Workers
from safeckpt.storage.common.interface import Source
from safeckpt.storage.remote.store import IN_FLIGHT, Info, replaced
from safeckpt.storage.remote.url import Url

# Most headers, and most small files, then take one request.
_HEAD = 64 << 10
_RANGE = 8 << 20


class RemoteSource(Source):
    distant = True

    def __init__(self, url: Url, info: Info) -> None:
        self.name = self._url = url
        self._info = info
        self.concurrent = url.store.concurrent
        self._head = memoryview(bytearray(min(_HEAD, info.size)))
        url.store.read_into(url, info, self._head, 0)

    def extent(self, wanted: int) -> int:
        return min(wanted, self._info.size)

    def read_into(self, out: memoryview, offset: int) -> None:
        if offset + len(out) > self._info.size:
            raise self._cut_short()
        known = self._head[offset : offset + len(out)]
        out[: len(known)] = known
        starts = range(len(known), len(out), _RANGE)
        read = partial(self._url.store.read_into, self._url, self._info)
        with Workers(IN_FLIGHT if self.concurrent and len(starts) > 1 else 0) as workers:
            for job in [workers.submit(partial(read, out[at : at + _RANGE], offset + at)) for at in starts]:
                job.result()


@contextmanager
def open_remote(url: Url) -> Iterator[Source]:
    if (info := url.store.info(url)) is None or info.is_folder:
        code = errno.ENOENT if info is None else errno.EISDIR
        raise OSError(code, os.strerror(code), str(url))

    def check_unchanged() -> None:
        if not url.store.checks_versions and url.store.info(url) != info:
            raise replaced(url)

    try:
        yield RemoteSource(url, info)
    except CorruptCheckpointError:
        check_unchanged()
        raise
    check_unchanged()

"""Sources for a checkpoint of more files than a process may hold open, and for a range within a file."""

import threading
from collections import OrderedDict
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack

from safeckpt.errors import CorruptCheckpointError
from safeckpt.storage.common.interface import Info, Source

_MOST_OPEN = 64


class Pool:
    """Threads may read at once, if it is from one file."""

    def __init__(
        self, open_file: Callable[[str], AbstractContextManager[Source]], info: Callable[[str], Info | None]
    ) -> None:
        self._open_file, self._info = open_file, info
        self._open: OrderedDict[str, tuple[Source, ExitStack]] = OrderedDict()
        self._versions: dict[str, Info | None] = {}
        self._lock = threading.Lock()

    def source(self, path: str) -> Source:
        def opened() -> Source:
            with self._lock:
                return self._opened(path)

        return Window(opened, 0, opened().extent(2**63))

    def _opened(self, path: str) -> Source:
        if path not in self._open:
            if len(self._open) >= _MOST_OPEN:
                self._open.popitem(last=False)[1][1].close()
            stack = ExitStack()
            self._open[path] = stack.enter_context(self._open_file(path)), stack
            if self._versions.setdefault(path, version := self._info(path)) != version:
                self._open.pop(path)[1].close()
                raise CorruptCheckpointError("it was replaced while it was being read. Load it again.", path=path)
        self._open.move_to_end(path)
        return self._open[path][0]

    def close(self) -> None:
        while self._open:
            self._open.popitem()[1][1].close()


class Window(Source):
    def __init__(self, whole: Callable[[], Source], start: int, size: int) -> None:
        self.name, self.distant, self.concurrent = whole().name, whole().distant, whole().concurrent
        self._whole, self.start, self._size = whole, start, size

    def extent(self, wanted: int) -> int:
        return min(wanted, self._size)

    def read_into(self, out: memoryview, offset: int) -> None:
        if offset + len(out) > self._size:
            raise self._cut_short()
        self._whole().read_into(out, self.start + offset)

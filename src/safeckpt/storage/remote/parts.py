"""Cutting what the writer gives, in any order, into the equal parts of a multipart upload."""

import errno
import io
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from safeckpt.runtime.workers import Workers
from safeckpt.storage.common.interface import Sink

# S3 takes 10,000 parts, of 5 MiB or more. Some stores that speak its protocol want them all of one size.
MOST_PARTS = 10_000
SMALLEST_PART = 8 << 20
# Parts in memory. The client copies each that it sends, and with the writer's own buffers all must fit in 512 MiB.
BUDGET = 136 << 20
# The first part waits for the header, while the writer may be filling two more.
LARGEST_PART = 64 << 20


def part_size(name: str, size: int) -> int:
    needed = max(SMALLEST_PART, -(-size // MOST_PARTS))
    if needed > LARGEST_PART:
        cause = f"One object takes at most {LARGEST_PART * MOST_PARTS / 1e9:.0f} GB. Pass max_shard_size"
        raise OSError(errno.EFBIG, cause, str(name))
    return needed + -needed % (1 << 20)


@dataclass
class _Part:
    buffer: io.BytesIO
    missing: int


class PartsSink(Sink):
    def __init__(self, name: str, size: int, send: Callable[[int, bytes], None], workers: Workers) -> None:
        """`send` takes a part's number, from 0, and its bytes."""
        self.name = name
        self._size, self._part_size = size, part_size(name, size)
        self._send, self._workers = send, workers
        self._filling: dict[int, _Part] = {}
        # Freed, they would pile up in each thread's heap. One that the client still holds is copied on write.
        self._spare: list[io.BytesIO] = []
        self._sending = self._sent = 0
        self._failure: BaseException | None = None
        self._state = threading.Condition()

    def write(self, data: memoryview, offset: int) -> None:
        while data:
            number, at = divmod(offset, self._part_size)
            part, count = self._part(number), min(len(data), self._part_size - at)
            with part.buffer.getbuffer() as memory:
                memory[at : at + count] = data[:count]
            data, offset = data[count:], offset + count
            with self._state:
                part.missing -= count
                if not part.missing:
                    self._sending += 1
                    self._workers.submit(partial(self._deliver, number, self._filling.pop(number).buffer))

    def _part(self, number: int) -> _Part:
        def can_go_on() -> bool:
            has_room = (len(self._filling) + self._sending + 1) * self._part_size <= BUDGET
            return number in self._filling or has_room or not self._sending or self._failure is not None

        with self._state:
            self._state.wait_for(can_go_on)
            if self._failure is not None:
                raise self._failure
            if number not in self._filling:
                size = min(self._part_size, self._size - number * self._part_size)
                buffer = self._spare.pop() if self._spare and size == self._part_size else io.BytesIO(bytes(size))
                self._filling[number] = _Part(buffer, size)
            return self._filling[number]

    def _deliver(self, number: int, buffer: io.BytesIO) -> None:
        failure = None
        try:
            if self._failure is None:
                self._send(number, buffer.getvalue())  # which is no copy
        except BaseException as error:
            failure = error
        with self._state:
            self._failure = self._failure or failure
            if (number + 1) * self._part_size <= self._size:
                self._spare.append(buffer)
            self._sending -= 1
            self._sent += 1
            self._state.notify_all()

    def finish(self) -> None:
        with self._state:
            self._state.wait_for(lambda: not self._sending)
            self._spare.clear()
        if self._failure is not None:
            raise self._failure
        if self._sent != -(-self._size // self._part_size):
            raise OSError(errno.EIO, "Part of the object was never written", str(self.name))

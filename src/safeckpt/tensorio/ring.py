"""The pinned buffers through which a save or a load reaches an accelerator."""

import contextlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator

import torch

from safeckpt.core.tensors import streams
from safeckpt.tensorio.blocks import BUFFER, Buffers


class _Ring(Buffers):
    """It has at most one buffer more than its user holds at once, however many files that reads."""

    non_blocking = True

    def __init__(self, device: torch.device, mark: streams.Mark) -> None:
        super().__init__(BUFFER)
        self._device, self._mark = device, mark
        self._being_copied: deque[tuple[Callable[[], None], memoryview]] = deque()

    def _allocate(self) -> memoryview:
        return streams.pinned(BUFFER, self._device)

    def take(self) -> memoryview:
        if not self._free and len(self._being_copied) > 1:  # the device still has the next one to work on
            wait, buffer = self._being_copied.popleft()
            wait()
            return buffer
        return super().take()

    def mark(self) -> Callable[[], None]:
        return self._mark()

    def give_back_once_copied(self, buffer: memoryview) -> None:
        self._being_copied.append((self.mark(), buffer))


@contextlib.contextmanager
def ring_for(devices: Iterable[torch.device]) -> Iterator[Buffers | None]:
    """None if `devices` need none. The block runs in `side_streams`."""
    if not (apart := streams.with_streams(devices)):
        yield None
        return
    with streams.side_streams(apart) as mark:
        yield _Ring(apart[0], mark)

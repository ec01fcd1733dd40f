"""Page-aligned staging memory."""

import mmap
from collections.abc import Callable
from typing import TypeAlias

from safeckpt.storage.common import syscalls
from safeckpt.storage.common.interface import PAGE
from safeckpt.tensorio.blocks import BUFFER, SLACK

Allocator: TypeAlias = Callable[[int], memoryview]


def host_memory(size: int) -> memoryview:
    # A mapping goes back to the system when dropped. Only a private one can have huge pages.
    private = hasattr(mmap, "MAP_PRIVATE")
    memory = memoryview(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE) if private else mmap.mmap(-1, size))
    syscalls.prefer_huge_pages(memory)
    syscalls.keep_from_children(memory)
    return memory


class Buffers:
    """Buffers for the blocks of `nbytes` of data, each allocated when first needed and then reused."""

    def __init__(self, nbytes: int, allocate: Allocator | None = None) -> None:
        self._size = min(BUFFER, nbytes + SLACK)
        self._allocate = allocate or host_memory
        self._free: list[memoryview] = []

    def take(self) -> memoryview:
        if self._free:
            return self._free.pop()
        memory = self._allocate(self._size)
        return memory[-syscalls.address_of(memory) % PAGE :]

    def give_back(self, buffer: memoryview) -> None:
        self._free.append(buffer)

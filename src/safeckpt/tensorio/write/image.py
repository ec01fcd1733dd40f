"""A file's data as it will lie on the disk, in host memory that nothing changes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from safeckpt.format.checksums import CHUNK
from safeckpt.format.entries import Entry
from safeckpt.runtime.copying import copy_bytes
from safeckpt.storage.common.interface import PAGE

# Few enough to stay in the cache for a second look, and enough for the time between the calls not to count.
_AT_ONCE = 4 * CHUNK


@dataclass(frozen=True, slots=True)
class Image:
    """The bytes from `offset` on, in page-aligned slabs of one size. As a value, it fills a buffer with them."""

    slabs: Sequence[memoryview]
    offset: int

    def spans(self, start: int, size: int) -> Iterator[tuple[int, memoryview]]:
        """The memory of `size` bytes from `start`, each part with its distance from `start`."""
        done = 0
        while done < size:
            slab, within = divmod(self.offset + start + done, len(self.slabs[0]))
            memory = self.slabs[slab][within : within + size - done]
            yield done, memory
            done += len(memory)

    def __call__(self, start: int, out: memoryview) -> None:
        for at, memory in self.spans(start, len(out)):
            copy_bytes(out[at : at + len(memory)], memory)

    def chunks(self, start: int, size: int) -> Iterator[tuple[int, memoryview]]:
        """As `spans`, in a few whole chunks at a time. Only one that runs over the end of a slab is copied."""
        done = 0
        while done < size:
            slab, within = divmod(self.offset + start + done, len(self.slabs[0]))
            memory = self.slabs[slab][within : within + min(_AT_ONCE, size - done)]
            if done + len(memory) < size:
                memory = memory[: len(memory) - len(memory) % CHUNK]
            if not memory:
                self(start + done, memory := memoryview(bytearray(min(CHUNK, size - done))))
            yield done, memory
            done += len(memory)


def image_of(entries: Sequence[Entry], values: Sequence[Any]) -> Image | None:
    """The data of a file with these entries, if their values lie in memory just as they will in it."""
    if not values or not all(type(value) is Image for value in values):
        return None
    whole = Image(values[0].slabs, values[0].offset - entries[0].start)
    pairs = zip(entries, values, strict=True)
    is_laid_out = all(each.slabs is whole.slabs and each.offset - entry.start == whole.offset for entry, each in pairs)
    return whole if is_laid_out and not whole.offset % PAGE else None

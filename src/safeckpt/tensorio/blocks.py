"""What the writer and the reader share: the data in blocks of whole chunks, and page-aligned buffers for them."""

import mmap
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from safeckpt.format.checksums import CHUNK, DIGEST, chunk_count
from safeckpt.format.entries import Entry
from safeckpt.storage.common import syscalls
from safeckpt.storage.common.interface import PAGE

# Large enough for a disk's full bandwidth. A power of two, because pinned memory is rounded up to one.
BUFFER = 8 << 20
# Direct writes end on multiples of this. On RAID and virtual disks, a part stripe is read before it is written.
STRIPE = 256 << 10
# Room in a buffer for what the previous block left over, a part page, and aligning the buffer itself.
SLACK = STRIPE + 2 * PAGE
BLOCK = BUFFER - SLACK
# Enough to keep an NVMe queue full; with BUFFER, it bounds the memory of a save or a load at 64 MiB.
IN_FLIGHT = 8
# A disk may finish all its requests in one go, and would then idle while they are all being hashed.
AT_THE_DISK = IN_FLIGHT // 2
FINE_BELOW = 32 << 10


class Piece(NamedTuple):
    """Part of one entry, from a chunk boundary."""

    entry: int
    start: int
    size: int

    def checksums_at(self, entries: Sequence[Entry]) -> int:
        """Where its checksums start in the file's packed list."""
        return (entries[self.entry].first_chunk + self.start // CHUNK) * DIGEST


class Block(NamedTuple):
    """Pieces that follow one another in the file, from `offset`."""

    offset: int
    size: int
    pieces: list[Piece]

    @property
    def is_fine(self) -> bool:
        """Whether its pieces are so small that threads would only get in each other's way at the interpreter."""
        return self.size < len(self.pieces) * FINE_BELOW

    def parts(self, data: memoryview) -> Iterator[tuple[Piece, memoryview]]:
        """Each piece with its part of `data`, which starts where the block does."""
        at = 0
        for piece in self.pieces:
            yield piece, data[at : at + piece.size]
            at += piece.size


def plan_blocks(
    entries: Sequence[Entry], wanted: Iterable[int], data_start: int, spans: Mapping[int, range] | None = None
) -> Iterator[Block]:
    """Of an entry in `spans`, only the chunks that hold those bytes."""
    offset, size = 0, 0
    pieces: list[Piece] = []
    for index in sorted(wanted, key=lambda index: entries[index].start):
        entry, done, stop = entries[index], 0, entries[index].nbytes
        if spans and (span := spans.get(index)) is not None:
            done, stop = span.start - span.start % CHUNK, min(stop, chunk_count(span.stop) * CHUNK)
        elif pieces and 0 < stop <= BLOCK - size and entry.start == offset + size:  # the short way for small ones
            pieces.append(tuple.__new__(Piece, (index, 0, stop)))
            size += stop
            continue
        while done < stop:
            room, left = BLOCK - size, stop - done
            take = left if left <= room else room - room % CHUNK
            if pieces and (not take or entry.start + done != offset + size):
                yield Block(data_start + offset, size, pieces)
                size, pieces = 0, []
                continue
            if not pieces:
                offset = entry.start + done
            pieces.append(Piece(index, done, take))
            size += take
            done += take
    if pieces:
        yield Block(data_start + offset, size, pieces)


def host_memory(size: int) -> memoryview:
    # A mapping goes back to the system when dropped. Only a private one can have huge pages.
    private = hasattr(mmap, "MAP_PRIVATE")
    memory = memoryview(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE) if private else mmap.mmap(-1, size))
    syscalls.prefer_huge_pages(memory)
    syscalls.keep_from_children(memory)
    return memory


class Buffers:
    """Buffers for the blocks of `nbytes` of data, each allocated when first needed and then reused."""

    non_blocking = False
    """Whether a copy to or from a device may go on after its call has returned."""

    def __init__(self, nbytes: int) -> None:
        self._size = min(BUFFER, nbytes + SLACK)
        self._free: list[memoryview] = []

    def _allocate(self) -> memoryview:
        return host_memory(self._size)

    def take(self) -> memoryview:
        if self._free:
            return self._free.pop()
        memory = self._allocate()
        return memory[-syscalls.address_of(memory) % PAGE :]

    def mark(self) -> Callable[[], None]:
        """A function that waits for the copies which have been queued so far."""
        return lambda: None

    def give_back(self, buffer: memoryview) -> None:
        self._free.append(buffer)

    def give_back_once_copied(self, buffer: memoryview) -> None:
        self.give_back(buffer)

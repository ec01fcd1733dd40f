"""The writer. A snapshot is hashed and written where it lies. Live values are staged a block at a time, for threads.

Only the calling thread touches a live state, so its CUDA stream and torch modes apply. What is hashed is
the staged copy, so a file is valid even if another thread changes a tensor meanwhile.
"""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from functools import partial
from typing import NamedTuple, TypeAlias

from safeckpt.errors import CheckpointError
from safeckpt.format.checksums import CHUNK, DIGEST, digests
from safeckpt.format.header import Draft
from safeckpt.runtime import progress
from safeckpt.runtime.workers import Workers
from safeckpt.storage.common.interface import PAGE, Sink
from safeckpt.tensorio.blocks import AT_THE_DISK, BLOCK, BUFFER, IN_FLIGHT, STRIPE, Block, Buffers, plan_blocks
from safeckpt.tensorio.write.image import Image

Observer: TypeAlias = Callable[[int, memoryview], None]
"""Sees an entry's index and some of its bytes, in whole elements, while they are in the cache. From any thread."""


class Live(NamedTuple):
    fill: Callable[[int, int, memoryview], None]
    """Given an entry's index and an offset into its row-major bytes, fills the buffer from there."""
    buffers: Buffers


class _Checksums:
    def __init__(self, draft: Draft, observe: Observer | None) -> None:
        self._entries, self._observe = draft.entries, observe
        self.packed = bytearray(DIGEST * draft.chunks)

    def add(self, index: int, start: int, data: memoryview) -> None:
        """`data` starts at a chunk boundary of the entry."""
        at, found = (self._entries[index].first_chunk + start // CHUNK) * DIGEST, digests(data)
        self.packed[at : at + len(found)] = found
        if self._observe is not None:
            self._observe(index, data)


def write_file(sink: Sink | None, draft: Draft, data: Live | Image, observe: Observer | None = None) -> None:
    """It seals `draft`. Without a sink, that is all that it does."""
    is_sequential, nbytes = sink is not None and sink.sequential, draft.file_size - draft.data_start
    progress.expect(nbytes * (2 if is_sequential and isinstance(data, Live) else 1))
    checksums, direct = _Checksums(draft, observe), None if is_sequential else sink
    if isinstance(data, Image):
        _write_image(direct, draft, data, checksums)
    else:
        _write_live(direct, draft, data, checksums, threads=IN_FLIGHT if draft.file_size > BLOCK else 0)
    header = draft.sealed(checksums.packed)
    if sink is None:
        return
    sink.write(header, 0)
    # The checksums come first in the file, so a sink that cannot go back has needed a pass for them alone.
    if is_sequential and isinstance(data, Image):
        for offset, memory in _writes_of(draft, data):
            sink.write(memory, offset)
    elif is_sequential and isinstance(data, Live):
        _write_live(sink, draft, data, again := _Checksums(draft, None), threads=0)
        if again.packed != checksums.packed:
            raise CheckpointError(
                "the state changed while it was being written, so what was written will not load. "
                "Pause whatever updates it, or save to a path.",
                path=sink.name,
            )


def _writes_of(draft: Draft, image: Image) -> Iterator[tuple[int, memoryview]]:
    """Each with its offset in the file. Only the last is less than whole pages."""
    offset, last_page = draft.data_start, draft.file_size - draft.file_size % PAGE
    while offset < draft.file_size:
        stop = min(offset + BUFFER - offset % STRIPE, last_page) if offset < last_page else draft.file_size
        _, memory = next(image.spans(offset - draft.data_start, stop - offset))
        yield offset, memory
        offset += len(memory)


def _write_image(sink: Sink | None, draft: Draft, image: Image, checksums: _Checksums) -> None:
    """The threads only wait for the disk, so this takes one core at most from training."""
    with Workers(AT_THE_DISK if draft.file_size > BLOCK else 0) as workers:
        jobs = []
        if sink is not None:
            for offset, memory in _writes_of(draft, image):
                jobs.append(
                    workers.submit(partial(sink.write if len(memory) % PAGE else sink.write_pages, memory, offset))
                )
        for index, entry in enumerate(draft.entries):
            for start, data in image.chunks(entry.start, entry.nbytes):
                checksums.add(index, start, data)
        for job in jobs:
            job.result()
    progress.advance(draft.file_size - draft.data_start)


class _Staged(NamedTuple):
    block: Block
    buffer: memoryview
    lead: int
    """The room before the block, for what the one before has left over."""
    whole: int
    """How much of the buffer is to be written."""
    wait: Callable[[], None]


def _write_live(sink: Sink | None, draft: Draft, live: Live, checksums: _Checksums, threads: int) -> None:
    at_the_disk, buffers = threading.Semaphore(AT_THE_DISK), live.buffers
    arriving: deque[_Staged] = deque()
    pending: deque[Future[memoryview]] = deque()
    # Blocks end anywhere, and direct I/O takes whole pages: what passes the last stripe rides with the next.
    carried, lead = b"", 0

    def take_checksums(staged: _Staged) -> None:
        for piece, data in staged.block.parts(staged.buffer[staged.lead :]):
            checksums.add(piece.entry, piece.start, data)

    def flush(staged: _Staged) -> memoryview:
        if not staged.block.is_fine:
            take_checksums(staged)
        if sink is not None and staged.whole:
            with at_the_disk:
                sink.write_pages(staged.buffer[: staged.whole], staged.block.offset - staged.lead)
        return staged.buffer

    def hand_over(staged: _Staged) -> None:
        nonlocal carried
        staged.wait()
        staged.buffer[: staged.lead] = carried
        if staged.block.is_fine:
            take_checksums(staged)
        carried = bytes(staged.buffer[staged.whole : staged.lead + staged.block.size])
        pending.append(workers.submit(partial(flush, staged)))
        progress.advance(staged.block.size)

    with Workers(threads) as workers:
        for block in plan_blocks(draft.entries, range(len(draft.entries)), draft.data_start):
            while pending and (len(pending) >= IN_FLIGHT or pending[0].done()):
                buffers.give_back(pending.popleft().result())
            buffer = buffers.take()
            for piece, out in block.parts(buffer[lead:]):
                live.fill(piece.entry, piece.start, out)
            whole = max(0, lead + block.size - (block.offset + block.size) % STRIPE)
            arriving.append(_Staged(block, buffer, lead, whole, buffers.mark()))
            lead += block.size - whole
            if len(arriving) > buffers.non_blocking:  # a device has the next block to work on meanwhile
                hand_over(arriving.popleft())
        while arriving:
            hand_over(arriving.popleft())
        while pending:
            buffers.give_back(pending.popleft().result())
    if sink is not None and carried:
        sink.write(memoryview(carried), draft.file_size - len(carried))

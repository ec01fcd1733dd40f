"""The writer: the caller stages each block, and threads hash and write it.

Only the calling thread touches the state, so its CUDA stream and torch modes apply. What is hashed is
the staged copy, so a file is valid even if another thread changes a tensor meanwhile.
"""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import TypeAlias

from safeckpt.errors import CheckpointError
from safeckpt.format.checksums import DIGEST, digests
from safeckpt.format.header import Draft
from safeckpt.runtime import progress
from safeckpt.runtime.workers import Workers
from safeckpt.storage.common.interface import Sink
from safeckpt.tensorio.blocks import AT_THE_DISK, BLOCK, IN_FLIGHT, STRIPE, Allocator, Block, Buffers, plan_blocks

Fill: TypeAlias = Callable[[int, int, memoryview], None]
"""Given an entry's index and an offset into its row-major bytes, fills the buffer from there."""


def write_file(sink: Sink, draft: Draft, fill: Fill, allocate: Allocator | None = None) -> None:
    buffers = Buffers(draft.file_size - draft.data_start, allocate)
    threads = IN_FLIGHT if draft.file_size > BLOCK else 0
    progress.expect((draft.file_size - draft.data_start) * (2 if sink.sequential else 1))
    if not sink.sequential:
        sink.write(draft.sealed(_write_data(sink, draft, fill, buffers, threads)), 0)
        return
    # The checksums come first in the file, so a sink that cannot go back needs a pass for them alone.
    checksums = _write_data(None, draft, fill, buffers, threads)
    sink.write(draft.sealed(checksums), 0)
    if _write_data(sink, draft, fill, buffers, threads=0) != checksums:
        raise CheckpointError(
            "the state changed while it was being written, so what was written will not load. "
            "Pause whatever updates it, or save to a path.",
            path=sink.name,
        )


def _write_data(sink: Sink | None, draft: Draft, fill: Fill, buffers: Buffers, threads: int) -> bytearray:
    """One pass over the data, which returns its checksums. Without a sink it only hashes."""
    checksums = bytearray(DIGEST * draft.chunks)
    at_the_disk = threading.Semaphore(AT_THE_DISK)

    def take_checksums(block: Block, staged: memoryview) -> None:
        for piece, data in block.parts(staged):
            at, found = piece.checksums_at(draft.entries), digests(data)
            checksums[at : at + len(found)] = found

    def flush(block: Block, buffer: memoryview, lead: int, whole: int) -> memoryview:
        if not block.is_fine:
            take_checksums(block, buffer[lead:])
        if sink is not None and whole:
            with at_the_disk:
                sink.write_pages(buffer[:whole], block.offset - lead)
        return buffer

    # Blocks end anywhere, and direct I/O takes whole pages: what passes the last stripe rides with the next.
    carried = b""
    pending: deque[Future[memoryview]] = deque()
    with Workers(threads) as workers:
        for block in plan_blocks(draft.entries, range(len(draft.entries)), draft.data_start):
            while pending and (len(pending) >= IN_FLIGHT or pending[0].done()):
                buffers.give_back(pending.popleft().result())
            buffer = buffers.take()
            lead = len(carried)
            buffer[:lead] = carried
            for piece, out in block.parts(buffer[lead:]):
                fill(piece.entry, piece.start, out)
            if block.is_fine:
                take_checksums(block, buffer[lead:])
            whole = max(0, lead + block.size - (block.offset + block.size) % STRIPE)
            carried = bytes(buffer[whole : lead + block.size])
            pending.append(workers.submit(partial(flush, block, buffer, lead, whole)))
            progress.advance(block.size)
        while pending:
            buffers.give_back(pending.popleft().result())
    if sink is not None and carried:
        sink.write(memoryview(carried), draft.file_size - len(carried))
    return checksums

"""The reader: threads read and check each block, and the caller places what needs torch."""

import os
import threading
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any, TypeAlias

from safeckpt.errors import CorruptCheckpointError, damaged
from safeckpt.format.checksums import CHUNK, DIGEST, chunk_count, digest, digests
from safeckpt.format.entries import Entry
from safeckpt.format.header import Header
from safeckpt.runtime import progress
from safeckpt.runtime.copying import SMALL, copy_bytes
from safeckpt.runtime.workers import Workers
from safeckpt.storage.common.interface import PAGE, Source
from safeckpt.storage.remote import store as remote
from safeckpt.tensorio.blocks import AT_THE_DISK, BLOCK, IN_FLIGHT, Block, Buffers, Piece, plan_blocks


class Receiver:
    """Takes an entry's bytes in the calling thread. Not an ABC, for which `isinstance` is slow."""

    span: range
    """The bytes that it needs. It may be given more."""

    def __call__(self, start: int, data: memoryview) -> None:
        raise NotImplementedError

    def queue(self, start: int, data: memoryview) -> None:
        """As a call, after which a device may still be copying from `data`."""
        self(start, data)


Target: TypeAlias = memoryview | Receiver | None
"""Where an entry's bytes go. None is nowhere, once they are checked."""


def bytes_needed(entries: Sequence[Entry], targets: Mapping[int, Target]) -> int:
    return sum([len(to.span) if callable(to) else entries[index].nbytes for index, to in targets.items()])


class Reader:
    """Reads entries of one file."""

    def __init__(
        self,
        source: Source,
        header: Header,
        *,
        verify: bool = True,
        on_damage: Callable[[CorruptCheckpointError], None] | None = None,
    ) -> None:
        """`on_damage` takes each failed checksum, so that reading can go on; otherwise the first is raised."""
        self._source = source
        self._header = header
        self._checksums = header.checksums if verify else None
        self._on_damage = on_damage
        self._at_the_disk = threading.Semaphore(AT_THE_DISK)

    def read(self, targets: Mapping[int, Target], ring: Buffers | None = None, *, shared: bool = False) -> None:
        """`shared` says that other processes read this file too, and should find it in the page cache."""
        entries = self._header.entries
        spans = {index: target.span for index, target in targets.items() if callable(target)}
        nbytes = bytes_needed(entries, targets)
        direct = not shared and self._source.start_bulk_read(nbytes)
        buffers = ring or Buffers(nbytes + 2 * CHUNK * len(spans))  # whole chunks are read
        in_flight = remote.IN_FLIGHT if self._source.distant else IN_FLIGHT
        pending: deque[tuple[Future[None], Block, memoryview | None]] = deque()

        def finish_oldest() -> None:
            job, block, buffer = pending.popleft()
            job.result()
            progress.advance(block.size)
            if buffer is None:
                return
            if block.is_fine:
                self._deliver(block, targets, buffer)
            for piece, data in block.parts(buffer[block.offset % PAGE :]) if spans else ():
                if callable(target := targets[piece.entry]):
                    (target.queue if buffers.non_blocking else target)(piece.start, data)
            buffers.give_back_once_copied(buffer)

        with Workers(self._threads(nbytes, direct)) as workers:
            for block in plan_blocks(entries, targets, self._header.data_start, spans):
                while pending and (len(pending) >= in_flight or pending[0][0].done()):
                    finish_oldest()
                needs_buffer = direct or self._source.distant or block.is_fine
                if needs_buffer or not all(isinstance(targets[piece.entry], memoryview) for piece in block.pieces):
                    buffer = buffers.take()
                    job = partial(self._read_staged, block, targets, buffer, direct)
                    pending.append((workers.submit(job), block, buffer))
                else:
                    pending.append((workers.submit(partial(self._read_in_place, block, targets)), block, None))
            while pending:
                finish_oldest()

    def read_range(self, index: int, start: int, out: memoryview) -> None:
        """Fill `out` from `start` bytes into an entry, checking the chunks that this touches."""
        entry = self._header.entries[index]
        first = start - start % CHUNK
        size = min(entry.nbytes, chunk_count(start + len(out)) * CHUNK) - first
        whole = out if size == len(out) else memoryview(bytearray(size))
        self._source.read_into(whole, self._header.data_start + entry.start + first)
        if self._checksums is not None:
            self._compare(Piece(index, first, size), digests(whole), self._checksums)
        if whole is not out:
            copy_bytes(out, whole[start - first : start - first + len(out)])

    def _threads(self, nbytes: int, direct: bool) -> int:
        if self._source.distant and self._source.concurrent:
            return remote.IN_FLIGHT
        if nbytes <= BLOCK or not self._source.concurrent:
            return 0
        # Direct reads mostly wait; reads from the page cache need a core each.
        return IN_FLIGHT if direct else min(IN_FLIGHT, max(2, os.cpu_count() or 1))

    def _read_in_place(self, block: Block, targets: Mapping[int, Any]) -> None:
        # Threads take turns at the interpreter between calls, so this loop does as little as it can.
        offset, read_into, expected = block.offset, self._source.read_into, self._checksums
        for piece in block.pieces:
            memory = targets[piece.entry][piece.start : piece.start + piece.size]
            found = []
            for start in range(0, piece.size, CHUNK):
                out = memory[start : start + CHUNK]
                read_into(out, offset + start)
                if expected is not None:
                    found.append(digest(out))
            if expected is not None:
                self._compare(piece, b"".join(found), expected)
            offset += piece.size

    def _read_staged(self, block: Block, targets: Mapping[int, Target], buffer: memoryview, direct: bool) -> None:
        lead = block.offset % PAGE
        if direct:
            with self._at_the_disk:
                self._source.read_pages(buffer, block.offset - lead, lead + block.size)
        else:
            self._source.read_into(buffer[lead : lead + block.size], block.offset)
        if not block.is_fine:
            self._deliver(block, targets, buffer)

    def _deliver(self, block: Block, targets: Mapping[int, Target], buffer: memoryview) -> None:
        """Check a staged block, and copy what goes to plain memory."""
        at, expected, entries = block.offset % PAGE, self._checksums, self._header.entries
        for piece in block.pieces:
            index, start, size = piece
            data, target = buffer[at : (at := at + size)], targets[index]
            if size == entries[index].nbytes <= SMALL:  # the short way
                if expected is not None and not expected.startswith(digest(data), entries[index].first_chunk * DIGEST):
                    self._report(index)
                if isinstance(target, memoryview):
                    target[:] = data
            elif not isinstance(target, memoryview):
                if expected is not None:
                    self._compare(piece, digests(data), expected)
            else:
                self._copy_and_check(piece, data, target[start : start + size])

    def _copy_and_check(self, piece: Piece, data: memoryview, out: memoryview) -> None:
        """A chunk at a time, so that it is fetched from memory once."""
        found = []
        for start in range(0, piece.size, CHUNK):
            chunk = data[start : start + CHUNK]
            if self._checksums is not None:
                found.append(digest(chunk))
            copy_bytes(out[start : start + CHUNK], chunk)
        if self._checksums is not None:
            self._compare(piece, b"".join(found), self._checksums)

    def _compare(self, piece: Piece, found: bytes, checksums: bytes) -> None:
        if not checksums.startswith(found, piece.checksums_at(self._header.entries)):
            self._report(piece.entry)

    def _report(self, index: int) -> None:
        error = damaged(
            self._source.name,
            f"tensor {self._header.entries[index].name!r} fails its checksum, so the file is damaged.",
        )
        if self._on_damage is None:
            raise error
        self._on_damage(error)

"""A copy of a state's values, laid out as their files, in host memory that the next copy uses again."""

import dataclasses
from collections.abc import Sequence

import torch
from torch import Tensor

from safeckpt.core.flat import Flat
from safeckpt.core.tensors import streams, transfer
from safeckpt.format.entries import place
from safeckpt.runtime.log import logger
from safeckpt.storage.common.interface import PAGE
from safeckpt.tensorio.blocks import host_memory
from safeckpt.tensorio.write.image import Image

# A power of two, because pinned memory is rounded up to one. It also bounds what a device needs to
# make part of a strided tensor contiguous.
SLAB = 64 << 20


def _size_of(flat: Flat) -> int:
    """In whole pages, so that the next file's data is aligned for direct I/O too."""
    nbytes = sum(entry.nbytes for entry in flat.entries)
    return nbytes + -nbytes % PAGE


def _accelerators_of(flats: Sequence[Flat]) -> list[torch.device]:
    tensors = (value for flat in flats for value in flat.values if isinstance(value, Tensor))
    return streams.with_streams(tensor.device for tensor in tensors if not tensor.is_cpu)


class Snapshots:
    """Each snapshot overwrites the one before."""

    def __init__(self) -> None:
        self._slabs: list[memoryview] = []
        self._pinned = False

    def lacking(self, flats: Sequence[Flat]) -> int:
        """The bytes that `take` would need beyond those that it has."""
        return max(0, sum(map(_size_of, flats)) - len(self._slabs) * SLAB)

    def take(self, flats: Sequence[Flat]) -> list[Flat] | None:
        """`flats`, cut loose from the live state. None where the memory is refused."""
        devices = _accelerators_of(flats)
        if not self._make_room(flats, devices):
            return None
        copies, offset = [], 0
        with streams.side_streams(devices):
            for flat in flats:
                place(flat.entries)
                values = [Image(self._slabs, offset + entry.start) for entry in flat.entries]
                for entry, value, copy in zip(flat.entries, flat.values, values, strict=True):
                    for start, memory in copy.spans(0, entry.nbytes):
                        transfer.gather(value, start, memory, every_core=True, non_blocking=bool(devices))
                offset += _size_of(flat)
                copies.append(dataclasses.replace(flat, entries=list(flat.entries), values=values))
        return copies

    def _make_room(self, flats: Sequence[Flat], devices: list[torch.device]) -> bool:
        if devices and not self._pinned:
            self.release()
        count = -(-self.lacking(flats) // SLAB)
        try:
            fresh = [streams.pinned(SLAB, devices[0]) if devices else host_memory(SLAB) for _ in range(count)]
        except (MemoryError, OSError, RuntimeError) as error:  # torch's allocator raises the last
            logger.info("No memory for a snapshot: %s", error)
            streams.unpin_unused()
            return False
        self._slabs = [*self._slabs, *fresh]
        self._pinned = self._pinned or bool(devices)
        return True

    def release(self) -> None:
        self._slabs, self._pinned = [], False

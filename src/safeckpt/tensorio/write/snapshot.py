"""A copy of a state's values, in host memory that the next copy uses again."""

import dataclasses
import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from safeckpt.core.flat import Flat
from safeckpt.core.tensors import transfer
from safeckpt.runtime.copying import copy_bytes
from safeckpt.runtime.free_memory import free_memory
from safeckpt.runtime.log import logger
from safeckpt.tensorio.blocks import host_memory

# A power of two, because pinned memory is rounded up to one. It also bounds what a device needs to
# make part of a strided tensor contiguous.
SLAB = 64 << 20
_ALIGNMENT = 64  # a cache line, and a multiple of every element's size
# Training needs room too, and what it will need is not known.
_SHARE_OF_FREE_MEMORY = 0.8


class _Copy:
    """One value's row-major bytes, which may run over several slabs."""

    def __init__(self, slabs: Sequence[memoryview], offset: int) -> None:
        self._slabs = slabs
        self._offset = offset

    def spans(self, start: int, size: int) -> list[tuple[int, memoryview]]:
        """The memory of `size` bytes from `start`, each part with its distance from `start`."""
        spans, done = [], 0
        while done < size:
            slab, within = divmod(self._offset + start + done, SLAB)
            memory = self._slabs[slab][within : within + size - done]
            spans.append((done, memory))
            done += len(memory)
        return spans

    def __call__(self, start: int, out: memoryview) -> None:
        for at, memory in self.spans(start, len(out)):
            copy_bytes(out[at : at + len(memory)], memory)


class Snapshots:
    """Each snapshot overwrites the one before."""

    def __init__(self) -> None:
        self._slabs: list[memoryview] = []
        self._pinned = False

    def take(self, flats: Sequence[Flat], name: str, *, sharers: int = 1) -> list[Flat] | None:
        """`flats`, cut loose from the live state. None, with a warning, where memory is short.

        `sharers` is the number of processes on this host that are about to take as much.
        """
        sizes = [[entry.nbytes + -entry.nbytes % _ALIGNMENT for entry in flat.entries] for flat in flats]
        total = sum(map(sum, sizes))
        device = transfer.needing_pinned(v.device for flat in flats for v in flat.values if isinstance(v, Tensor))
        if not self._make_room(total, device, sharers):
            _mention_shortage(name, f"{total / 1e9:.2g}")
            return None
        copies, offset = [], 0
        for flat, padded in zip(flats, sizes, strict=True):
            values = []
            for entry, value, size in zip(flat.entries, flat.values, padded, strict=True):
                values.append(copy := _Copy(self._slabs, offset))
                for start, memory in copy.spans(0, entry.nbytes):
                    transfer.gather(value, start, memory, every_core=True)
                offset += size
            copies.append(dataclasses.replace(flat, entries=list(flat.entries), values=values))
        return copies

    def _make_room(self, nbytes: int, device: torch.device | None, sharers: int) -> bool:
        if device is not None and not self._pinned:
            self.release()
        lacking = -(-nbytes // SLAB) - len(self._slabs)
        if lacking <= 0:
            return True
        free = free_memory()
        if free is not None and (nbytes - len(self._slabs) * SLAB) * sharers > free * _SHARE_OF_FREE_MEMORY:
            return False
        try:
            fresh = [host_memory(SLAB) if device is None else transfer.pinned(SLAB, device) for _ in range(lacking)]
        except (MemoryError, OSError, RuntimeError) as error:  # torch's allocator raises the last
            logger.info("No memory for a snapshot: %s", error)
            return False
        self._slabs = [*self._slabs, *fresh]
        self._pinned = self._pinned or device is not None
        return True

    def release(self) -> None:
        self._slabs, self._pinned = [], False


@functools.lru_cache(16)
def _mention_shortage(name: str, gigabytes: str) -> None:
    logger.warning(
        "%s: a snapshot of %s GB would not fit in memory, so it is saved in the foreground.", name, gigabytes
    )

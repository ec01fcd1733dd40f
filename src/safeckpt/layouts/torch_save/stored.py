"""Tensors that stay in their torch.save file until they are read. No torch."""

import math
import os
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from safeckpt.errors import damaged
from safeckpt.format.boxes import Box, boxes_between, intersection, whole
from safeckpt.format.crc import crc_of
from safeckpt.format.deferred import Deferred
from safeckpt.format.dtypes import DTYPES
from safeckpt.format.strides import row_major, span
from safeckpt.storage.common.interface import Source

# Small enough to stay in a core's cache between the read and the CRC.
_CHECKED_AT_ONCE = 512 << 10
_READ_AT_ONCE = 8 << 20
_THREADS = min(8, os.cpu_count() or 1)


@dataclass(eq=False, slots=True)
class Storage:
    """One record of an archive. Its CRC covers all of it, so all is checked before any part is handed out."""

    source: Source
    label: str
    start: int
    size: int
    crc: int | None
    checked: set[tuple[str, int]] | None
    """The records that have passed, by their places. None where nothing is to be checked."""
    place: tuple[str, int]

    def check(self, out: memoryview | None = None) -> None:
        """`out` gets all of its bytes on the way."""
        if self.checked is None or self.crc is None or self.place in self.checked:
            self.source.read_into(out, self.start) if out is not None else None
            return
        threads = _THREADS if self.source.concurrent else 1
        if crc_of(self.size, partial(self._crc_between, out), threads) != self.crc:
            raise damaged(self.source.name, f"record {self.label!r} fails its CRC, so the file is damaged.")
        self.checked.add(self.place)

    def _crc_between(self, out: memoryview | None, start: int, stop: int) -> int:
        step, crc = _READ_AT_ONCE if self.source.distant else _CHECKED_AT_ONCE, 0
        buffer = memoryview(bytearray(min(step, stop - start) * (out is None)))
        for at in range(start, stop, step):
            size = min(step, stop - at)
            self.source.read_into(data := buffer[:size] if out is None else out[at : at + size], self.start + at)
            crc = zlib.crc32(data, crc)
        return crc

    def read_into(self, out: memoryview, offset: int) -> None:
        if len(out) == self.size:
            self.check(out)
        else:
            self.check()
            self.source.read_into(out, self.start + offset)


@dataclass(eq=False, slots=True)
class StoredTensor(Deferred):
    storage: Storage
    offset: int
    """In elements, as the strides are."""
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: str
    device: str

    @property
    def is_row_major(self) -> bool:
        usual = zip(self.strides, row_major(self.shape), self.shape, strict=True)
        return all(stride == expected or size == 1 for stride, expected, size in usual)

    def stretch(self, first: int, count: int) -> "StoredTensor":
        """Of one that is row-major."""
        return StoredTensor(self.storage, self.offset + first, (count,), (1,), self.dtype, self.device)

    def unchecked(self) -> "StoredTensor":
        """For a sample, which is not worth reading its whole storage for."""
        return replace(self, storage=replace(self.storage, checked=None))

    def check(self) -> None:
        self.storage.check()

    def __call__(self, start: int, out: memoryview) -> None:
        if self.is_row_major:
            self.storage.read_into(out, self.offset * DTYPES[self.dtype].itemsize + start)
        else:
            _fill(self.shape, self.dtype, [Shard(whole(self.shape), self)], start, out)

    def copy_box(self, box: Box, out: NDArray[Any]) -> None:
        first = self.offset + sum(at * stride for at, stride in zip(box.offsets, self.strides, strict=True))
        nbytes = span(box.sizes, self.strides) * out.itemsize
        if nbytes == out.nbytes and self.is_row_major and out.flags.c_contiguous:
            self.storage.read_into(out.reshape(-1).view(np.uint8).data, first * out.itemsize)
        elif nbytes <= _READ_AT_ONCE:
            self.storage.read_into((held := np.empty(nbytes, np.uint8)).data, first * out.itemsize)
            out[...] = np.ndarray(box.sizes, out.dtype, held, strides=[each * out.itemsize for each in self.strides])
        else:
            for half in self._halves(box):
                self.copy_box(half, out[half.within(box).slices])

    def _halves(self, box: Box) -> Iterator[Box]:
        dim = max(range(len(box.sizes)), key=lambda dim: (box.sizes[dim] - 1) * self.strides[dim])
        middle = box.sizes[dim] // 2
        yield box.narrowed(dim, 0, middle)
        yield box.narrowed(dim, middle, box.sizes[dim] - middle)


class Shard(NamedTuple):
    box: Box
    tensor: StoredTensor


@dataclass(eq=False)
class Joined(Deferred):
    """A tensor that ranks stored in shards. There may be millions of those, so they are listed only when needed."""

    shape: tuple[int, ...]
    dtype: str
    device: str
    list_shards: Callable[[], Sequence[Shard]]
    is_flat: bool = False
    """Whether the boxes are of the flattened tensor."""

    def check(self) -> None:
        for shard in self.list_shards():
            shard.tensor.check()

    def __call__(self, start: int, out: memoryview) -> None:
        shape = (math.prod(self.shape),) if self.is_flat else self.shape
        _fill(shape, self.dtype, self.list_shards(), start, out)


def remembering() -> Callable[[Callable[[], Sequence[Shard]]], Callable[[], Sequence[Shard]]]:
    """Keeps the shards of the few tensors that were read last."""
    recent = lru_cache(4)(lambda list_shards: list_shards())
    return lambda list_shards: lambda: recent(list_shards)


def _fill(shape: tuple[int, ...], dtype: str, shards: Sequence[Shard], start: int, out: memoryview) -> None:
    itemsize = DTYPES[dtype].itemsize
    values, at = np.frombuffer(out, f"u{itemsize}" if itemsize <= 8 else f"V{itemsize}"), 0
    for window in boxes_between(shape, start // itemsize, start // itemsize + len(values)):
        part: Any = values[at : (at := at + window.numel)].reshape(window.sizes)
        for box, tensor in shards:
            if common := intersection(window, box):
                tensor.copy_box(common.within(box), part[(*common.within(window).slices, ...)])

"""Rectangular parts of a tensor, in elements."""

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from safeckpt.format.strides import row_major

# Checking a tiling doubles in cost with each dimension in which a box ends early.
_MOST_CUT_DIMENSIONS = 10


class Box(NamedTuple):
    offsets: tuple[int, ...]
    sizes: tuple[int, ...]

    @property
    def numel(self) -> int:
        return math.prod(self.sizes)

    @property
    def slices(self) -> tuple[slice, ...]:
        return tuple(slice(offset, offset + size) for offset, size in zip(*self, strict=True))

    def within(self, outer: "Box") -> "Box":
        """The same elements, counted from the corner of `outer`."""
        return Box(tuple(own - corner for own, corner in zip(self.offsets, outer.offsets, strict=True)), self.sizes)

    def narrowed(self, dim: int, start: int, size: int) -> "Box":
        """`start` counts from its own corner."""
        offsets, sizes = list(self.offsets), list(self.sizes)
        offsets[dim], sizes[dim] = offsets[dim] + start, size
        return Box(tuple(offsets), tuple(sizes))

    def span(self, shape: Sequence[int]) -> tuple[int, int]:
        """From its first element to past its last, in the row-major order of a tensor of `shape`."""
        strides = row_major(tuple(shape))
        first = sum(offset * stride for offset, stride in zip(self.offsets, strides, strict=True))
        return first, first + 1 + sum((size - 1) * stride for size, stride in zip(self.sizes, strides, strict=True))


def whole(shape: Sequence[int]) -> Box:
    return Box((0,) * len(shape), tuple(shape))


def intersection(first: Box, second: Box) -> Box | None:
    offsets = tuple(map(max, first.offsets, second.offsets))
    sizes = tuple(min(a.stop, b.stop) - at for a, b, at in zip(first.slices, second.slices, offsets, strict=True))
    return Box(offsets, sizes) if all(size > 0 for size in sizes) else None


def boxes_between(shape: Sequence[int], start: int, stop: int) -> Iterator[Box]:
    """The few boxes that make up elements `start` to `stop`, in row-major order."""
    if not shape and start < stop:
        yield whole(())
    row = math.prod(shape[1:])
    while shape and start < stop:
        index, within = divmod(start, row)
        if not within and (rows := (stop - start) // row):
            yield Box((index, *(0 for _ in shape[1:])), (rows, *shape[1:]))
            start += rows * row
        else:
            count = min(row - within, stop - start)
            for inner in boxes_between(shape[1:], within, within + count):
                yield Box((index, *inner.offsets), (1, *inner.sizes))
            start += count


def is_tiling(shape: Sequence[int], boxes: Iterable[Box]) -> bool:
    """Whether each element of a tensor is in exactly one of `boxes`.

    Give each corner of a box a sign, as in inclusion and exclusion. The number of boxes over an element is then
    the sum of the corners before it, so all corners but the origin must cancel.
    """
    corners: Counter[tuple[int, ...]] = Counter()
    for box in boxes:
        ends = []
        for offset, size, limit in zip(*box, shape, strict=True):
            if not 0 <= offset < offset + size <= limit:
                return False
            ends.append([(offset, 1), (offset + size, -1)] if offset + size < limit else [(offset, 1)])
        if sum(map(len, ends)) - len(ends) > _MOST_CUT_DIMENSIONS:
            return False
        for corner in itertools.product(*ends):
            corners[tuple(at for at, _ in corner)] += math.prod(sign for _, sign in corner)
    left = {corner: count for corner, count in corners.items() if count}
    return left == ({} if 0 in shape else {(0,) * len(shape): 1})

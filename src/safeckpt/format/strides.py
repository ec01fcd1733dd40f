"""Arithmetic on shapes and strides, in elements."""

from collections.abc import Sequence
from functools import lru_cache

from safeckpt.format.limits import MAX_DIMENSIONS, MAX_SIZE


@lru_cache(maxsize=4096)
def row_major(shape: tuple[int, ...]) -> tuple[int, ...]:
    strides, step = [], 1
    for size in reversed(shape):
        strides.append(step)
        step *= max(size, 1)
    return tuple(reversed(strides))


def is_dense(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether the elements fill one stretch of memory, in any order, with no gap and no overlap."""
    expected = 1
    for stride, size in sorted(zip(strides, shape, strict=True)):
        if size != 1:
            if stride != expected:
                return False
            expected *= size
    return True


def without_gaps(shape: Sequence[int], strides: Sequence[int]) -> tuple[int, ...]:
    """Dense strides, with the dimensions in the same order."""
    order = sorted(range(len(shape)), key=lambda dim: -strides[dim])
    dense = dict(zip(order, row_major(tuple(shape[dim] for dim in order)), strict=True))
    return tuple(dense[dim] for dim in range(len(shape)))


def span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """The length of memory from the first element to the last."""
    if 0 in shape:
        return 0
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def checked_sizes(values: object) -> tuple[int, ...]:
    """`values` from a file, as a shape or as strides."""
    if not isinstance(values, (list, tuple)) or len(values) > MAX_DIMENSIONS + 1:  # one more for complex pairs
        raise ValueError(f"a shape is not a list of at most {MAX_DIMENSIONS} sizes")
    for value in values:
        if type(value) is not int or not 0 <= value <= MAX_SIZE:
            raise ValueError("a size is not a whole number from 0 to 2**63 - 1")
    return tuple(values)

"""Noticing NaN and infinity in the bytes that go to or from a file, while they are in the cache anyway."""

from collections.abc import Container

import numpy as np

# For each dtype, the bytes of a real number and the bits of infinity. With the sign left out, whatever is
# greater is NaN.
_INFINITY = {
    "float64": (8, 0x7FF << 52),
    "float32": (4, 0xFF << 23),
    "bfloat16": (2, 0xFF << 7),
    "float16": (2, 0x1F << 10),
    "float8_e5m2": (1, 0x1F << 2),
}
_INFINITY |= {"complex128": _INFINITY["float64"], "complex64": _INFINITY["float32"], "complex32": _INFINITY["float16"]}
_NAN_ONLY = {"float8_e4m3fn": (1, 0x7F)}


def has_nan(data: memoryview, dtype: str) -> bool:
    size, least = _INFINITY.get(dtype) or _NAN_ONLY.get(dtype) or (0, 0)
    least += dtype in _INFINITY
    return bool(size) and _reaches(data, size, least, least)


def is_finite(data: memoryview, dtype: str, *, allow_negative_infinity: bool = False) -> bool:
    size, least = _INFINITY.get(dtype) or _NAN_ONLY.get(dtype) or (0, 0)
    return not size or not _reaches(data, size, least, least + (allow_negative_infinity and dtype in _INFINITY))


def _reaches(data: memoryview, size: int, positive: int, negative: int) -> bool:
    # The largest as signed integers is the largest positive one, and as unsigned the largest negative one.
    if int(np.frombuffer(data, f"i{size}").max()) >= positive:
        return True
    return int(np.frombuffer(data, f"u{size}").max()) >= (1 << 8 * size - 1) + negative


def _is_far_from_infinite(data: memoryview, dtype: str) -> bool:
    """One pass where `is_finite` takes two: some bit of the exponent is set in no value, as when all are below 2."""
    size, bits = _INFINITY.get(dtype) or _NAN_ONLY[dtype]
    seen = int(np.bitwise_or.reduce(np.frombuffer(data, np.uint64)))
    return all(seen >> shift & bits != bits for shift in range(0, 64, 8 * size))


class FiniteWatch:
    """An observer for one file's entries. Several threads may call it."""

    def __init__(self, dtypes: dict[int, str], masks: Container[int] = ()) -> None:
        self._dtypes = {index: dtype for index, dtype in dtypes.items() if dtype in _INFINITY or dtype in _NAN_ONLY}
        self._masks = masks
        self._with_large_values: set[int] = set()
        self.failed: dict[int, bool] = {}
        """The entries that are not finite, and whether each holds NaN."""

    def __call__(self, index: int, data: memoryview) -> None:
        if (dtype := self._dtypes.get(index)) is None or self.failed.get(index):
            return
        if index not in self._with_large_values and not len(data) % 8:
            if _is_far_from_infinite(data, dtype):
                return
            self._with_large_values.add(index)
        if is_finite(data, dtype, allow_negative_infinity=index in self._masks):
            return
        if has_nan(data, dtype):
            self.failed[index] = True
        else:
            self.failed.setdefault(index, False)

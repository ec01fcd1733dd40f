"""A cheap digest of a batch, by which a resume sees whether the data is what it was."""

from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

import numpy as np
import xxhash
from torch import Tensor

from safeckpt.core.kinds.tensors import is_plain
from safeckpt.core.tensors import transfer

# It is taken at every step, so it only samples.
_MOST_LEAVES = 32
_WINDOW = 4096
_WINDOWS = 4
_DEEPEST = 6


def digest_of(batch: Any) -> str:
    digest = xxhash.xxh3_64()
    for part in islice(_samples(batch, 0), _MOST_LEAVES):
        digest.update(part)
    return digest.hexdigest()


def _samples(value: Any, depth: int) -> Iterator[bytes]:
    if isinstance(value, Tensor):
        # Reading from a device would make every step wait for it.
        if type(value) is Tensor and value.is_cpu and is_plain(value):
            yield _windows(value, value.nbytes, value.element_size())
    elif isinstance(value, np.ndarray):
        if not value.dtype.hasobject:
            yield _windows(np.asarray(value), value.nbytes, value.itemsize)
    elif isinstance(value, (str, bytes)):
        yield ascii(value[:_WINDOW]).encode()
    elif isinstance(value, (int, float, np.number)):
        yield repr(value).encode()
    elif depth < _DEEPEST:
        inner = value.values() if isinstance(value, Mapping) else value if isinstance(value, (list, tuple)) else None
        for item in islice(getattr(value, "__dict__", {}).values() if inner is None else inner, _MOST_LEAVES):
            yield from _samples(item, depth + 1)


def _windows(value: Any, nbytes: int, itemsize: int) -> bytes:
    size = min(nbytes, _WINDOW * _WINDOWS)
    out = memoryview(bytearray(size))
    if 0 < size == nbytes:
        transfer.gather(value, 0, out)
    for number in range(_WINDOWS if size < nbytes else 0):
        start = (nbytes - _WINDOW) * number // (_WINDOWS - 1)
        transfer.gather(value, start - start % itemsize, out[number * _WINDOW :][:_WINDOW])
    return bytes(out)

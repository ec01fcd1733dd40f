"""Comparing stored tensors a window at a time."""

import math
from collections.abc import Iterator, Mapping
from functools import partial

import numpy as np
import torch
from torch import Tensor

from safeckpt.core.kinds.torch_values import constant
from safeckpt.core.tensors import transfer
from safeckpt.format.checksums import CHUNK
from safeckpt.format.tree import Node, tag_of
from safeckpt.runtime import progress
from safeckpt.tensorio.blocks import BUFFER, host_memory
from safeckpt.tensorio.read.checkpoint import Checkpoint
from safeckpt.tensorio.read.materialize import build
from safeckpt.tensorio.read.reader import Receiver

# In elements, so that a window is whole chunks in any dtype.
_WINDOW = 2 * CHUNK


class StoredBytes:
    """Fills a buffer with a plain tensor's row-major bytes, as the writer asks of a value."""

    def __init__(self, checkpoint: Checkpoint, node: Node) -> None:
        self._checkpoint = checkpoint
        self._node = checkpoint.structure.data(node)
        self._view: Tensor | None = None

    def __call__(self, start: int, out: memoryview) -> None:
        if tag_of(self._node) != "view":
            self._checkpoint.read_range(self._node[1], start, out)
            return
        # A view's elements may lie anywhere in its base, so that is read whole, and dropped at the end.
        view = build(self._checkpoint, {"": self._node})[""] if self._view is None else self._view
        transfer.gather(view, start, out)
        self._view = view if start + len(out) < view.nbytes else None


class _Matching(Receiver):
    def __init__(self, other: StoredBytes, nbytes: int, buffer: memoryview) -> None:
        self.span, self.is_same, self._other, self._buffer = range(nbytes), True, other, buffer

    def __call__(self, start: int, data: memoryview) -> None:
        if self.is_same:
            self._other(start, theirs := self._buffer[: len(data)])
            dtype = np.uint8 if len(data) % 8 else np.uint64
            self.is_same = np.array_equal(np.frombuffer(data, dtype), np.frombuffer(theirs, dtype))


def with_same_bytes(left: Checkpoint, right: Checkpoint, pairs: Mapping[int, int]) -> set[int]:
    """Those of the right's entries that have the bytes of the left's that they are paired with. It is read in bulk."""
    buffer = host_memory(BUFFER)
    targets = {n: _Matching(StoredBytes(left, ["tensor", pairs[n]]), right.entries[n].nbytes, buffer) for n in pairs}
    right.read(targets)
    return {index for index, target in targets.items() if target.is_same}


def _windows(checkpoint: Checkpoint, node: Node) -> Iterator[Tensor]:
    layout = checkpoint.structure.layout(node)
    assert layout is not None
    dtype, count, fill = constant(layout[0]), math.prod(layout[1]), StoredBytes(checkpoint, node)
    empty = partial(torch.empty, dtype=torch.uint8, device="cpu")
    for first in range(0, count, _WINDOW):
        window = empty(min(_WINDOW, count - first) * dtype.itemsize)
        fill(first * dtype.itemsize, window.numpy().data)
        yield window.view(dtype)


def largest_difference(
    left: Checkpoint, a: Node, right: Checkpoint, b: Node, cast: torch.dtype | None = None
) -> float | None:
    """For plain tensors of one shape. None if their dtypes and bits are the same; inf if one has a NaN of its own."""
    largest = None
    for x, y in zip(_windows(left, a), _windows(right, b), strict=True):
        progress.advance(x.nbytes)
        x = x if cast is None else x.to(cast)
        if x.dtype != y.dtype or not torch.equal(x.view(torch.uint8), y.view(torch.uint8)):
            largest = max(largest or 0.0, _gap(x, y))
    return largest


def _gap(x: Tensor, y: Tensor) -> float:
    if x.dtype == y.dtype == torch.int64:  # which float64 cannot hold
        return max(1.0, float((x.double() - y.double()).abs().max()))
    wide = torch.complex128 if x.is_complex() or y.is_complex() else torch.float64
    try:
        x, y = x.to(wide), y.to(wide)
    except RuntimeError:  # packed dtypes have no arithmetic
        return math.inf
    same = (x == y) | (x.isnan() & y.isnan())
    return float((x - y).abs().nan_to_num(math.inf, math.inf).masked_fill(same, 0).max())

"""Comparing stored tensors a window at a time."""

import math
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from safeckpt.core.kinds.torch_values import constant
from safeckpt.core.tensors import transfer
from safeckpt.format.checksums import CHUNK
from safeckpt.format.tree import Node, tag_of
from safeckpt.runtime import progress
from safeckpt.tensorio.read.checkpoint import Checkpoint
from safeckpt.tensorio.read.materialize import build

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

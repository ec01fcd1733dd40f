"""Deferred tensors that are computed from others, a window at a time."""

from dataclasses import dataclass

import torch
from torch import Tensor

from safeckpt.core.kinds.torch_values import constant
from safeckpt.core.tensors import transfer
from safeckpt.format.deferred import Deferred
from safeckpt.format.dtypes import DTYPES

# Few enough to stay in a core's cache as float64.
_ELEMENTS_AT_ONCE = 1 << 16


def values_of(tensor: Deferred, first: int, count: int) -> Tensor:
    """Of its elements in row-major order."""
    itemsize = DTYPES[tensor.dtype].itemsize
    raw = torch.empty(count * itemsize, dtype=torch.uint8, device="cpu")
    if count:
        tensor(first * itemsize, raw.numpy().data)
    return raw.view(constant(tensor.dtype))


def tensor_of(deferred: Deferred) -> Tensor:
    return values_of(deferred, 0, deferred.numel).view(deferred.shape)


class Computed(Deferred):
    def values(self, first: int, count: int) -> Tensor:
        raise NotImplementedError

    def __call__(self, start: int, out: memoryview) -> None:
        itemsize = DTYPES[self.dtype].itemsize
        for at in range(0, len(out), step := _ELEMENTS_AT_ONCE * itemsize):
            part = out[at : at + step]
            values = self.values((start + at) // itemsize, len(part) // itemsize)
            transfer.gather(values.to(constant(self.dtype)), 0, part)


@dataclass(eq=False)
class Cast(Computed):
    source: Deferred
    dtype: str

    def __post_init__(self) -> None:
        self.shape, self.device = self.source.shape, self.source.device

    def values(self, first: int, count: int) -> Tensor:
        return values_of(self.source, first, count)

    def check(self) -> None:
        self.source.check()

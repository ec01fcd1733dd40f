"""Tensors that take all of a stored tensor, or boxes of it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from safeckpt.core.tensors import transfer
from safeckpt.format.boxes import Box, boxes_between, whole
from safeckpt.tensorio.read.reader import Receiver, Target


class Regions(Receiver):
    def __init__(self, shape: Sequence[int], dtype: torch.dtype, parts: list[tuple[Box, Tensor]]) -> None:
        """`shape` and `dtype` are the stored tensor's. Each of `parts` has the sizes of its box."""
        self.shape = shape
        self.dtype = dtype
        self.parts = parts
        starts, stops = zip(*(box.span(shape) for box, _ in parts), strict=True) if parts else ([0], [0])
        self.span = range(min(starts) * dtype.itemsize, max(stops) * dtype.itemsize)

    def __call__(self, start: int, data: memoryview, non_blocking: bool = False) -> None:
        for box, tensor in self.parts:
            if box.sizes == self.shape:
                transfer.scatter(tensor, self.dtype, start, data, non_blocking)
            else:
                transfer.scatter_box(tensor, box, self.shape, self.dtype, start, data, non_blocking)

    def queue(self, start: int, data: memoryview) -> None:
        self(start, data, non_blocking=True)


def target_for(shape: tuple[int, ...], dtype: torch.dtype, parts: list[tuple[Box, Tensor]]) -> Target:
    """Memory to read straight into, where that will do."""
    if len(parts) == 1 and parts[0][0].sizes == shape and parts[0][1].dtype == dtype:
        memory = transfer.host_bytes(parts[0][1])
        if memory is not None:
            return memory
    return Regions(shape, dtype, parts)


def all_into(tensor: Tensor, dtype: torch.dtype) -> Target:
    memory = transfer.host_bytes(tensor) if tensor.dtype == dtype else None
    return Regions(tuple(tensor.shape), dtype, [(whole(tensor.shape), tensor)]) if memory is None else memory


def window_on(shape: tuple[int, ...], dtype: torch.dtype, start: int, out: memoryview) -> Regions:
    """For `out` to take a tensor's row-major bytes from `start`."""
    values, first = torch.frombuffer(out, dtype=torch.uint8).view(dtype), start // dtype.itemsize
    boxes = list(boxes_between(shape, first, first + len(values)))
    parts = values.split([box.numel for box in boxes])
    return Regions(shape, dtype, [(box, part.view(box.sizes)) for box, part in zip(boxes, parts, strict=True)])

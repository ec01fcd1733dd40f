"""The stand-in for a whole tensor, of which this rank holds some boxes."""

from collections.abc import Hashable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from safeckpt.core import internals
from safeckpt.errors import UnsupportedValueError
from safeckpt.format.boxes import Box, boxes_between, whole

Shards: TypeAlias = list[tuple[Box, Tensor]]
"""Boxes, each with live memory of its sizes."""


class ShardedUseError(UnsupportedValueError):
    """Code that is not ours has tried to compute with a stand-in."""


class Sharded(Tensor):
    """It passes through `state_dict` and `load_state_dict` as a tensor does, and allows nothing else."""

    shards: Shards
    masters: Shards
    """The optimizer's own copy, from which its next step would overwrite the shards."""
    key: Hashable
    """Equal for stand-ins of one tensor."""
    seat: str | None
    """None if the tensor is laid out over all ranks. Else this rank's place among those that it is laid out over:
    other ranks in that place must hold the same values, and nothing vouches that they do."""

    @staticmethod
    def __new__(
        cls: Any, shape: Sequence[int], like: Tensor, shards: Shards, key: Hashable, seat: str | None = None
    ) -> "Sharded":
        sharded: Sharded = internals.tensor_without_values(cls, shape, like.dtype, like.device)
        sharded.shards = [(box, shard.detach()) for box, shard in shards if box.numel]
        sharded.masters, sharded.key, sharded.seat = [], key, seat
        return sharded

    __torch_function__ = internals.NO_TORCH_FUNCTION

    @classmethod
    def __torch_dispatch__(cls, operation: Any, *_: Any, **__: Any) -> Any:  # type: ignore[override]
        raise ShardedUseError(
            f"A state-dict hook, or other code of the model's own, applies {operation} to a sharded tensor, of which "
            "this rank holds only a part. Remove the hook, and convert the whole weights afterwards."
        )

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Sharded({list(self.shape)}, {self.dtype})"

    def detach(self) -> "Sharded":
        return self

    def contiguous(self, *_: Any, **__: Any) -> "Sharded":
        return self

    def copy_(self, source: Any, non_blocking: bool = False) -> "Sharded":
        for box, shard in () if source is self else shards_to_fill(self):
            shard.copy_(source.detach().reshape(self.shape)[box.slices])
        return self

    def as_parameter(self, requires_grad: bool) -> "Sharded":
        internals.mark_as_parameter(self)
        self.requires_grad = requires_grad
        return self


ABSENT = object()
"""The value of a tensor that only other ranks hold, as those of another pipeline stage."""


def identity_of(parameter: Tensor) -> Hashable:
    """The same for a parameter and for its stand-ins."""
    return parameter.key if isinstance(parameter, Sharded) else id(parameter)


def shards_to_fill(tensor: Tensor) -> Shards:
    if isinstance(tensor, Sharded):
        return [*tensor.shards, *tensor.masters]
    return [(whole(tensor.shape), tensor)]


def flat_shards(shape: Sequence[int], start: int, values: Tensor, strides: Sequence[int] | None = None) -> Shards:
    """`values` are a flattened tensor's from element `start`: in the order of `strides` if given, else row-major."""
    order = sorted(range(len(shape)), key=lambda dim: -strides[dim] if strides else dim)
    back = [order.index(dim) for dim in range(len(shape))]
    boxes = list(boxes_between([shape[dim] for dim in order], start, start + len(values)))
    parts = torch.split(values.detach(), [box.numel for box in boxes]) if boxes else ()
    return [
        (Box(*(tuple(numbers[dim] for dim in back) for numbers in box)), part.view(box.sizes).permute(back))
        for box, part in zip(boxes, parts, strict=True)
    ]

"""torch's ZeroRedundancyOptimizer, under which one rank has all the state of a parameter. Its private names are here.

Its own `state_dict` needs all state sent to one rank first, as pickles, over the training group.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from safeckpt.core import internals
from safeckpt.core.kinds.base import Refusal
from safeckpt.core.kinds.torch_values import constant, name_of
from safeckpt.core.parallel.slots import FlatOptimizer, Member, is_scalar, made_up, scalar_described
from safeckpt.core.tensors.sharded import Sharded
from safeckpt.format.boxes import whole


def is_spread(optimizer: Any, *, unless_consolidated: bool) -> bool:
    if not internals.is_instance(optimizer, *internals.REDUNDANCY_OPTIMIZER):
        return False
    return not (unless_consolidated and optimizer._all_state_dicts)


class RedundancyOptimizer(FlatOptimizer):
    """Its slots are whole parameters, so their state may have any shape."""

    cuts_parameters = False

    def __init__(self, outer: Any) -> None:
        if outer._overlap_with_ddp:
            raise Refusal("ZeroRedundancyOptimizer's overlap_with_ddp keeps no state that can be saved. Turn it off")
        own = {parameter for group in outer.optim.param_groups for parameter in group["params"]}
        groups = [
            [Member(each, each, tuple(each.shape), 0, 0, each.numel() * (each in own)) for each in group["params"]]
            for group in outer.param_groups
        ]
        super().__init__(outer, groups)
        self._outer, self.optimizer = outer, outer.optim

    def _described(self, member: Member, key: str, value: Any) -> tuple[Any, ...]:
        if isinstance(value, Tensor) and value.dim():
            return list(value.shape), name_of(value.dtype), None
        return scalar_described(value)

    def _made_up(self, member: Member, value: Any, dtype: str | None, on_cpu: bool | None) -> Any:
        if on_cpu is not None or dtype is None:
            return made_up(member, value, dtype, bool(on_cpu))
        return Sharded(value, member.slot.new_empty(0, dtype=constant(dtype)), [], object())

    def _value_for(self, member: Member, key: str, value: Any) -> Any:
        if type(value) is Tensor and value.dim():
            return Sharded(value.shape, value, [(whole(value.shape), value)], object())
        if type(value) is not Sharded and not is_scalar(value):
            raise Refusal(
                f"{type(self.optimizer).__name__} keeps {key!r} as a {type(value).__name__}, which only its own rank "
                "can describe. Call consolidate_state_dict(), and save state_dict() on rank 0"
            )
        return value.clone() if type(value) is Tensor else value

    def receiver(self, position: int, key: str, shape: tuple[int, ...], dtype: torch.dtype) -> Sharded | None:
        member = self.members[position]
        if not shape:
            return None
        if not member.count:
            return Sharded(shape, member.slot.new_empty(0, dtype=dtype), [], object())
        like = member.slot.detach() if shape == member.slot_shape else member.slot.new_empty(shape)
        self._received[member.slot][key] = tensor = torch.empty_like(like, dtype=dtype)
        return Sharded(shape, tensor, [(whole(shape), tensor)], object())

    def load_state_dict(self, saved: Mapping[str, Any]) -> set[int]:
        state = {
            position: saved["state"][position] | self._received[member.slot]
            for position, member in enumerate(self.members)
            if member.count and position in saved["state"]
        }
        self.optimizer.state.clear()
        self._outer.load_state_dict({"state": state, "param_groups": saved["param_groups"]})
        return set()

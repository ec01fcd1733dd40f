"""The tensors into which an optimizer's state is read."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from safeckpt.core.kinds.torch_values import constant
from safeckpt.core.parallel import dtensors
from safeckpt.core.parallel.optimizers import OptimizerView, bare, parameters_of
from safeckpt.core.state_index import memory_of
from safeckpt.format.strides import is_dense, row_major
from safeckpt.format.tree import Node
from safeckpt.restore.optimizer_dtypes import Dtypes
from safeckpt.restore.optimizer_fit import ELEMENTWISE
from safeckpt.restore.plan import Plan
from safeckpt.tensorio.read.checkpoint import Checkpoint
from safeckpt.tensorio.read.materialize import dtype_of, new_tensor


def room_for_state(checkpoint: Checkpoint, saved: Node, own: Mapping[str, Any], optimizers: list[Any]) -> Any:
    """The `state` of an optimizer's state dict, with DTensors for what it lacks before its first step.

    `optimizers` are those of the object that gave the state dict.
    """
    structure, sizes = checkpoint.structure, [len(group["params"]) for group in own.get("param_groups", ())]
    owners = [each for each in optimizers if [len(group["params"]) for group in each.param_groups] == sizes]
    for optimizer in owners if not own.get("state") else ():
        parameters, room = dict(enumerate(parameters_of(optimizer))), defaultdict[Any, dict[str, Tensor]](dict)
        for item in structure.children(saved):
            parameter = parameters.get(item.key) if type(item.key) is int else None
            for child in structure.children(item.node) if dtensors.is_dtensor(parameter) else ():
                layout = structure.layout(child.node)
                if parameter is not None and layout and layout[1] == parameter.shape and child.label != "step":
                    room[item.key][child.label] = dtensors.new_like(parameter, layout[1], constant(layout[0]), None)
        if len(room) == len(structure.children(saved)) or (room and len(owners) == 1):
            return room
    return own.get("state")


class Receivers:
    def __init__(
        self,
        plan: Plan,
        optimizer: OptimizerView,
        dtypes: Dtypes,
        *,
        is_plain: bool,
        changes_engine: bool,
        is_fused: bool,
    ) -> None:
        """An optimizer that `is_plain` has its present state filled, where that fits."""
        self._plan, self._optimizer, self._dtypes = plan, optimizer, dtypes
        self._parameters = parameters_of(optimizer)
        self._is_plain, self._changes_engine = is_plain, changes_engine
        # A fused step walks a parameter and its state side by side. Other code may count on the state's own layout.
        self._takes_strides = is_fused or "fused" in optimizer.name.lower() or optimizer.has_torchs_step

    def streamed(self, position: int, key: str, index: int) -> Tensor:
        """The tensor that an entry is to be streamed into."""
        checkpoint, parameter = self._plan.checkpoint, self._parameters[position]
        entry, dtype = checkpoint.entries[index], dtype_of(checkpoint, checkpoint.entries[index])
        is_alike = not nn.parameter.is_lazy(parameter) and entry.shape == parameter.shape
        if self._changes_engine and dtype.is_floating_point and is_alike:
            dtype = self._optimizer.stepped(position).dtype
        elif self._is_plain and not self._optimizer.is_zero:
            follows = self._dtypes.follows_parameter(
                position, dtype, is_elementwise=bool(entry.shape) or key in ELEMENTWISE
            )
            dtype = parameter.dtype if follows else dtype
        if (tensor := self._sharded(position, key, entry.shape, dtype)) is None:
            strides = entry.strides or row_major(entry.shape)
            if is_alike and self._takes_strides and parameter.layout is torch.strided:
                strides = parameter.stride() if is_dense(entry.shape, parameter.stride()) else strides
            device = parameter.device if self._is_plain else self._plan.placement.device(entry.device, dtype)
            tensor = self._reused_or_new(position, key, (entry.shape, strides, dtype, device))
        self._plan.stream(checkpoint, index, tensor)
        return tensor

    def laid_out(self, position: int, key: Any, value: Any) -> Any:
        """For state that could not be streamed, and has been read whole."""
        if (
            type(value) is not Tensor
            or (sharded := self._sharded(position, key, tuple(value.shape), value.dtype)) is None
        ):
            return value
        dtensors.stand_in(sharded).copy_(value)
        return sharded

    def _reused_or_new(self, position: int, key: str, traits: tuple[Any, ...]) -> Tensor:
        present = self._present(position, key) if self._is_plain else None
        if type(present) is not Tensor or present.layout is not torch.strided:
            return new_tensor(*traits)
        fits = (present.shape, present.stride(), present.dtype, present.device) == traits
        return present if fits and self._users[present.untyped_storage().data_ptr()] == 1 else new_tensor(*traits)

    @cached_property
    def _users(self) -> Counter[int]:
        """By storage. State that shares its memory with other state, or with a parameter, cannot be written over."""
        states = [each for each in self._optimizer.optimizer.state.values() if isinstance(each, dict)]
        held = [*self._parameters, *(value for state in states for value in state.values())]
        return Counter(
            each.untyped_storage().data_ptr() for each in held if memory_of(each) and not dtensors.is_distributed(each)
        )

    def _present(self, position: int, key: str) -> Any:
        if self._optimizer.flat is not None:  # whose state is never that of one parameter
            return None
        state = getattr(bare(self._optimizer.optimizer), "state", {}).get(self._parameters[position])
        return state.get(key) if isinstance(state, dict) else None

    def _sharded(self, position: int, key: Any, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor | None:
        """None for state that every rank holds as a plain tensor."""
        parameter, flat, present = self._parameters[position], self._optimizer.flat, self._present(position, key)
        if key == "step" or (not shape and key not in ELEMENTWISE and not dtensors.is_dtensor(present)):
            return None
        if flat is not None:
            return flat.receiver(position, key, shape, dtype)
        return dtensors.new_like(parameter, shape, dtype, present) if dtensors.is_dtensor(parameter) else None

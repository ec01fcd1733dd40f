"""Optimizers that step flat stretches of parameters, as under ZeRO and the older FSDP, seen parameter by parameter."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from safeckpt.core.kinds.base import Refusal
from safeckpt.core.kinds.torch_values import constant, name_of
from safeckpt.core.tensors.sharded import Sharded, flat_shards

_NOT_SETTINGS = ("params", "param_names")


@dataclass
class Member:
    """A parameter, and the stretch of it that this rank steps. That may be empty."""

    parameter: Tensor
    """It has the whole shape."""
    slot: Tensor
    """What the optimizer takes for a parameter, and keeps state for."""
    slot_shape: tuple[int, ...]
    in_slot: int
    in_parameter: int
    count: int
    strides: Sequence[int] | None = None

    def part_of(self, values: Tensor) -> Sharded:
        """`values` are laid out like the slot."""
        flat, shape = values.detach().as_strided([values.numel()], [1]), self.parameter.shape
        shards = flat_shards(shape, self.in_parameter, flat.narrow(0, self.in_slot, self.count), self.strides)
        return Sharded(shape, values, shards, object(), getattr(self.parameter, "seat", None))

    def is_elementwise(self, key: object, value: object) -> bool:
        return isinstance(value, Tensor) and value.shape == self.slot_shape and key != "step"


class FlatOptimizer:
    cuts_parameters = True

    def __init__(self, optimizer: torch.optim.Optimizer, groups: list[list[Member]]) -> None:
        self.optimizer = optimizer
        self.members = [member for group in groups for member in group]
        self.param_groups = [
            _settings(settings) | {"params": [member.parameter for member in group]}
            for settings, group in zip(optimizer.param_groups, groups, strict=True)
        ]
        self._heard: dict[str, dict[str, Any]] = {}
        self._received: dict[Tensor, dict[str, Tensor]] = defaultdict(dict)

    def news(self) -> dict[str, Any]:
        """What other ranks may not know, as JSON: a rank that holds none of a parameter has no state for it."""
        return {
            str(position): {key: self._described(member, key, value) for key, value in state.items()}
            for position, member in enumerate(self.members)
            if member.count and not member.in_parameter and (state := self.optimizer.state.get(member.slot))
        }

    def _described(self, member: Member, key: str, value: Any) -> tuple[Any, ...]:
        return (None, name_of(value.dtype), False) if member.is_elementwise(key, value) else scalar_described(value)

    def _made_up(self, member: Member, value: Any, dtype: str | None, on_cpu: bool) -> Any:
        return made_up(member, value, dtype, on_cpu)

    def hear(self, news: Sequence[Mapping[str, Any]]) -> None:
        self._heard = {position: state for theirs in news for position, state in theirs.items()}

    def state_dict(self) -> dict[str, Any]:
        """As the optimizer of the whole model would give it."""
        states = {position: self._state_of(position, member) for position, member in enumerate(self.members)}
        positions = iter(states)
        return {
            "state": {position: state for position, state in states.items() if state},
            "param_groups": [
                group | {"params": [next(positions) for _ in group["params"]]} for group in self.param_groups
            ],
        }

    def _state_of(self, position: int, member: Member) -> dict[str, Any]:
        own = self.optimizer.state.get(member.slot)
        state = own or {key: self._made_up(member, *told) for key, told in self._heard.get(str(position), {}).items()}
        return {key: self._value_for(member, key, value) for key, value in state.items()}

    def _value_for(self, member: Member, key: str, value: Any) -> Any:
        if member.is_elementwise(key, value):
            return member.part_of(value)
        if not is_scalar(value):
            raise Refusal(
                f"{type(self.optimizer).__name__} keeps {key!r}, which has no value for each element, so it cannot "
                "be divided among the parameters of a flat shard. Use another optimizer, or FSDP2"
            )
        return value.clone() if isinstance(value, Tensor) else value  # or all would count their steps in one tensor

    def receiver(self, position: int, key: str, shape: tuple[int, ...], dtype: torch.dtype) -> Sharded | None:
        """Memory for one parameter's state. It is the present state's, where that fits. None for a plain scalar."""
        member = self.members[position]
        if shape != member.parameter.shape:
            return None
        received = self._received[member.slot]
        if key not in received:
            present = self.optimizer.state.get(member.slot, {}).get(key)
            if member.is_elementwise(key, present) and present.dtype == dtype:
                received[key] = present.zero_()
            elif member.slot.shape == member.slot_shape:
                received[key] = torch.zeros_like(member.slot, dtype=dtype, requires_grad=False)
            else:
                received[key] = torch.zeros(member.slot_shape, dtype=dtype, device=member.slot.device)
        return member.part_of(received[key])

    def load_state_dict(self, saved: Mapping[str, Any]) -> set[int]:
        """Its elementwise state has gone into receivers. Returns the counts of steps that one slot had to merge."""
        self.optimizer.state.clear()
        steps: dict[Tensor, set[int]] = defaultdict(set)
        for group, settings in zip(self.optimizer.param_groups, saved["param_groups"], strict=True):
            group.update(_settings(settings))
            pairs = [(self.members[n], saved["state"][n]) for n in settings["params"] if saved["state"].get(n)]
            for member, state in sorted(pairs, key=lambda pair: int(pair[1].get("step", 0))):
                if math.prod(member.slot_shape):
                    own = self.optimizer.state[member.slot]
                    own |= {key: self._received[member.slot].get(key, value) for key, value in state.items()}
                    if "step" in state:
                        own["step"] = self._as_step(state["step"], member.slot, group)
                        steps[member.slot].add(int(state["step"]))
        return max(steps.values(), key=len, default=set())

    def _as_step(self, step: Any, slot: Tensor, group: Mapping[str, Any]) -> Any:
        """torch's optimizers count in a tensor, and DeepSpeed's in an int."""
        library = type(self.optimizer).__module__.partition(".")[0]
        if library != "torch":
            return int(step) if library == "deepspeed" else step
        device = slot.device if group.get("fused") or group.get("capturable") else "cpu"
        return (step if isinstance(step, Tensor) else torch.tensor(float(step))).to(device, copy=True)


def is_scalar(value: object) -> bool:
    return value.numel() == 1 if isinstance(value, Tensor) else isinstance(value, (int, float, str, type(None)))


def _settings(group: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in _NOT_SETTINGS}


def scalar_described(value: Any) -> tuple[Any, ...]:
    if isinstance(value, Tensor) and is_scalar(value):
        return value.tolist(), name_of(value.dtype), value.is_cpu
    return (value if is_scalar(value) else None), None, True


def made_up(member: Member, value: Any, dtype: str | None, on_cpu: bool) -> Any:
    if dtype is None:
        return value
    options: dict[str, Any] = {"dtype": constant(dtype), "device": "cpu" if on_cpu else member.slot.device}
    return torch.zeros(member.slot_shape, **options) if value is None else torch.tensor(value, **options)

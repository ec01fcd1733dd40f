"""Telling what an optimizer really holds, and who steps it."""

import gc
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from safeckpt.core import internals
from safeckpt.core.internals import quantized
from safeckpt.core.kinds.base import Refusal
from safeckpt.core.parallel import dtensors, fsdp1, zero
from safeckpt.core.parallel.modules import engines_in, plain_model
from safeckpt.core.parallel.redundancy import RedundancyOptimizer
from safeckpt.core.parallel.slots import FlatOptimizer
from safeckpt.core.tensors.sharded import identity_of

_IN_OPTIMIZER_STATE = re.compile(r"(^|\.)state\.\d+\.")


def is_optimizer(value: object) -> bool:
    return isinstance(value, torch.optim.Optimizer) or zero.is_deepspeeds(value)


def bare(optimizer: Any) -> Any:
    """Without Accelerate's or Lightning's wrapper."""
    while not zero.is_deepspeeds(optimizer) and is_optimizer(inner := vars(optimizer).get("optimizer")):
        optimizer = inner
    return optimizer


def parameters_of(optimizer: Any) -> list[Tensor]:
    return [parameter for group in getattr(optimizer, "param_groups", ()) for parameter in group["params"]]


class OptimizerView:
    """An optimizer, with the parameters and the state that it would have for the whole model in one process."""

    def __init__(self, optimizer: Any, models: Sequence[nn.Module], *, is_spread: bool) -> None:
        """`is_spread` is for a ZeroRedundancyOptimizer."""
        self.optimizer = optimizer
        inner = bare(optimizer)
        self.engine = zero.engine_of(inner, [engine for model in models for engine in engines_in(model)])
        if self.engine is not None:
            zero.check_engine(self.engine)
            inner = self.engine.optimizer
        self.flat: FlatOptimizer | None = None
        if zero.is_deepspeeds(inner):
            self.flat = zero.ZeroOptimizer(inner)
        elif is_spread:
            self.flat = RedundancyOptimizer(inner)
        elif any(map(internals.is_fsdp_piece, parameters_of(inner))):
            self.flat = FlatOptimizer(inner, _in_model_order(fsdp1.members_of(inner, models), models))
        self.param_groups: list[dict[str, Any]] = getattr(self.flat or optimizer, "param_groups", [])
        self._parameters = parameters_of(self)

    @property
    def is_zero(self) -> bool:
        return isinstance(self.flat, zero.ZeroOptimizer)

    @property
    def name(self) -> str:
        return type(self.flat.optimizer if self.flat else self.optimizer).__name__

    def stepped(self, position: int) -> Tensor:
        """The tensor in which the optimizer updates this parameter."""
        return self.flat.members[position].slot if self.flat else self._parameters[position]

    @property
    def has_torchs_step(self) -> bool:
        """Whether its state is what one of torch's own optimizers keeps."""
        stepping = self.flat.optimizer if self.flat else bare(self.optimizer)
        return _is_torchs(type(stepping).step)

    def has_own(self, *methods: str) -> bool:
        """Whether other code than torch's may take part in these, which are `state_dict` or `load_state_dict`."""
        optimizer = self.optimizer
        if type(optimizer) is internals.imported(*internals.ACCELERATED_OPTIMIZER):
            optimizer = optimizer.optimizer
        if "load_state_dict" in methods and not _is_torchs(getattr(type(optimizer), "__setstate__", None)):
            return True  # which torch's loader calls
        return internals.has_state_hooks(optimizer) or any(
            getattr(getattr(optimizer, name), "__func__", None) is not getattr(torch.optim.Optimizer, name)
            for name in methods
        )

    def check_can_be_divided(self) -> None:
        """What shows before the first step has made any state."""
        is_cut = self.flat is not None and self.flat.cuts_parameters
        stepping = self.flat.optimizer if self.flat else bare(self.optimizer)
        shards = [local for each in parameters_of(stepping) if (local := _shard_of(each, is_cut)) is not None]
        if quantized.will_quantize_state(stepping, shards):
            raise Refusal(
                f"{type(stepping).__name__} keeps its state in blocks of a few bits, which cannot be divided among "
                "parameters or ranks. Use its 32-bit form, or DDP, or the engine's own checkpoints"
            )

    def state_dict(self) -> Any:
        if isinstance(self.flat, zero.ZeroOptimizer):
            self.flat.check_masters(self.engine)
        state = (self.flat or self.optimizer).state_dict()
        return state if self.engine is None else state | {zero.COUNTERS: zero.counters_of(self.engine)}


def _is_torchs(method: object) -> bool:
    return str(getattr(method, "__module__", "")).startswith("torch.optim.")


def _shard_of(parameter: Tensor, is_cut: bool) -> Tensor | None:
    if not parameter.requires_grad:
        return None
    return dtensors.local_of(parameter) if dtensors.is_dtensor(parameter) else parameter if is_cut else None


def is_partitioned(optimizer: Any, models: Sequence[nn.Module]) -> bool:
    inner = bare(optimizer)
    engine = zero.engine_of(inner, [engine for model in models for engine in engines_in(model)])
    if zero.is_deepspeeds(inner if engine is None else engine.optimizer):
        return True
    return any(internals.is_fsdp_piece(each) or dtensors.is_dtensor(each) for each in parameters_of(inner))


def _in_model_order(groups: list[list[Any]], models: Sequence[nn.Module]) -> list[list[Any]]:
    """Flat parameters mix the model's up, and a plain optimizer's load_state_dict goes by position."""
    if all(len({member.slot for member in group}) == len(group) for group in groups):
        return groups
    named = (parameter for model in models for parameter in plain_model(model).parameters())
    order = {identity_of(parameter): number for number, parameter in enumerate(named)}
    return [sorted(group, key=lambda member: order.get(identity_of(member.parameter), len(order))) for group in groups]


def flat_shards_among(tensors: Mapping[str, Any]) -> list[str]:
    """Those that came from `state_dict()` of an optimizer under ZeRO or the older FSDP, which carries no mark."""
    suspects = {name: each for name, each in tensors.items() if type(each) is Tensor and each.dim() == 1}
    suspects = {name: each for name, each in suspects.items() if _IN_OPTIMIZER_STATE.search(name)}
    if not suspects or not any(internals.imported(*cls) for cls in (internals.FSDP, internals.DEEPSPEED_ENGINE)):
        return []
    everything, zeros = gc.get_objects(), internals.imported(*internals.ZERO_OPTIMIZER) or ()
    plain = (each for each in everything if issubclass(type(each), torch.optim.Optimizer))
    flat = [each for each in plain if "state" in vars(each) and any(map(internals.is_fsdp_piece, each.state))]
    flat += [vars(each).get("optimizer") for each in everything if issubclass(type(each), zeros)]
    held = {id(value) for each in filter(None, flat) for state in each.state.values() for value in state.values()}
    return [name for name, each in suspects.items() if id(each) in held]

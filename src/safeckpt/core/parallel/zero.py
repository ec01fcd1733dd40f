"""DeepSpeed's parameters, optimizers and engines. All of its private names are here.

The safe_get_* and safe_set_* accessors copy, or talk to other ranks, and under `round_robin_gradients` their map gives
another parameter's values. This follows the layout of the flat buffers to the memory itself.
"""

import gc
import weakref
from collections.abc import Iterable, Mapping
from itertools import accumulate
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from safeckpt.core import internals
from safeckpt.core.kinds.base import Refusal
from safeckpt.core.parallel.masters import Pair, are_misplaced, likeness, sampled
from safeckpt.core.parallel.slots import FlatOptimizer, Member
from safeckpt.core.tensors.devices import rank_and_count
from safeckpt.core.tensors.sharded import Sharded, flat_shards, identity_of
from safeckpt.errors import some_of
from safeckpt.format.boxes import whole
from safeckpt.runtime.log import logger
from safeckpt.runtime.switches import WAY_ON, only_warns

MASTERS = "masters"
LOSS_SCALE = "loss_scale"
COUNTERS = "engine"
CHECKED = "masters_checked"

_STAGE_3 = "DeepSpeedZeroOptimizer_Stage3"
_GROUPS = {"DeepSpeedZeroOptimizer": "bit16_groups", "BF16_Optimizer": "bf16_groups", _STAGE_3: "fp16_groups"}
SCALER_FIELDS = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")
_COUNTERS = ("global_steps", "global_samples", "skipped_steps", "micro_steps")
_OWN_WAY = "Use the engine's own save_checkpoint"

_told_of_edits: "weakref.WeakSet[Any]" = weakref.WeakSet()


def is_engine(module: object) -> bool:
    return internals.is_instance(module, *internals.DEEPSPEED_ENGINE)


def is_deepspeeds(optimizer: object) -> bool:
    return internals.is_instance(optimizer, *internals.DEEPSPEED_OPTIMIZER)


def check_engine(engine: Any) -> None:
    layouts = {
        "pipeline parallelism": engine.pipeline_parallelism,
        "expert parallelism (MoE)": engine.has_moe_layers,
        "tensor parallelism": engine.mp_world_size > 1 or getattr(engine, "autotp_size", int)() > 1,
    }
    for name in (name for name, in_use in layouts.items() if in_use):
        raise Refusal(f"DeepSpeed's {name} is not supported, since its ranks hold different models. {_OWN_WAY}")


def check_masters_are_known(engine: Any) -> None:
    if is_deepspeeds(engine.optimizer):
        _check_optimizer(engine.optimizer)


def _check_optimizer(zero: Any) -> None:
    name = type(zero).__name__
    if not internals.is_instance(zero, *internals.ZERO_OPTIMIZER):
        raise Refusal(f"DeepSpeed's {name}, for 16 bits without ZeRO, is not supported. Set the ZeRO stage to 1")
    features = {
        name: name not in _GROUPS,
        "offload to NVMe": getattr(zero, "swap_optimizer", False),
        "partial offload": getattr(zero, "backup_optimizer", None) is not None,
        "Muon": any(group.get("use_muon") for group in zero.optimizer.param_groups),
    }
    for feature in (feature for feature, in_use in features.items() if in_use):
        raise Refusal(f"DeepSpeed's {feature} is not supported. {_OWN_WAY}")


def engine_of(optimizer: Any, modules: Iterable[nn.Module]) -> Any:
    """The engine that steps `optimizer`, which is DeepSpeed's or the one that it was given. None for any other."""

    def steps_it(module: object) -> bool:
        own = vars(module).get("optimizer") if is_engine(module) else None
        return own is optimizer or (is_deepspeeds(own) and vars(own).get("optimizer") is optimizer)

    cls = internals.imported(*internals.DEEPSPEED_ENGINE)
    if cls is None:
        return None
    if (found := next(filter(steps_it, modules), None)) is not None:
        return found
    # DeepSpeed takes the parameters out of the optimizer that it is given, and leaves no way back to itself.
    held = (each for group in getattr(optimizer, "param_groups", ()) for each in group["params"])
    if any(isinstance(each, nn.Parameter) for each in held):
        return None
    return next((each for each in gc.get_objects() if issubclass(type(each), cls) and steps_it(each)), None)


def counters_of(engine: Any) -> dict[str, int]:
    return {name: getattr(engine, name) for name in _COUNTERS}


def set_counters(engine: Any, saved: Mapping[str, int]) -> None:
    for name in _COUNTERS:
        setattr(engine, name, saved[name])
    # No gradient is saved, and another number of ranks may accumulate over another number of batches.
    engine.micro_steps -= engine.micro_steps % engine.gradient_accumulation_steps()


def counters_after(steps: int, engine: Any) -> dict[str, int]:
    """For a run that comes from another engine."""
    counts = steps, steps * engine.train_batch_size(), 0, steps * engine.gradient_accumulation_steps()
    return dict(zip(_COUNTERS, counts, strict=True))


def is_accumulating(engine: Any) -> bool:
    return bool(engine.micro_steps % engine.gradient_accumulation_steps())


def drop_gradients(engine: Any) -> None:
    """As a step does after an overflow. ZeRO keeps them in buffers of its own, which `zero_grad` leaves."""
    zero = engine.optimizer
    if not internals.is_instance(zero, *internals.ZERO_OPTIMIZER):
        return
    zero.zero_grad()
    if type(zero).__name__ == "DeepSpeedZeroOptimizer":
        zero.micro_step_id = -1
        for held in (zero.averaged_gradients, getattr(zero, "all_grad_tensors", {})):
            held.update(dict.fromkeys(held))
        for name in (name for name in vars(zero) if name.startswith("_offload_") and name.endswith("_param_ids")):
            setattr(zero, name, set())
        if zero.cpu_offload:
            zero.reset_cpu_buffers()


def local_values(tensor: Any) -> Tensor:
    """This rank's partition of a ZeRO-3 parameter. Any other tensor itself."""
    values: Tensor = tensor.ds_tensor if internals.is_zero3_parameter(tensor) else tensor
    return values


def share_of_gradients(engine: Any) -> float:
    """What a rank keeps, as a part of its weights. At stage 3 those are partitioned too."""
    return 1 / int(engine.dp_world_size) if engine.zero_optimization_stage() == 2 else 1


def is_gathered(parameter: Any) -> bool:
    return bool(parameter.ds_status.name == "AVAILABLE")


def is_managed(parameter: Tensor) -> bool:
    """Whether writing to the parameter itself would not last."""
    return internals.is_zero3_parameter(parameter) or hasattr(parameter, "_hp_mapping")


def _stretch(parameter: Any) -> tuple[int, int]:
    """Where this rank's partition of a ZeRO-3 parameter starts, and its length without the padding."""
    size = parameter.ds_tensor.ds_numel
    start = min(size * dist.get_rank(parameter.ds_process_group), parameter.ds_numel)
    return start, min(size, parameter.ds_numel - start)


def partitioned(parameter: Any) -> Sharded:
    """The stand-in for a ZeRO-3 parameter."""
    partition, group = parameter.ds_tensor, parameter.ds_process_group
    if partition.final_location == "nvme" or hasattr(partition, "ds_quant_scale"):
        feature = "offload to NVMe" if partition.final_location == "nvme" else "quantization of frozen weights"
        raise Refusal(f"DeepSpeed's {feature} is not supported. {_OWN_WAY}")
    start, count = _stretch(parameter)
    shards = flat_shards(parameter.ds_shape, start, partition[:count])
    seat = None if dist.get_world_size(group) == rank_and_count()[1] else str(dist.get_rank(group))
    return Sharded(parameter.ds_shape, parameter, shards, id(parameter), seat).as_parameter(parameter.requires_grad)


class FlatBuffers:
    """Finds the parameters of ZeRO stages 1 and 2 in their optimizers' buffers, for one load."""

    def __init__(self) -> None:
        self._members: dict[int, Member] = {}
        self._known: list[Any] = []
        self._has_searched = False

    def add(self, zero: Any) -> None:
        if type(zero).__name__ in _GROUPS.keys() - {_STAGE_3} and zero not in self._known:
            self._known.append(zero)
            self._members |= {id(each.parameter): each for group in _flat_members(zero) for each in group}

    def member(self, parameter: Any) -> Member | None:
        """None where no optimizer steps it any more."""
        self.add(getattr(parameter, "_zero_optimizer", None))
        if id(parameter) not in self._members and not self._has_searched:  # not every parameter knows its optimizer
            self._has_searched, cls = True, internals.imported(*internals.ZERO_OPTIMIZER)
            for each in gc.get_objects():
                if issubclass(type(each), cls) and "_param_slice_mappings" in vars(each):  # which it sets last
                    self.add(each)
        return self._members.get(id(parameter))


def as_target(parameter: Any, buffers: FlatBuffers) -> Sharded:
    """A stand-in through which a load reaches every copy that this rank has of a parameter that `is_managed`."""
    if internals.is_zero3_parameter(parameter):
        target, zero = partitioned(parameter), getattr(parameter, "_z3_optimizer", None)
        if is_gathered(parameter):
            target.shards.append((whole(target.shape), parameter.detach()))
        parameter.ds_secondary_tensor = None  # a cache of ZeRO++, which the next forward pass fills
        if zero is not None and zero.get_param_id(parameter) in zero.grad_position:
            _check_optimizer(zero)
            member = _stage_3_member(zero, parameter)
            target.masters += member.part_of(member.slot).shards
        return target
    target = Sharded(parameter.shape, parameter, [(whole(parameter.shape), parameter)], id(parameter))
    if (found := buffers.member(parameter)) is not None:
        target.masters += found.part_of(found.slot).shards
    elif parameter._hp_mapping is not None:
        raise Refusal("the ZeRO optimizer that has its master weights cannot be found. Load into the engine")
    return target.as_parameter(parameter.requires_grad)


def finish_prefetching(parameters: Iterable[Any], engine: Any) -> None:
    """Before a load, since what is on its way would arrive with the old values."""
    for parameter in filter(internals.is_zero3_parameter, parameters):
        if parameter.ds_status.name == "INFLIGHT":
            owner = getattr(parameter, "_z3_optimizer", engine)
            if owner is None:
                raise Refusal("ZeRO-3 is still fetching its weights. Call engine.empty_partition_cache() first")
            owner.empty_partition_cache()


def _stage_3_member(zero: Any, parameter: Any) -> Member:
    subgroup, offset, _ = zero.grad_position[zero.get_param_id(parameter)]
    slot = zero.fp32_partitioned_groups_flat[subgroup]
    return Member(partitioned(parameter), slot, tuple(slot.shape), offset, *_stretch(parameter))


def _flat_members(zero: Any) -> list[list[Member]]:
    """By group. Below stage 3 a group is one flat buffer, of which each rank steps an equal stretch."""
    groups = []
    for number, parameters in enumerate(getattr(zero, _GROUPS[type(zero).__name__])):
        (slot,) = zero.optimizer.param_groups[number]["params"]
        in_buffer = getattr(zero, "round_robin_bit16_groups", {number: parameters})[number]
        packed = accumulate((each.numel() for each in in_buffer), initial=0)
        starts = getattr(zero, "round_robin_bit16_offsets", {number: packed})[number]  # which has any padding
        own = slot.numel() * dist.get_rank(zero.real_dp_process_group[number])
        members = {}
        for parameter, start in zip(in_buffer, starts, strict=False):
            first, stop = max(start, own), min(start + parameter.numel(), own + slot.numel())
            stretch = (first - own, first - start, stop - first) if stop > first else (0, 0, 0)
            members[id(parameter)] = Member(parameter, slot, tuple(slot.shape), *stretch)
        groups.append([members[id(parameter)] for parameter in parameters])
    return groups


class ZeroOptimizer(FlatOptimizer):
    """Its slots are the master weights."""

    def __init__(self, zero: Any) -> None:
        _check_optimizer(zero)
        self._zero, self._is_stage_3 = zero, type(zero).__name__ == _STAGE_3
        if self._is_stage_3:
            groups: list[list[Member]] = [[] for _ in zero.optimizer.param_groups]
            for number, parameters in enumerate(zero.fp16_groups):
                groups[zero.sub_group_to_group_id[number]] += [_stage_3_member(zero, each) for each in parameters]
        else:
            groups = _flat_members(zero)
        super().__init__(zero.optimizer, groups)

    @property
    def is_round_robin(self) -> bool:
        return bool(getattr(self._zero, "round_robin_gradients", False))

    def master(self, position: int) -> Sharded:
        return self.members[position].part_of(self.members[position].slot)

    def samples(self) -> dict[int, Pair]:
        """For each parameter of which this rank steps a part."""
        found: dict[int, Pair] = {}
        for position, member in enumerate(self.members):
            weight = member.parameter
            held = dict(weight.shards) if isinstance(weight, Sharded) else None
            if shards := self.master(position).shards:
                box, master = max(shards, key=lambda shard: shard[0].numel)
                found[position] = sampled(master, weight.detach()[box.slices] if held is None else held[box])
        return found

    def check_masters(self, engine: Any) -> None:
        """The layout of the buffers is DeepSpeed's own affair, and it may change."""
        samples = self.samples()
        found = {position: likeness(*pair) for position, pair in samples.items()}
        if not any(found.values()):
            return
        named = () if engine is None else engine.module.named_parameters()
        names: dict[object, str] = {id(each): name for name, each in named}
        odd = some_of([names.get(identity_of(self.members[n].parameter), f"parameter {n}") for n in found if found[n]])
        if are_misplaced(samples.values()) and not only_warns():
            raise Refusal(
                f"what safeckpt takes for the fp32 masters of {odd} are not their weights. If you have set the weights "
                "since deepspeed.initialize, the next step would undo that: set them before it, or with load_into. If "
                f"not, this DeepSpeed lays out its buffers in a way that safeckpt does not know. {_OWN_WAY}. "
                f"{WAY_ON}"
            )
        if self._zero not in _told_of_edits:
            _told_of_edits.add(self._zero)
            logger.warning(
                "The fp32 masters differ from the weights in %s, and replace them at each step. Both are saved.", odd
            )

    def _loss_scale(self) -> dict[str, Any]:
        """A static scale is a setting, and stays as the config has it."""
        scaler, autocast = (
            getattr(self._zero, "loss_scaler", None),
            getattr(self._zero, "torch_autocast_gradscaler", None),
        )
        dynamic = {name: getattr(scaler, name) for name in SCALER_FIELDS} if getattr(scaler, "dynamic", False) else {}
        return dynamic | ({"autocast": autocast.state_dict()} if autocast else {})

    def state_dict(self) -> dict[str, Any]:
        masters = {position: self.master(position) for position in range(len(self.members))}
        return super().state_dict() | {MASTERS: masters, CHECKED: True, LOSS_SCALE: self._loss_scale()}

    def load_state_dict(self, saved: Mapping[str, Any]) -> set[int]:
        merged = super().load_state_dict(saved)
        zero, scale = self._zero, saved.get(LOSS_SCALE, {})
        for name in scale.keys() & self._loss_scale().keys():
            if name in SCALER_FIELDS:
                setattr(zero.loss_scaler, name, scale[name])
            else:
                zero.torch_autocast_gradscaler.load_state_dict(scale[name])
        if not self._is_stage_3:  # its accessors hold views of the state
            zero._hp_optimizer_states_linked = False
            if self.optimizer.state:
                zero._lazy_init_hp_params_optimizer_state()
        return merged

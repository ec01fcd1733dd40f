"""The older FSDP, whose ranks hold stretches of flat parameters. All of its private names are here.

Its own sharded state dicts gather each flat parameter and copy it. Reading the stretches in place needs neither.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from safeckpt.core import internals
from safeckpt.core.kinds.base import Refusal
from safeckpt.core.parallel.slots import Member
from safeckpt.core.tensors.devices import rank_and_count
from safeckpt.core.tensors.sharded import Sharded, flat_shards


def is_wrapper(module: nn.Module) -> bool:
    return internals.is_instance(module, *internals.FSDP)


class Unit:
    """One wrapper's flat parameter."""

    def __init__(self, wrapper: Any) -> None:
        self.wrapper = wrapper
        self.flat = flat = wrapper._handle.flat_param
        if any(extension is not None for extension in flat._param_extensions):
            raise Refusal("tensor parallelism inside the older FSDP is not supported. Use fully_shard")
        self._is_sharded = wrapper._handle.uses_sharded_strategy
        self._shard = getattr(flat, "_local_shard", flat).detach()  # it is set by the first forward pass
        self.stand_ins = [self._stand_in(number) for number in range(len(flat._shapes))]

    def _strides(self, number: int) -> tuple[int, ...] | None:
        return None if self.flat._contiguities[number] else self.flat._strides[number]

    def _stretch(self, number: int) -> tuple[int, int, int]:
        """Where it starts in the shard, where in the parameter, and its length."""
        info = self.flat._shard_param_infos[number]
        return (info.offset_in_shard, info.intra_param_start_idx, info.numel_in_shard) if info.in_shard else (0, 0, 0)

    def _stand_in(self, number: int) -> Sharded:
        flat, wrapper = self.flat, self.wrapper
        shape, (in_shard, start, count) = flat._shapes[number], self._stretch(number)
        shards = flat_shards(shape, start, self._shard[in_shard : in_shard + count], self._strides(number))
        is_on_all = wrapper.world_size == rank_and_count()[1] or "HYBRID" in wrapper.sharding_strategy.name
        stand_in = Sharded(shape, self._shard, shards, (id(flat), number), None if is_on_all else str(wrapper.rank))
        return stand_in.as_parameter((flat._params[number] if flat._params else flat).requires_grad)

    def include_gathered(self) -> None:
        """For a load: a forward pass may have left the whole parameter gathered, and the next would use that."""
        whole, at, stand_ins = getattr(self.flat, "_full_param_padded", None), 0, enumerate(self.stand_ins)
        if whole is None or not whole.untyped_storage().nbytes():
            return
        for size, is_padding in zip(self.flat._numels_with_padding, self.flat._is_padding_mask, strict=True):
            if not is_padding:
                number, stand_in = next(stand_ins)
                stand_in.shards += flat_shards(stand_in.shape, 0, whole.data[at : at + size], self._strides(number))
            at += size

    def names(self) -> Iterator[tuple[nn.Module, str, Sharded]]:
        """Each parameter under each of its names, with the module that has it."""
        first = {}
        for info, stand_in in zip(self.flat._param_infos, self.stand_ins, strict=True):
            first[info.module, info.param_name] = stand_in
            yield info.module, info.param_name, stand_in
        for info in self.flat._shared_param_infos:
            yield info.module, info.param_name, first[info.prim_module, info.prim_param_name]

    def members(self) -> Iterator[Member]:
        for number, stand_in in enumerate(self.stand_ins):
            in_shard, start, count = self._stretch(number)
            if self.flat._params is None:
                yield Member(
                    stand_in, self.flat, tuple(self._shard.shape), in_shard, start, count, self._strides(number)
                )
            else:  # use_orig_params
                shape = (count,) if self._is_sharded else tuple(stand_in.shape)
                yield Member(stand_in, self.flat._params[number], shape, 0, start, count, self._strides(number))


def units_in(modules: Iterable[nn.Module]) -> list[Unit]:
    wrappers: dict[Any, None] = dict.fromkeys(
        inner for module in modules for inner in module.modules() if is_wrapper(inner)
    )
    return [Unit(wrapper) for wrapper in wrappers if wrapper._handle is not None]


def members_of(optimizer: torch.optim.Optimizer, models: Iterable[nn.Module]) -> list[list[Member]]:
    """By parameter group."""
    by_slot: dict[Tensor, list[Member]] = {}
    for member in (member for unit in units_in(models) for member in unit.members()):
        by_slot.setdefault(member.slot, []).append(member)

    def members(slot: Tensor) -> list[Member]:
        if slot not in by_slot and internals.is_fsdp_piece(slot):
            raise Refusal(
                "this optimizer holds one rank's part of an FSDP model's state, which only the model can place. Pass "
                "both in one dict, with the outermost FSDP wrapper as the model"
            )
        strides = None if slot.is_contiguous() else slot.stride()
        return by_slot.get(slot) or [Member(slot, slot, tuple(slot.shape), 0, 0, slot.numel(), strides)]

    return [[member for slot in group["params"] for member in members(slot)] for group in optimizer.param_groups]

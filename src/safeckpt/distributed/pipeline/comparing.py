"""Telling whether stages hold the same values, though each may have cut them in its own way."""

from collections.abc import Sequence

import torch
from torch import Tensor

from safeckpt.core.tensors.sharded import ABSENT
from safeckpt.core.tensors.transfer import INTEGERS
from safeckpt.distributed.pipeline.forms import Value
from safeckpt.distributed.ranks import Ranks
from safeckpt.format.boxes import Box, boxes_between

_ELEMENTS_AT_ONCE = 1 << 18
# SplitMix64's multipliers, as signed numbers.
_MIXERS = (-7046029254386353131, -4658895280553007687, -7723592293110705685)


def digests_of(values: Sequence[Value], ranks: Ranks, call: str) -> dict[int, object]:
    """Collective. By the id of each value, something that is equal for equal ones."""
    if not values:
        return {}

    def own() -> list[tuple[int, int, str, int]]:
        return [
            (n, leaf, repr(box.offsets), checksum(shard, box))
            for n, value in enumerate(values)
            for leaf, tensor in enumerate(value.own[1] if value.own else ())
            for box, shard in (() if tensor is ABSENT else tensor.shards)
        ]

    # Of replicas, the first counts.
    told = {(n, leaf, box): total for theirs in ranks.run_on_all(call, own)[::-1] for n, leaf, box, total in theirs}
    totals = [[0] * len(value.form.placed) for value in values]
    for (n, leaf, _), total in told.items():
        totals[n][leaf] = (totals[n][leaf] + total) % 2**64
    return {id(value): (value.form.content, *sums) for value, sums in zip(values, totals, strict=True)}


def checksum(shard: Tensor, box: Box) -> int:
    """The sum of its elements' bits, each times an odd number that depends on its place in the whole tensor.

    So those of a tensor's shards add up to the same number however it is cut.
    """
    total, bits = torch.zeros((), dtype=torch.int64, device=shard.device), INTEGERS[min(shard.element_size(), 4)]
    for start in range(0, shard.numel(), _ELEMENTS_AT_ONCE):
        for part in boxes_between(box.sizes, start, min(start + _ELEMENTS_AT_ONCE, shard.numel())):
            block = shard[part.slices].resolve_conj().resolve_neg().clone(memory_format=torch.contiguous_format)
            block = block.view(-1).view(bits).view(*part.sizes, -1).long()
            offsets = [*(at + within for at, within in zip(box.offsets, part.offsets, strict=True)), 0]
            for dim, offset in reversed(list(enumerate(offsets))):
                block = block.mul_(_factors(dim, offset, block.shape[-1], shard.device)).sum(-1)
            total += block
    return int(total) % 2**64


def _factors(dim: int, start: int, count: int, device: torch.device) -> Tensor:
    mixed = torch.arange(start + 1, start + count + 1, device=device) + (dim << 48)
    for mixer in _MIXERS:
        mixed *= mixer
        mixed ^= mixed >> 29
    return mixed | 1

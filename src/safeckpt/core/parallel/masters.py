"""Telling whether what is taken for a parameter's master weights really is."""

import enum
from collections.abc import Collection
from typing import TypeAlias

import torch
from torch import Tensor

Pair: TypeAlias = tuple[Tensor, Tensor]
"""Samples of one parameter's masters and of its weights."""

SAMPLED = 4096
# Unrelated values are all but orthogonal. Clamping, averaging and pruning keep the direction.
_LEAST_COSINE = 0.5


class Likeness(enum.IntEnum):
    SAME = 0
    EDITED = 1
    UNRELATED = 2


def sampled(master: Tensor, weight: Tensor) -> Pair:
    """From two tensors of one shape."""
    step = max(1, master.numel() // SAMPLED)
    return master.detach().reshape(-1)[::step].cpu(), weight.detach().reshape(-1)[::step].cpu()


def likeness(master: Tensor, weight: Tensor) -> Likeness:
    if ((master.to(weight.dtype) == weight) | ~weight.isfinite()).all():
        return Likeness.SAME
    counted = (weight != 0) & weight.isfinite() & master.isfinite()
    master, weight = master[counted].double(), weight[counted].double()
    is_near = not counted.any() or torch.dot(master, weight) > _LEAST_COSINE * master.norm() * weight.norm()
    return Likeness.EDITED if is_near else Likeness.UNRELATED


def are_misplaced(pairs: Collection[Pair]) -> bool:
    """Whether a wrong map is likelier than a layer that was set by hand: most are unrelated, or some are swapped."""
    unrelated = [pair for pair in pairs if likeness(*pair) is Likeness.UNRELATED]
    if 2 * len(unrelated) > len(pairs):
        return True
    # New layers share their zeros and ones by chance.
    distinct = [weight for _, weight in unrelated if weight.min() != weight.max()]
    crossed = ((master, weight) for master, _ in unrelated for weight in distinct if master.shape == weight.shape)
    return any(likeness(*pair) is Likeness.SAME for pair in crossed)

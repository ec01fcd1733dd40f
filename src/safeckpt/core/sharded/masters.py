"""Telling whether what is taken for a parameter's master weights really is."""

import enum
from collections.abc import Collection

import torch
from torch import Tensor

SAMPLED = 4096
# Unrelated values are all but orthogonal. Clamping, averaging and pruning keep the direction.
_LEAST_COSINE = 0.5


class Likeness(enum.IntEnum):
    SAME = 0
    EDITED = 1
    UNRELATED = 2


def likeness(master: Tensor, weight: Tensor) -> Likeness:
    """From a sample of two tensors of one shape."""
    step = max(1, master.numel() // SAMPLED)
    master, weight = (each.detach().reshape(-1)[::step].cpu() for each in (master, weight))
    if ((master.to(weight.dtype) == weight) | ~weight.isfinite()).all():
        return Likeness.SAME
    counted = (weight != 0) & weight.isfinite() & master.isfinite()
    master, weight = master[counted].double(), weight[counted].double()
    is_near = not counted.any() or torch.dot(master, weight) > _LEAST_COSINE * master.norm() * weight.norm()
    return Likeness.EDITED if is_near else Likeness.UNRELATED


def are_misplaced(found: Collection[Likeness]) -> bool:
    """A wrong map moves several parameters. One alone has been set by hand."""
    unrelated = sum(each is Likeness.UNRELATED for each in found)
    return unrelated > 1 or 0 < unrelated == len(found)

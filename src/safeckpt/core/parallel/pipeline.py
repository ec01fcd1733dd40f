"""The stages of torch's pipeline parallelism, each of which holds some layers of one model."""

from typing import Any

from torch import nn

from safeckpt.core import internals
from safeckpt.core.internals import pipelining


def stages_in(value: object) -> list[Any]:
    """In the model's order. Empty unless `value` is a stage, or a list or a tuple of nothing else."""
    if (cls := internals.imported(*pipelining.STAGE)) is None:
        return []
    items = value if isinstance(value, (list, tuple)) else [value]
    return sorted(items, key=lambda stage: stage.stage_index) if all(isinstance(each, cls) for each in items) else []


def modules_of(value: object) -> list[nn.Module]:
    """A module itself, or those of stages. Empty for anything else."""
    return [value] if isinstance(value, nn.Module) else [stage.submod for stage in stages_in(value)]

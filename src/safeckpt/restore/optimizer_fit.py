"""Whether an optimizer's saved state can be that of the target, as far as settings and shapes show."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from safeckpt.core.parallel.optimizers import OptimizerView
from safeckpt.format.structure import Structure
from safeckpt.format.tree import Node

# State that torch's optimizers keep for each element. Other state may have any shape.
ELEMENTWISE = frozenset(
    {"exp_avg", "exp_avg_sq", "max_exp_avg_sq", "exp_inf", "momentum_buffer", "square_avg", "grad_avg"}
    | {"acc_delta", "sum", "ax", "prev", "step_size"}
)
# Settings that tell torch's optimizers apart. Flags such as `fused` come and go with its versions.
_TELLING = frozenset(
    {"amsgrad", "betas", "momentum", "nesterov", "momentum_decay", "rho", "lr_decay", "centered", "lambd", "etas"}
    | {"beta2_decay", "history_size", "ns_steps"}
)


def odd_settings(
    optimizer: OptimizerView, saved: Mapping[str, Any], own: Mapping[str, Any], *, changes_engine: bool
) -> tuple[list[str], list[str]]:
    """Those that only the target has, and only the checkpoint. torch would take another optimizer's without a word."""
    lacking, foreign = (sorted(_TELLING.intersection(a).difference(b)) for a, b in ((own, saved), (saved, own)))
    if changes_engine and not saved.get("amsgrad") and not own.get("amsgrad"):  # DeepSpeed's Adam lacks it
        lacking, foreign = ([key for key in keys if key != "amsgrad"] for keys in (lacking, foreign))
    if not lacking and not optimizer.has_torchs_step:  # its steps, or a scheduler, may add settings
        foreign = []
    decay = "decoupled_weight_decay"
    if saved.get("weight_decay") and decay in saved and decay in own and saved[decay] != own[decay]:
        foreign.append(f"{decay}={saved[decay]}")
    return lacking, foreign


def misshapen(
    optimizer: OptimizerView, parameter: Tensor, structure: Structure, state: Node
) -> list[tuple[str, Sequence[int]]]:
    """What of one parameter's saved state this parameter cannot have."""
    if nn.parameter.is_lazy(parameter):
        return []
    layouts = {
        child.label: structure.layout(child.node) for child in structure.children(state) if child.label != "step"
    }
    shapes = {key: layout[1] for key, layout in layouts.items() if layout and key in ELEMENTWISE}
    odd = {key: shape for key, shape in shapes.items() if shape != parameter.shape}
    if optimizer.has_torchs_step:
        return list(odd.items())
    # Others use these names for projected, factored and flattened state too.
    is_like_torchs = len(odd) == len(layouts)
    return [
        (key, shape) for key, shape in odd.items() if is_like_torchs and math.prod(shape) not in (1, parameter.numel())
    ]


def indivisible(
    optimizer: OptimizerView, parameter: Tensor, structure: Structure, state: Node
) -> list[tuple[str, Sequence[int]]]:
    """What of it cannot be cut into the optimizer's flat shards."""
    if optimizer.flat is None or not optimizer.flat.cuts_parameters:
        return []
    layouts = ((child.label, structure.layout(child.node)) for child in structure.children(state))
    shapes = [(key, layout[1]) for key, layout in layouts if layout]
    return [(key, shape) for key, shape in shapes if shape != parameter.shape and math.prod(shape) != 1]

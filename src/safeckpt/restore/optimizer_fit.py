"""What a checkpoint says of an optimizer, and whether that can be the target's as far as settings and shapes show."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from safeckpt.core.parallel.optimizers import OptimizerView
from safeckpt.errors import MismatchError, damaged
from safeckpt.format.structure import Structure
from safeckpt.format.tree import TRAINABLE, UNNAMED, Node, tag_of
from safeckpt.tensorio.read.checkpoint import Checkpoint


class Recorded(NamedTuple):
    name: tuple[str, str] | None = None
    """Its module's path, and its name within that."""
    is_trainable: bool = False
    values: Node = None
    """For one that is outside every module."""


def recorded_parameters(checkpoint: Checkpoint, optimizer: Node) -> list[Recorded]:
    """Empty unless it is an `optimizer` node."""
    if tag_of(node := checkpoint.structure.resolve(optimizer)) != "optimizer":
        return []

    def parsed(item: Node) -> Recorded | None:
        if tag_of(item) in ("tuple", TRAINABLE) and _are_strings(item[1:], 2):
            return Recorded((item[1], item[2]), item[0] == TRAINABLE)
        if tag_of(item) == UNNAMED and len(item) == 2:
            return Recorded(values=item[1])
        return Recorded() if item is None else None

    recorded = [parsed(item) for item in node[1][1:]] if tag_of(node[1]) == "list" else [None]
    if None in recorded:
        raise damaged(checkpoint.name, "an optimizer's list of names is not valid.")
    return [each for each in recorded if each is not None]


def own_names(groups: Sequence[Mapping[str, Any]]) -> list[str]:
    """The `param_names`. Empty unless every group has one for each parameter, as an edited one may not."""
    is_named = all(_are_strings(group.get("param_names"), len(group["params"])) for group in groups)
    return [name for group in groups for name in group["param_names"]] if is_named else []


def check_groups(checkpoint: Checkpoint, groups: Any, path: str) -> None:
    try:
        hash(tuple(tuple(group["params"][:]) for group in groups))
        is_usual = isinstance(groups, (list, tuple)) and all(isinstance(group, dict) for group in groups)
    except (TypeError, LookupError):
        is_usual = False
    if not is_usual:
        raise MismatchError(
            f"the param_groups of {path or 'the optimizer'!r} are not in torch's form. "
            "Read them with load, and pass them to the optimizer's own load_state_dict.",
            path=checkpoint.name,
        )


def _are_strings(values: object, count: int) -> bool:
    return isinstance(values, (list, tuple)) and len(values) == count and all(type(each) is str for each in values)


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
    lacking, extra = (sorted(_TELLING.intersection(a).difference(b)) for a, b in ((own, saved), (saved, own)))
    if changes_engine and not saved.get("amsgrad") and not own.get("amsgrad"):  # DeepSpeed's Adam lacks it
        lacking, extra = ([key for key in keys if key != "amsgrad"] for keys in (lacking, extra))
    if not lacking and not optimizer.has_torchs_step:  # its steps, or a scheduler, may add settings
        extra = []
    decay = "decoupled_weight_decay"
    if saved.get("weight_decay") and decay in saved and decay in own and saved[decay] != own[decay]:
        extra.append(f"{decay}={saved[decay]}")
    return lacking, extra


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

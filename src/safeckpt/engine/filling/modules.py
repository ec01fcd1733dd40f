"""Choosing how a module's saved state is to be read: as it is, as an adapter, or through transformers."""

import logging
from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor, nn

from safeckpt.core import internals
from safeckpt.core.flatten import flatten
from safeckpt.core.wrappers import unwrap
from safeckpt.engine.checkpoint import Checkpoint
from safeckpt.engine.filling.adapters import plan_adapters
from safeckpt.engine.filling.keys import common_prefix
from safeckpt.engine.filling.locating import Spot, dicts_from, locate
from safeckpt.engine.filling.plan import Plan, called
from safeckpt.engine.filling.weights import Filling, Weights
from safeckpt.engine.in_memory import MemoryPart
from safeckpt.engine.materialize import build
from safeckpt.engine.pretrained import adapters, conversion
from safeckpt.errors import CheckpointError, UnsupportedValueError, some_of
from safeckpt.format.structure import joined
from safeckpt.format.tree import Node

logger = logging.getLogger("safeckpt")


def plan_tensors(plan: Plan, tensors: Mapping[str, Tensor], start: Spot, path: str) -> None:
    _refuse_partitioned(tensors, path)
    weights = Weights(None, tensors)
    Filling(weights, plan.checkpoint, _spot(plan.checkpoint, weights, start)).add_to(plan, path)


def plan_module(plan: Plan, module: nn.Module, start: Spot, path: str) -> Spot:
    """Returns where its state was found."""
    checkpoint, model = plan.checkpoint, unwrap(module)
    _refuse_engines(module, path)
    _refuse_partitioned(dict(model.named_parameters()), path)
    weights = Weights(model, model.state_dict())
    spot = _spot(checkpoint, weights, start)
    if adapters.has_adapters(model) and plan_adapters(plan, weights, spot, path):
        return spot
    filling = Filling(weights, checkpoint, spot)
    if weights.is_pretrained and vars(model).get("hf_quantizer") is None:
        filling = _best_reading(plan, weights, filling, spot)
    if filling.other_heads:
        unused = some_of(filling.other_heads)
        logger.warning("%s: %s has no place for %s.", checkpoint.name, type(model).__name__, unused)
    filling.add_to(plan, path)
    return spot


def _spot(checkpoint: Checkpoint, weights: Weights, start: Spot) -> Spot:
    structure = checkpoint.structure

    def tensor_count(spot: Spot) -> int:
        return sum(structure.is_tensor(child.node) for child in structure.children(spot.node))

    candidates = list(dicts_from(structure, start))
    found = None
    if len(candidates) > 1:
        # Lightning keeps the weights under a prefix, and an average of them may lie beside without one.
        prefixed = [
            Spot(structure.within(spot.node, prefix), joined(spot.path, prefix))
            for spot in candidates
            if (prefix := common_prefix(list(structure.by_label(spot.node)), list(weights.expected)))
        ]
        found = locate(checkpoint, start, partial(weights.fit, checkpoint), rivals=prefixed)
    # Where no key matches, the likeliest weights still serve to explain why.
    return found or max(candidates, key=tensor_count, default=start)


def _refuse_engines(module: nn.Module, path: str) -> None:
    for inner in module.modules():
        is_engine = internals.is_instance(inner, *internals.DEEPSPEED_ENGINE)
        optimizer = vars(inner).get("optimizer") if is_engine else None
        has_masters = optimizer is not None and not isinstance(optimizer, torch.optim.Optimizer)
        if has_masters or internals.is_instance(inner, *internals.FSDP):
            raise _partitioned(path, f"a {type(inner).__name__} keeps its own copy of the weights, in parts")


def _refuse_partitioned(tensors: Mapping[str, Tensor], path: str) -> None:
    for name, tensor in tensors.items():
        is_piece = internals.is_instance(tensor, *internals.DTENSOR) or internals.is_fsdp_piece(tensor)
        if is_piece or internals.is_zero3_placeholder(tensor):
            raise _partitioned(joined(path, name), "this rank holds only a part of it")


def _partitioned(path: str, why: str) -> UnsupportedValueError:
    return UnsupportedValueError(
        f"Cannot load into {called(path)}: {why}. Load into the model before FSDP or DeepSpeed wraps it."
    )


def _best_reading(plan: Plan, weights: Weights, direct: Filling, spot: Spot) -> Filling:
    """transformers may know how the file's keys became the model's. If it does no better, `direct` stands."""

    def gaps(filling: Filling) -> int:
        return len(filling.missing) + len(filling.unfilled_meta)

    best = direct
    if (direct.missing and direct.unexpected) or direct.unfilled_meta:
        best = min(best, _through_transformers(plan, weights, direct, spot, {}), key=gaps)
    if best.missing and direct.other_heads:  # one of them may be this model's own, under an older name
        best = min(best, _through_transformers(plan, weights, direct, spot, direct.other_heads), key=gaps)
    return best


def _through_transformers(
    plan: Plan, weights: Weights, direct: Filling, spot: Spot, heads: Mapping[str, Node]
) -> Filling:
    checkpoint, nodes = plan.checkpoint, {**direct.saved, **heads}
    saved = build(checkpoint, {name: node for name, node in nodes.items() if checkpoint.structure.is_tensor(node)})
    try:
        state, computed = conversion.converted(weights.model, saved)
    except (CheckpointError, MemoryError):
        raise
    except Exception as error:  # the differences found without it stand, and are reported with this
        plan.hints.append(f"transformers could not convert the checkpoint's keys: {error!r}.")
        return direct
    flat = flatten(state, unpickled={})
    converted = Checkpoint(checkpoint.name, checkpoint.format, [MemoryPart(checkpoint.name, flat)], lambda _: flat.tree)
    filling = Filling(weights, converted, Spot(converted.root, spot.path), computed)
    filling.ignored += [name for name in direct.ignored if name not in heads]
    filling.other_heads |= {name: node for name, node in direct.other_heads.items() if name not in heads}
    return filling

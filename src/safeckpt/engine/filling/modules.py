"""Choosing how a module's saved state is to be read: as it is, as an adapter, or through transformers."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from safeckpt.core import internals
from safeckpt.core.flatten import flatten
from safeckpt.core.wrappers import unwrap
from safeckpt.engine.checkpoint import Checkpoint
from safeckpt.engine.filling.fit import misfit
from safeckpt.engine.filling.locating import Spot, dicts_from, locate
from safeckpt.engine.filling.plan import Plan
from safeckpt.engine.filling.weights import Filling, Weights
from safeckpt.engine.in_memory import MemoryPart
from safeckpt.engine.materialize import build
from safeckpt.engine.pretrained import adapters, conversion
from safeckpt.errors import CheckpointError, UnsupportedValueError
from safeckpt.format.structure import joined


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
    if adapters.has_adapters(model) and _plan_adapter(plan, weights, spot, path):
        return spot
    filling = Filling(weights, checkpoint, spot)
    if weights.is_pretrained and ((filling.missing and filling.unexpected) or filling.unfilled_meta):
        filling = _through_transformers(plan, weights, filling, spot)
    filling.add_to(plan, path)
    return spot


def _spot(checkpoint: Checkpoint, weights: Weights, start: Spot) -> Spot:
    structure = checkpoint.structure

    def tensor_count(spot: Spot) -> int:
        return sum(structure.is_tensor(child.node) for child in structure.children(spot.node))

    candidates = list(dicts_from(structure, start))
    found = locate(checkpoint, start, partial(weights.fit, checkpoint)) if len(candidates) > 1 else None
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
        f"Cannot load into {path or 'the target'!r}: {why}. Load into the model before FSDP or DeepSpeed wraps it."
    )


def _through_transformers(plan: Plan, weights: Weights, direct: Filling, spot: Spot) -> Filling:
    """transformers may know how the file's keys became the model's. If it does no better, `direct` stands."""
    structure = plan.checkpoint.structure
    if "hf_quantizer" in vars(weights.model) and vars(weights.model)["hf_quantizer"] is not None:
        return direct
    saved = build(plan.checkpoint, {name: node for name, node in direct.saved.items() if structure.is_tensor(node)})
    try:
        state, computed = conversion.converted(weights.model, saved)
    except (CheckpointError, MemoryError):
        raise
    except Exception as error:  # the differences found without it stand, and are reported with this
        plan.hints.append(f"transformers could not convert the checkpoint's keys: {error!r}.")
        return direct
    flat = flatten(state, unpickled={})
    part = MemoryPart(plan.checkpoint.name, flat)
    converted = Checkpoint(plan.checkpoint.name, plan.checkpoint.format, [part], lambda _: flat.tree)
    filling = Filling(weights, converted, Spot(converted.root, spot.path), computed)
    filling.ignored += direct.ignored

    def faults(candidate: Filling) -> int:
        return len(candidate.missing) + len(candidate.unfilled_meta)

    return filling if faults(filling) < faults(direct) else direct


def _plan_adapter(plan: Plan, weights: Weights, spot: Spot, path: str) -> bool:
    """False if the saved dict is not in the form of an adapter file."""
    model: Any = weights.model
    checkpoint, name = plan.checkpoint, adapters.active_adapter(model)
    saved = checkpoint.structure.by_label(spot.node)
    live = {adapters.file_key(model, key): value for key, value in weights.expected.items()}
    expected = adapters.adapter_state(model, weights.expected, name, embeddings=False)
    if all(key in live or key not in saved for key in expected):
        return False
    allowed = live | expected
    plan.report.missing.extend(joined(path, key) for key in expected if key not in saved)
    plan.report.unexpected.extend(joined(path, key) for key in saved if key not in allowed)
    known = {key: node for key, node in saved.items() if key in allowed}
    for key, node in known.items():
        if isinstance(allowed[key], Tensor) and (reason := misfit(checkpoint, node, allowed[key])):
            plan.problems.append(f"{joined(path, key)!r} {reason}.")
        elif isinstance(allowed[key], Tensor) and allowed[key].is_meta:
            plan.problems.append(f"{joined(path, key)!r} is on the meta device. Load the base model first.")
    values = build(checkpoint, known)
    plan.completions.append(lambda: adapters.load_adapter(model, values))
    return True

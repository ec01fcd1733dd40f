"""Choosing how a module's saved state is to be read: as it is, as an adapter, or through transformers."""

from collections.abc import Callable, Mapping
from functools import partial

from torch import Tensor, nn

from safeckpt.core.flatten import flatten
from safeckpt.core.parallel.modules import StandIns, for_loading, plain_model, tensor_for_loading
from safeckpt.errors import CheckpointError, some_of
from safeckpt.format.structure import joined
from safeckpt.format.tree import Node
from safeckpt.pretrained import adapters, conversion
from safeckpt.restore.adapters import changed_beside, plan_adapters
from safeckpt.restore.keys import common_prefix
from safeckpt.restore.locating import Subtree, dicts_from, locate
from safeckpt.restore.masters import with_masters
from safeckpt.restore.plan import Plan, loading_into
from safeckpt.restore.weights import Weights, WeightsLoad
from safeckpt.runtime.log import logger
from safeckpt.tensorio.read.checkpoint import Checkpoint
from safeckpt.tensorio.read.in_memory import as_checkpoint
from safeckpt.tensorio.read.materialize import build


def plan_tensors(plan: Plan, tensors: Mapping[str, Tensor], start: Subtree, path: str) -> None:
    weights = _bare_weights(plan, tensors, path)
    WeightsLoad(weights, plan.checkpoint, _subtree(plan.checkpoint, weights, start)).add_to(plan, path)


def _bare_weights(plan: Plan, tensors: Mapping[str, Tensor], path: str) -> Weights:
    targets = {}
    for name, tensor in tensors.items():
        with loading_into(joined(path, name)):
            targets[name] = tensor_for_loading(tensor, plan.stand_ins)
    return Weights(None, targets, lambda: targets)


def plan_module(plan: Plan, module: nn.Module, start: Subtree, path: str) -> Subtree:
    """Returns where its state was found."""
    with loading_into(path):
        checkpoint, model = plan.checkpoint, for_loading(module, plan.stand_ins)
    weights = Weights(
        model, model.state_dict(), lambda: (module if model is module else plain_model(module)).state_dict()
    )
    subtree = _subtree(checkpoint, weights, start)
    if plan.prefers_masters:
        subtree = with_masters(
            checkpoint, subtree, lambda key: key in weights.live and weights.live[key].element_size() > 2
        )
    if adapters.has_adapters(model) and _plan_with_adapters(plan, weights, subtree, path):
        return subtree
    load = WeightsLoad(weights, checkpoint, subtree)
    if weights.is_pretrained and vars(model).get("hf_quantizer") is None:
        load = _best_reading(plan, weights, load, subtree)
    if unused := [name for name in load.other_heads if name not in plan.names_in_stages.get(path, ())]:
        logger.warning("%s: %s has no place for %s.", checkpoint.name, type(model).__name__, some_of(unused))
    load.add_to(plan, path)
    return subtree


def _plan_with_adapters(plan: Plan, weights: Weights, subtree: Subtree, path: str) -> bool:
    """An adapter's file is for inference. A training checkpoint has the live tensors that it lacks or alters, too."""
    source, node = changed_beside(plan, subtree)
    changed = source.structure.by_label(node)
    if not plan_adapters(plan, weights, subtree, path, changed):
        return _plan_without_base(plan, weights, subtree, path)
    if changed:
        tensors = {name: tensor for name, tensor in weights.live.items() if name in changed}
        WeightsLoad(_bare_weights(plan, tensors, path), source, Subtree(node, subtree.path)).add_to(plan, path)
    return True


def _plan_without_base(plan: Plan, weights: Weights, subtree: Subtree, path: str) -> bool:
    """DeepSpeed can leave out the frozen parameters. The others keep the live model's keys."""
    saved = plan.checkpoint.structure.by_label(subtree.node)
    assert weights.model is not None
    base = adapters.frozen_base_keys(weights.model)
    is_trained_only = bool(base and saved) and saved.keys() <= weights.live.keys() - base
    if not is_trained_only or plan.checkpoint.format == "safeckpt":
        return False
    rest = {k: v for k, v in weights.live.items() if k in weights.expected and k not in base}
    WeightsLoad(_bare_weights(plan, rest, path), plan.checkpoint, subtree).add_to(plan, path)
    return True


def fit_of(module: nn.Module) -> Callable[[Checkpoint], tuple[int, int]]:
    """Tells how well the best dict of a checkpoint fits the module."""
    with loading_into(""):
        model = for_loading(module, StandIns())
    weights = Weights(model, model.state_dict(), model.state_dict)

    def best(checkpoint: Checkpoint) -> tuple[int, int]:
        subtrees = dicts_from(checkpoint.structure, Subtree(checkpoint.root, ""))
        return max((weights.fit(checkpoint, subtree.node) for subtree in subtrees), default=(0, 0))

    return best


def _subtree(checkpoint: Checkpoint, weights: Weights, start: Subtree) -> Subtree:
    structure = checkpoint.structure

    def tensor_count(subtree: Subtree) -> int:
        return sum(structure.is_tensor(child.node) for child in structure.children(subtree.node))

    candidates = list(dicts_from(structure, start))
    found = None
    if len(candidates) > 1:
        # Lightning keeps the weights under a prefix, and an average of them may lie beside without one.
        prefixed = [
            Subtree(structure.within(subtree.node, prefix), joined(subtree.path, prefix))
            for subtree in candidates
            if (prefix := common_prefix(list(structure.by_label(subtree.node)), list(weights.expected)))
        ]
        found = locate(checkpoint, start, partial(weights.fit, checkpoint), rivals=prefixed)
    # Where no key matches, the likeliest weights still serve to explain why.
    return found or max(candidates, key=tensor_count, default=start)


def _best_reading(plan: Plan, weights: Weights, direct: WeightsLoad, subtree: Subtree) -> WeightsLoad:
    """transformers may know how the file's keys became the model's. If it does no better, `direct` stands."""

    def gaps(load: WeightsLoad) -> int:
        return len(load.missing) + len(load.unfilled_meta)

    best = direct
    if (direct.missing and direct.unexpected) or direct.unfilled_meta:
        best = min(best, _through_transformers(plan, weights, direct, subtree, {}), key=gaps)
    if best.missing and direct.other_heads:  # one of them may be this model's own, under an older name
        best = min(best, _through_transformers(plan, weights, direct, subtree, direct.other_heads), key=gaps)
    return best


def _through_transformers(
    plan: Plan, weights: Weights, direct: WeightsLoad, subtree: Subtree, heads: Mapping[str, Node]
) -> WeightsLoad:
    checkpoint, nodes = plan.checkpoint, {**direct.saved, **heads}
    saved = build(checkpoint, {name: node for name, node in nodes.items() if checkpoint.structure.is_tensor(node)})
    try:
        state, computed = conversion.converted(weights.model, saved)
    except (CheckpointError, MemoryError):
        raise
    except Exception as error:  # the differences found without it stand, and are reported with this
        plan.hints.append(f"transformers could not convert the checkpoint's keys: {error!r}.")
        return direct
    converted = as_checkpoint(checkpoint.name, checkpoint.format, flatten(state, unpickled={}))
    load = WeightsLoad(weights, converted, Subtree(converted.root, subtree.path), computed)
    load.ignored += [name for name in direct.ignored if name not in heads]
    load.other_heads |= {name: node for name, node in direct.other_heads.items() if name not in heads}
    return load

"""Weights at full precision, from the fp32 copy that a ZeRO optimizer keeps of 16-bit ones."""

from collections.abc import Callable

from safeckpt.core.parallel.zero import MASTERS
from safeckpt.errors import some_of
from safeckpt.format.tree import MAPPINGS, Node, tag_of
from safeckpt.restore.locating import Subtree, dicts_from
from safeckpt.restore.optimizer_fit import recorded_parameters
from safeckpt.runtime.log import logger
from safeckpt.tensorio.read.checkpoint import Checkpoint


def with_masters(checkpoint: Checkpoint, weights: Subtree, wanted: Callable[[str], bool]) -> Subtree:
    """The saved state dict, with masters under those keys that have one and are `wanted`."""
    structure = checkpoint.structure
    masters, children = _masters_by_name(checkpoint, weights.path), structure.children(weights.node)
    masters |= {name: masters[first] for name, first in checkpoint.master_names.items() if first in masters}
    # Tied names have one node, and their parameter goes by the first.
    by_node = {repr(structure.data(c.node)): masters[c.label] for c in children if c.label in masters}
    used = {id(masters[child.label]) for child in children if child.label in masters}
    unused = [name for name, node in masters.items() if id(node) not in used]
    if unused and checkpoint.master_names and any(wanted(child.label) for child in children):
        logger.warning(
            "%s: its file of weights has other keys for %s, so those come in 16 bits. For their fp32 masters, use "
            "export, or pass DeepSpeed's own folder within it.",
            checkpoint.name,
            some_of(unused, 3),
        )
    if not by_node:
        return weights
    mapping = structure.resolve(weights.node)
    replaced = mapping[: MAPPINGS[mapping[0]]]
    for child in children:
        master = by_node.get(repr(structure.data(child.node))) if wanted(child.label) else None
        replaced += [child.key, master or child.node]
    return Subtree(replaced, weights.path)


def _masters_by_name(checkpoint: Checkpoint, owner: str) -> dict[str, Node]:
    structure, found = checkpoint.structure, {}
    for subtree in dicts_from(structure, Subtree(checkpoint.root, "")):
        node = structure.resolve(subtree.node)
        if tag_of(node) == "optimizer" and (masters := structure.by_label(structure.by_label(node).get(MASTERS))):
            if not checkpoint.refused.keys().isdisjoint(structure.entries_under(masters.values())):
                logger.warning("%s: its fp32 masters are not its weights, and are skipped.", checkpoint.name)
                continue
            for position, (name, *_) in enumerate(recorded_parameters(checkpoint, node)):
                if name and name[0] == owner and str(position) in masters:
                    found[name[1]] = masters[str(position)]
    return found

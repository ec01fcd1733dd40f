"""Safetensors files: ours, which hold a tree, and others, which hold nothing but named tensors."""

from safeckpt.format.tree import Tree, flat_tree
from safeckpt.tensorio.read.checkpoint import Checkpoint, SafetensorsPart, stored_tree
from safeckpt.tensorio.read.rank_shards import OUTLINE, refuse_skeleton


def checkpoint_of(part: SafetensorsPart) -> Checkpoint:
    if OUTLINE in part.header.own and "shard" not in part.header.own:
        return Checkpoint(part.name, "safeckpt", [part], refuse_skeleton)
    if part.header.own and "shard" not in part.header.own:
        return Checkpoint(part.name, "safeckpt", [part], stored_tree, part.header.metadata)
    indices = {entry.name: index for index, entry in enumerate(part.entries)}
    metadata = part.header.metadata
    # safetensors' save_model notes each name that it drops as `dropped: kept`.
    ties = {name: kept for name, kept in sorted(metadata.items()) if kept in indices and name not in indices}
    ties.pop("format", None)

    def make_tree(_: Checkpoint) -> Tree:
        tree = flat_tree(len(part.entries))
        for name, kept in ties.items():
            tree.root += [name, ["tensor", indices[kept]]]
        return tree

    rest = {key: value for key, value in metadata.items() if key not in ties}
    return Checkpoint(part.name, "safetensors", [part], make_tree, rest, frozenset(ties))

"""An optimizer's state as torch flattens it for torchtitan: `state.NAME.exp_avg` and `param_groups.NAME.lr`."""

from collections import defaultdict

from safeckpt.format.structure import Structure
from safeckpt.format.tree import Node

_STATE, _SETTINGS = "state.", "param_groups."


def is_flattened(structure: Structure, node: Node) -> bool:
    keys = structure.by_label(node) if structure.is_mapping(node) else {}
    return any(key.startswith(_SETTINGS) for key in keys) and all(key.startswith((_STATE, _SETTINGS)) for key in keys)


def unflattened(structure: Structure, node: Node) -> Node:
    """Keyed by names. It has no record of groups, so parameters with the same settings form one."""
    states: dict[str, list[Node]] = defaultdict(list)
    settings: dict[str, list[Node]] = defaultdict(list)
    for key, value in structure.by_label(node).items():
        name, _, last = key.partition(".")[2].rpartition(".")
        (states if key.startswith(_STATE) else settings)[name] += [last, structure.resolve(value)]
    groups: dict[str, Node] = {}
    for name, own in settings.items():
        groups.setdefault(repr(own), ["dict", *own, "params", ["list"]])[-1].append(name)
    state = ["dict", *(part for name, own in states.items() for part in (name, ["dict", *own]))]
    return ["dict", "state", state, "param_groups", ["list", *groups.values()]]

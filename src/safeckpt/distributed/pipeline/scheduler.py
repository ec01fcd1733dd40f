"""The whole model's schedulers, from those of its stages."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import chain

from safeckpt.core import internals
from safeckpt.core.capture import Leaf
from safeckpt.core.kinds.base import Refusal
from safeckpt.distributed.pipeline.forms import Form, content_of, pairs_of
from safeckpt.distributed.pipeline.optimizer import Group, Member, WholeOptimizer, paths_of
from safeckpt.format.structure import joined
from safeckpt.format.tree import MAPPINGS, Node, tag_of


def kept_for_groups(states: Sequence[Node], count: int) -> list[str]:
    """For each of an optimizer's groups, what the states of its schedulers have about it."""
    lists = [items for state in states for items in _lists_by_group(state) if len(items) == count]
    return [content_of(["list", *(items[number] for items in lists)]) for number in range(count)]


def _lists_by_group(state: Node) -> Iterator[list[Node]]:
    for key, node in pairs_of(state) if tag_of(state) in MAPPINGS else ():
        if tag_of(node) == "list" and key == internals.INNER_SCHEDULERS:
            yield from chain(*map(_lists_by_group, node[1:]))
        elif tag_of(node) == "list" and key in internals.LISTS_BY_GROUP:
            yield node[1:]


def whole_schedulers(
    path: str, states: Mapping[Member, Node], optimizers: Sequence[WholeOptimizer], leaves: list[Leaf]
) -> list[Node]:
    """`states` are those of the stages' schedulers, by their optimizers."""
    scheduled = [each for each in optimizers if each.groups_of.keys() & states.keys()]
    if len(scheduled) not in (1, len(optimizers)) or any(each.groups_of.keys() - states.keys() for each in scheduled):
        raise Refusal(
            "it schedules only some of the stages' optimizers. Put a list of all of the rank's schedulers under one key"
        ).at(path)
    return [
        Form(_joined([states[member] for member in each.groups_of], each, inner, "")).built(inner, leaves)
        for inner, each in zip(paths_of(path, len(scheduled)), scheduled, strict=True)
    ]


def _joined(nodes: list[Node], optimizer: WholeOptimizer, path: str, key: Node) -> Node:
    """Lists that have an item for each group follow the groups. All else must be the same."""
    first, are_lists = nodes[0], all(tag_of(node) == "list" for node in nodes)
    if tag_of(first) in MAPPINGS and all(tag_of(node) == first[0] and len(node) == len(first) for node in nodes):
        whole = first[: MAPPINGS[first[0]]]
        for column in zip(*map(pairs_of, nodes), strict=True):
            inner = _the_same([each for each, _ in column], path)
            whole += (inner, _joined([each for _, each in column], optimizer, joined(path, str(inner)), inner))
        return whole
    if are_lists and key == internals.INNER_SCHEDULERS and len(set(map(len, nodes))) == 1:
        columns = enumerate(zip(*(node[1:] for node in nodes), strict=True))
        return ["list", *(_joined(list(column), optimizer, f"{path}.{n}", "") for n, column in columns)]
    groups: list[list[Group | None]] = list(optimizer.groups_of.values())
    # A list that is the same in every stage may be as long as its groups by chance, as one of milestones is.
    may_be_by_group = key in internals.LISTS_BY_GROUP or len(set(map(content_of, nodes))) > 1
    if are_lists and may_be_by_group and [len(node) - 1 for node in nodes] == list(map(len, groups)):
        items = list(zip(chain(*groups), chain(*(node[1:] for node in nodes)), strict=True))
        return ["list", *(_the_same([item for own, item in items if own is each], path) for each in optimizer.groups)]
    return _the_same(nodes, path)


def _the_same(nodes: list[Node], path: str) -> Node:
    if len(contents := list(dict.fromkeys(map(content_of, nodes)))) > 1:
        raise Refusal(
            f"it is {contents[0]:.40} for one stage and {contents[1]:.40} for another, and the whole model has one "
            "scheduler. Build it alike for every stage, and step it on every rank, with the same metric if it takes one"
        ).at(path)
    return nodes[0]

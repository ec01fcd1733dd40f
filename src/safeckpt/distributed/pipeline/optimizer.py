"""The whole model's optimizer and scheduler, from those of its stages."""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, NamedTuple

from safeckpt.core import internals
from safeckpt.core.capture import Leaf
from safeckpt.core.kinds.base import Refusal
from safeckpt.distributed.pipeline.forms import Form, Value, content_of, pairs_of
from safeckpt.distributed.pipeline.model import Lookup
from safeckpt.format.structure import joined
from safeckpt.format.tree import MAPPINGS, Node, tag_of


@dataclass(eq=False)
class Group:
    settings: Node
    parameters: list["Parameter"] = field(default_factory=list)


class Parameter(NamedTuple):
    named: Node
    """As in an `optimizer` node."""
    label: Node
    """Its item in `param_names`."""
    state: Value
    sample: str | None
    group: Group


class WholeOptimizer:
    def __init__(self, path: str, optimizers: dict[Hashable, tuple[dict[str, Any], Lookup]]) -> None:
        self.path = path
        self._groups: list[Group] = []
        self.groups_of: dict[Hashable, list[Group | None]] = {}
        """For each stage's optimizer, where its groups have gone."""
        self.parameters: dict[tuple[str, str], Parameter] = {}
        self.repeated: list[tuple[str, Value, Value]] = []
        """As a model has them."""
        self._others: dict[str, Value] = {}
        self._join_groups({key: told["groups"] for key, (told, _) in optimizers.items()})
        found = []
        for key, (told, lookup) in optimizers.items():
            rows = [
                (row, group)
                for own, group in zip(told["groups"], self.groups_of[key], strict=True)
                for row in own["rows"]
            ]
            for (stage, named, label, number, sample), group in rows:
                assert group is not None
                found.append(Parameter(named, label, lookup(stage, number), sample, group))
            for kind in ("rest", "ownerless") if rows else ():
                value = lookup(found[-1].state.stage, told[kind])
                if (first := self._others.setdefault(kind, value)) is not value:
                    self.repeated.append(("what belongs to no parameter", first, value))
        for each in sorted(found, key=lambda each: each.state.stage):
            self._add(each)

    def _join_groups(self, told: dict[Hashable, list[dict[str, Any]]]) -> None:
        """Groups with the same settings become one. An empty one stays only if all the stages have the same groups."""
        contents = {key: [content_of(group["settings"]) for group in groups] for key, groups in told.items()}
        are_alike = len(set(map(tuple, contents.values()))) == 1
        known: dict[tuple[str, int], Group] = {}
        for key, groups in told.items():
            seen, own = Counter[str](), list[Group | None]()
            for group, content in zip(groups, contents[key], strict=True):
                is_kept = are_alike or bool(group["rows"])
                own.append(known.setdefault((content, seen[content]), Group(group["settings"])) if is_kept else None)
                seen[content] += 1
            at = len(self._groups)
            for each in filter(None, reversed(own)):  # a new one goes before those that follow it in its stage
                if each in self._groups:
                    at = self._groups.index(each)
                else:
                    self._groups.insert(at, each)
            self.groups_of[key] = own

    def _add(self, parameter: Parameter) -> None:
        name = parameter.named[1], parameter.named[2]
        if (first := self.parameters.setdefault(name, parameter)) is parameter:
            parameter.group.parameters.append(parameter)
        elif first.group is parameter.group:
            self.repeated.append((f"the state of {joined(*name)}", first.state, parameter.state))
        else:
            raise Refusal(
                f"stages {first.state.stage} and {parameter.state.stage} both step {joined(*name)!r}, in groups with "
                "different settings. Give it the same in both"
            ).at(self.path)

    def drop(self, name: tuple[str, str]) -> None:
        """For a second name of a weight, which one process would step once."""
        parameter = self.parameters.pop(name)
        parameter.group.parameters = [each for each in parameter.group.parameters if each is not parameter]

    def built(self) -> tuple[Node, list[Leaf]]:
        leaves: list[Leaf] = []
        names, states, groups = (list[Node]([tag]) for tag in ("list", "dict", "list"))
        prefix = joined(self.path, "state")
        for number, group in enumerate(self._groups):
            first = len(names) - 1
            for position, each in enumerate(group.parameters, first):
                names.append(each.named)
                if (state := each.state.built(f"{prefix}.{position}", leaves)) is not None:
                    states += (position, state)
            lists = {
                "params": ["list", *range(first, len(names) - 1)],
                "param_names": ["list", *(each.label for each in group.parameters)],
            }
            settings = Form(group.settings).built(joined(self.path, f"param_groups.{number}"), leaves)
            groups.append(["dict", *chain(*((key, lists.get(key, node)) for key, node in pairs_of(settings)))])
        rest, ownerless = (
            self._others[kind].built(path, leaves)[1:] if self._others else list[Node]()
            for kind, path in (("rest", self.path), ("ownerless", prefix))
        )
        return ["optimizer", names, "state", states + ownerless, "param_groups", groups, *rest], leaves

    def scheduler(self, path: str, states: dict[Hashable, Node]) -> tuple[Node, list[Leaf]]:
        """`states` are those of the stages' schedulers, by their optimizers."""
        if states.keys() != self.groups_of.keys():
            raise Refusal(
                f"it schedules only some of the optimizers in {self.path!r}. Put a list of all of the rank's "
                "schedulers under one key"
            ).at(path)
        leaves: list[Leaf] = []
        groups = [self.groups_of[key] for key in states]
        return Form(self._joined(list(states.values()), groups, path, "")).built(path, leaves), leaves

    def _joined(self, nodes: list[Node], groups: Sequence[list[Group | None]], path: str, key: Node) -> Node:
        """Lists that have an item for each group follow the groups. All else must be the same."""
        first, are_lists = nodes[0], all(tag_of(node) == "list" for node in nodes)
        if tag_of(first) in MAPPINGS and all(tag_of(node) == first[0] and len(node) == len(first) for node in nodes):
            whole = first[: MAPPINGS[first[0]]]
            for column in zip(*map(pairs_of, nodes), strict=True):
                inner = _the_same([each for each, _ in column], path)
                whole += (inner, self._joined([each for _, each in column], groups, joined(path, str(inner)), inner))
            return whole
        if are_lists and key == internals.INNER_SCHEDULERS and len(set(map(len, nodes))) == 1:
            columns = enumerate(zip(*(node[1:] for node in nodes), strict=True))
            return ["list", *(self._joined(list(column), groups, f"{path}.{n}", "") for n, column in columns)]
        if are_lists and key != internals.MILESTONES and [len(node) - 1 for node in nodes] == list(map(len, groups)):
            items = list(zip(chain(*groups), chain(*(node[1:] for node in nodes)), strict=True))
            return ["list", *(_the_same([item for own, item in items if own is each], path) for each in self._groups)]
        return _the_same(nodes, path)


def _the_same(nodes: list[Node], path: str) -> Node:
    if len(contents := list(dict.fromkeys(map(content_of, nodes)))) > 1:
        raise Refusal(
            f"it is {contents[0]:.40} for one stage and {contents[1]:.40} for another, and the whole model has one "
            "scheduler. Build it alike for every stage, and step it on every rank, with the same metric if it takes one"
        ).at(path)
    return nodes[0]

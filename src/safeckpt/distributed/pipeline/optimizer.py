"""The whole model's optimizers, from those of its stages."""

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, NamedTuple, TypeAlias, TypeVar

from safeckpt.core.capture import Leaf
from safeckpt.core.kinds.base import Refusal
from safeckpt.distributed.pipeline.forms import Form, Value, content_of, pairs_of
from safeckpt.distributed.pipeline.model import Lookup
from safeckpt.format.structure import joined
from safeckpt.format.tree import Node

T = TypeVar("T")

Member: TypeAlias = tuple[str, int]
"""One stage's optimizer: the stages of its rank, and its position in their list."""
_Told: TypeAlias = Mapping[Member, tuple[dict[str, Any], Lookup]]
_Schedules: TypeAlias = Mapping[Member, Sequence[str]]
"""For each group, what its schedulers keep about it."""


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


def whole_optimizers(path: str, members: _Told, schedules: _Schedules) -> list["WholeOptimizer"]:
    """Each stage's first optimizer of a class becomes one, and so does each stage's second."""
    seen, kinds = Counter[Hashable](), dict[str, dict[Member, tuple[str, int]]]()
    for member, (told, _) in members.items():
        if stages := [row[0] for group in told["groups"] for row in group["rows"]]:
            kinds.setdefault(member[0], {})[member] = told["class"], seen[told["class"], max(stages)]
            seen[told["class"], max(stages)] += 1
    chosen = [
        {member: members[member] for own in kinds.values() for member in own if own[member] == kind}
        for kind in _in_one_order(list(own.values()) for own in kinds.values())
    ] or [dict(members)]
    return [
        WholeOptimizer(inner, each, schedules) for inner, each in zip(paths_of(path, len(chosen)), chosen, strict=True)
    ]


def paths_of(path: str, count: int) -> list[str]:
    """Several stand in a list, and one by itself."""
    return [joined(path, str(number)) for number in range(count)] if count > 1 else [path]


def _in_one_order(orders: Iterable[Sequence[T]]) -> list[T]:
    """What is new in a later one goes before that which follows it there."""
    whole: list[T] = []
    for order in orders:
        at = len(whole)
        for each in reversed(order):
            if each in whole:
                at = whole.index(each)
            else:
                whole.insert(at, each)
    return whole


class WholeOptimizer:
    def __init__(self, path: str, members: _Told, schedules: _Schedules) -> None:
        self.path = path
        self.groups_of = _joined_groups({member: told["groups"] for member, (told, _) in members.items()}, schedules)
        """For each stage's optimizer, where its groups have gone."""
        self.groups = _in_one_order(list(filter(None, own)) for own in self.groups_of.values())
        self.parameters: dict[tuple[str, str], Parameter] = {}
        self.repeated: list[tuple[str, Value, Value]] = []
        """As a model has them."""
        self._others: dict[str, Value] = {}
        found: list[Parameter] = []
        for member, (told, lookup) in members.items():
            found += (own := list(_parameters_in(told, self.groups_of[member], lookup)))
            for kind in ("rest", "ownerless") if own else ():
                value = lookup(own[-1].state.stage, told[kind])
                if (first := self._others.setdefault(kind, value)) is not value:
                    self.repeated.append(("what belongs to no parameter", first, value))
        for each in sorted(found, key=lambda each: each.state.stage):
            self._add(each)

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

    def built(self, leaves: list[Leaf]) -> Node:
        names, states, groups = (list[Node]([tag]) for tag in ("list", "dict", "list"))
        prefix = joined(self.path, "state")
        for number, group in enumerate(self.groups):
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
        return ["optimizer", names, "state", states + ownerless, "param_groups", groups, *rest]


def _joined_groups(
    told: Mapping[Member, list[dict[str, Any]]], schedules: _Schedules
) -> dict[Member, list[Group | None]]:
    """Groups with the same settings become one. An empty one stays only if all the stages have the same groups."""
    contents = {
        member: tuple(content_of(group["settings"]) + schedules[member][n] for n, group in enumerate(groups))
        for member, groups in told.items()
    }
    are_alike = len(set(contents.values())) == 1
    known: dict[tuple[str, int], Group] = {}
    places: dict[Member, list[Group | None]] = {member: [] for member in told}
    for member, groups in told.items():
        seen = Counter[str]()
        for group, content in zip(groups, contents[member], strict=True):
            whole = known.setdefault((content, seen[content]), Group(group["settings"]))
            places[member].append(whole if are_alike or group["rows"] else None)
            seen[content] += 1
    return places


def _parameters_in(told: dict[str, Any], groups: list[Group | None], lookup: Lookup) -> Iterable[Parameter]:
    for own, group in zip(told["groups"], groups, strict=True):
        if group is not None:
            for stage, named, label, number, sample in own["rows"]:
                yield Parameter(named, label, lookup(stage, number), sample, group)

"""Dividing saved optimizers among the target's by their parameters' names, where either side is a pipeline."""

from collections import defaultdict
from collections.abc import Collection
from itertools import chain
from typing import Any, NamedTuple, TypeAlias

from safeckpt.core.parallel.optimizers import OptimizerView, bare, parameters_of
from safeckpt.core.parameter_names import names_by_parameter
from safeckpt.core.tensors.sharded import identity_of
from safeckpt.errors import some_of
from safeckpt.format.structure import joined
from safeckpt.format.tree import TRAINABLE, Node, tag_of
from safeckpt.restore.empty_groups import Regrouping
from safeckpt.restore.keys import KeyMatch
from safeckpt.restore.locating import Subtree
from safeckpt.restore.optimizer_fit import check_groups, own_names, recorded_parameters
from safeckpt.restore.optimizer_pairing import Models, spans
from safeckpt.restore.optimizers import locate_optimizer
from safeckpt.restore.plan import Plan
from safeckpt.tensorio.read.checkpoint import Checkpoint
from safeckpt.tensorio.read.materialize import build

_Name: TypeAlias = tuple[str, str]
"""A module's path in the target, and a parameter's name within that."""


class _Source:
    """One saved optimizer."""

    def __init__(self, checkpoint: Checkpoint, subtree: Subtree) -> None:
        structure, self.path = checkpoint.structure, subtree.path
        self.parts = structure.by_label(subtree.node)
        self.groups = build(checkpoint, {"": self.parts["param_groups"]})[""]
        check_groups(checkpoint, self.groups, subtree.path)
        self.keys = [key for group in self.groups for key in group["params"]]
        self.group_of = [number for number, span in enumerate(spans(self.groups)) for _ in span]
        self.settings = [
            {
                key: None if key == "params" else node
                for key, node in structure.by_label(each.node).items()
                if key != "param_names"
            }
            for each in structure.children(self.parts["param_groups"])
        ]
        recorded = recorded_parameters(checkpoint, subtree.node)
        self.recorded = recorded if len(recorded) == len(self.keys) and any(each.name for each in recorded) else []
        self.positions: dict[_Name, int] = {}
        """Under every name that the saved model has for each parameter."""
        self.taken: set[int] = set()
        states, keys = structure.children(self.parts["state"]), set(self.keys)
        self.states = {each.key: each.node for each in states if type(each.key) is not list and each.key in keys}
        self.ownerless = [(each.key, each.node) for each in states if type(each.key) is list or each.key not in keys]


class _Found(NamedTuple):
    position: int
    name: _Name


class SavedOptimizers:
    """The one optimizer, or the list of them, that is saved where the target has its own."""

    def __init__(self, plan: Plan, start: Subtree, path: str, models: Models, targets: list[OptimizerView]) -> None:
        self._plan, self._structure, self._path, self._models = plan, plan.checkpoint.structure, path, models
        self._own_names = names_by_parameter((owner, model) for owner, (model, _) in models.items())
        self._chosen: dict[int, _Source] = {}
        subtrees = self._items_of(start)
        if not subtrees or not all(self._structure.is_optimizer_state(each.node) for each in subtrees):
            subtrees = list(filter(None, [locate_optimizer(plan.checkpoint, start)]))
        self._sources = [_Source(plan.checkpoint, each) for each in subtrees]
        plan.left_to_other_stages |= self._structure.entries_under(each.node for each in subtrees)
        if not self._sources:
            plan.problems.append(f"The checkpoint has no optimizer state for {path!r}.")
        else:
            self._find_places(targets)

    def _items_of(self, subtree: Subtree) -> list[Subtree]:
        is_list = tag_of(self._structure.resolve(subtree.node)) in ("list", "tuple")
        children = self._structure.children(subtree.node) if is_list else []
        return [Subtree(each.node, joined(subtree.path, each.label)) for each in children]

    def _names_in(self, source: _Source) -> list[_Name | None]:
        owners = {subtree.path: owner for owner, (_, subtree) in self._models.items()}
        staged = next(owner for owner in (*self._plan.names_in_stages, *self._models) if owner in self._models)
        if source.recorded:
            return [each.name and (owners.get(each.name[0], staged), each.name[1]) for each in source.recorded]
        keys = source.keys if all(type(key) is str for key in source.keys) else own_names(source.groups)
        matched = KeyMatch(keys, self._plan.names_in_stages.get(staged, ()), str).names
        return [(staged, matched[key]) for key in keys]

    def _find_places(self, targets: list[OptimizerView]) -> None:
        own = (self._own_names.get(identity_of(each), ()) for target in targets for each in parameters_of(target))
        stepped = self._plan.names_in_stages.get(self._path, set()).union(name for _, name in chain(*own))
        ties = self._ties()
        for source in self._sources:
            if len(names := self._names_in(source)) < len(source.keys):
                self._sources = []
                self._plan.problems.append(
                    f"{self._path!r} was saved without its parameters' names, so it cannot be divided among stages. "
                    "Load it into the unsplit model's optimizer, and save the two in one call."
                )
                return
            source.positions = positions = {name: position for position, name in enumerate(names) if name}
            for tied in ties:
                if known := [positions[name] for name in tied if name in positions]:
                    positions |= {name: known[0] for name in tied if name not in positions}
            used = {position for (_, name), position in positions.items() if name in stepped}
            self._plan.report.unexpected.extend(
                f"{self._path}.state.{joined(*name) if name else n}" for n, name in enumerate(names) if n not in used
            )

    def _ties(self) -> list[list[_Name]]:
        names = defaultdict(list)
        for owner, (_, subtree) in self._models.items():
            for label, node in self._structure.by_label(subtree.node).items():
                if self._structure.is_tensor(node):
                    names[repr(self._structure.data(node))].append((owner, label))
        return [each for each in names.values() if len(each) > 1]

    def part_for(self, optimizer: OptimizerView) -> Subtree | None:
        """The state as that optimizer would have saved it. None if there is nothing to load."""
        if (source := self._source_of(optimizer)) is None:
            return None
        found = [self._found(source, group["params"]) for group in optimizer.param_groups]
        source.taken.update(each.position for each in chain(*found))
        names, states, groups = (list[Node]([tag]) for tag in ("list", "dict", "list"))
        origins: list[int | None] = []
        for number, members in enumerate(found):
            first = len(names) - 1
            for position, (saved, (owner, name)) in enumerate(members, first):
                is_trainable = source.recorded and source.recorded[saved].is_trainable
                names.append([TRAINABLE if is_trainable else "tuple", self._models[owner][1].path, name])
                states += (position, source.states[source.keys[saved]]) if source.keys[saved] in source.states else ()
            origins.append(origin := self._group_of(members, source, number))
            settings = source.settings[origin] | {"params": ["list", *range(first, len(names) - 1)]}
            groups.append(["dict", *chain(*settings.items())])
        self._chosen[id(bare(optimizer.optimizer))] = source
        self._plan.regroupings.append(Regrouping(len(source.settings), origins, bare(optimizer.optimizer)))
        parts = source.parts | {"state": [*states, *chain(*source.ownerless)], "param_groups": groups}
        return Subtree(["optimizer", names, *chain(*parts.items())], source.path)

    def scheduler_for(self, scheduler: Any, saved: Subtree) -> Subtree | None:
        """After `part_for` its optimizer. `saved` is one scheduler's state, or a list with one for each optimizer."""
        if (source := self._chosen.get(id(bare(scheduler.optimizer)))) is None:
            return None
        items = self._items_of(saved)
        return items[self._sources.index(source)] if len(items) == len(self._sources) else saved

    def _found(self, source: _Source, parameters: list[Any]) -> list[_Found]:
        names = (self._own_names.get(identity_of(each), ()) for each in parameters)
        firsts = (next(filter(source.positions.__contains__, each), None) for each in names)
        return [_Found(source.positions[name], name) for name in firsts if name]

    def _source_of(self, optimizer: OptimizerView) -> _Source | None:
        """The one that has most of its parameters. Where two step the same ones, they are taken in order."""
        if not (parameters := parameters_of(optimizer)):  # it takes only settings, so that its rate is the others'
            own = optimizer.param_groups[0].keys() - {"param_names"}
            return next((each for each in self._sources if each.settings[0].keys() == own), None)
        found = {source: self._found(source, parameters) for source in self._sources}

        def fit(source: _Source) -> tuple[int, int]:
            return len(found[source]), -len(source.taken.intersection(each.position for each in found[source]))

        if (best := max(found, key=fit, default=None)) is None:
            return None
        if len(found[best]) < len(parameters):
            there = [each.name for each in found[best]]
            if elsewhere := sorted({each.name for each in chain(*found.values())}.difference(there)):
                self._problem([there[0], elsewhere[0]], "one optimizer", "different ones")
                return None
        return best

    def _group_of(self, members: list[_Found], source: _Source, number: int) -> int:
        saved = {source.group_of[each.position]: each.name for each in members}
        if len(kinds := {repr(source.settings[group]): name for group, name in saved.items()}) > 1:
            self._problem(kinds.values(), "one parameter group", "groups with different settings")
        return min(saved, default=min(number, len(source.settings) - 1))

    def _problem(self, names: Collection[_Name], own: str, saved: str) -> None:
        listed = some_of([joined(*name) for name in names])
        self._plan.problems.append(f"{self._path!r} has {listed} in {own}, and the checkpoint has them in {saved}.")

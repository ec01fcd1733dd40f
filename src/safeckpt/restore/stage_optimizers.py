"""Narrowing the state of a whole model's optimizer to what the optimizer of a pipeline's stage is to load."""

from collections import defaultdict
from collections.abc import Collection
from itertools import chain
from typing import Any

from safeckpt.core.parallel.optimizers import OptimizerView, bare
from safeckpt.core.parameter_names import names_by_parameter
from safeckpt.core.tensors.sharded import identity_of
from safeckpt.errors import some_of
from safeckpt.format.structure import joined
from safeckpt.format.tree import TRAINABLE, Node
from safeckpt.restore.empty_groups import Regrouping
from safeckpt.restore.keys import KeyMatch
from safeckpt.restore.locating import Subtree
from safeckpt.restore.optimizer_fit import check_groups, own_names, recorded_parameters
from safeckpt.restore.optimizer_pairing import Models, spans
from safeckpt.restore.optimizers import locate_optimizer
from safeckpt.restore.plan import Plan
from safeckpt.tensorio.read.materialize import build


class SavedOptimizer:
    """The whole model's, from which each stage's optimizer takes its parameters by name."""

    def __init__(self, plan: Plan, start: Subtree, path: str, models: Models) -> None:
        self._plan, self._structure, self._path, self._models = plan, plan.checkpoint.structure, path, models
        self._own_names = names_by_parameter((owner, model) for owner, (model, _) in models.items())
        self._subtree = locate_optimizer(plan.checkpoint, start)
        self._positions: dict[tuple[str, str], int] = {}
        if self._subtree is None:
            plan.problems.append(f"The checkpoint has no optimizer state for {path!r}.")
            return
        self._parts = self._structure.by_label(self._subtree.node)
        groups = build(plan.checkpoint, {"": self._parts["param_groups"]})[""]
        check_groups(plan.checkpoint, groups, self._subtree.path)
        self._keys = [key for group in groups for key in group["params"]]
        self._group_of = [number for number, span in enumerate(spans(groups)) for _ in span]
        self._settings = [
            {key: node for key, node in self._structure.by_label(each.node).items() if key != "param_names"}
            for each in self._structure.children(self._parts["param_groups"])
        ]
        self._recorded = recorded_parameters(plan.checkpoint, self._subtree.node)
        self._states = self._structure.children(self._parts["state"])
        plan.left_to_other_stages |= self._structure.entries_under([self._subtree.node])
        self._find_names(groups)

    def _find_names(self, groups: list[dict[str, Any]]) -> None:
        """Under every name that the saved model has for it, as the target calls its module."""
        owners = {subtree.path: owner for owner, (_, subtree) in self._models.items()}
        staged = next(owner for owner in (*self._plan.names_in_stages, *self._models) if owner in self._models)
        if len(self._recorded) == len(self._keys) and any(each.name for each in self._recorded):
            names = [each.name and (owners.get(each.name[0], staged), each.name[1]) for each in self._recorded]
        else:
            self._recorded = []
            keys = self._keys if all(type(key) is str for key in self._keys) else own_names(groups)
            matched = KeyMatch(keys, self._plan.names_in_stages.get(staged, ()), str).names
            names = [(staged, matched[key]) for key in keys]
        if len(names) < len(self._keys):
            self._subtree = None
            self._plan.problems.append(
                f"{self._path!r} was saved without its parameters' names, so it cannot be divided among stages. Load "
                "it into the unsplit model's optimizer, and save the two in one call."
            )
            return
        self._positions = {name: position for position, name in enumerate(names) if name}
        for tied in self._ties():
            if first := next((name for name in tied if name in self._positions), None):
                self._positions = dict.fromkeys(tied, self._positions[first]) | self._positions
        stepped = self._plan.names_in_stages[self._path]
        used = {position for (_, name), position in self._positions.items() if name in stepped}
        self._plan.report.unexpected.extend(
            f"{self._path}.state.{joined(*name) if name else position}"
            for position, name in enumerate(names)
            if position not in used
        )

    def _ties(self) -> list[list[tuple[str, str]]]:
        names = defaultdict(list)
        for owner, (_, subtree) in self._models.items():
            for label, node in self._structure.by_label(subtree.node).items():
                if self._structure.is_tensor(node):
                    names[repr(self._structure.data(node))].append((owner, label))
        return [each for each in names.values() if len(each) > 1]

    def part_for(self, optimizer: OptimizerView) -> Subtree | None:
        """The state as that optimizer would have saved it."""
        if self._subtree is None:
            return None
        by_key = {child.key: child.node for child in self._states if type(child.key) is not list}
        names, states, groups = (list[Node]([tag]) for tag in ("list", "dict", "list"))
        sources: list[int | None] = []
        for number, group in enumerate(optimizer.param_groups):
            found = [each for each in map(self._find, group["params"]) if each is not None]
            first = len(names) - 1
            for position, (source, (owner, name), is_trainable) in enumerate(found, first):
                names.append([TRAINABLE if is_trainable else "tuple", self._models[owner][1].path, name])
                states += (position, by_key[self._keys[source]]) if self._keys[source] in by_key else ()
            sources.append(source := self._group_among({self._group_of[n]: name for n, name, _ in found}, number))
            settings = self._settings[source] | {"params": ["list", *range(first, len(names) - 1)]}
            groups.append(["dict", *chain(*settings.items())])
        owned = set(self._keys)
        states += chain(*((c.key, c.node) for c in self._states if type(c.key) is list or c.key not in owned))
        self._plan.regroupings.append(Regrouping(len(self._settings), sources, bare(optimizer.optimizer)))
        parts = self._parts | {"state": states, "param_groups": groups}
        return Subtree(["optimizer", names, *chain(*parts.items())], self._subtree.path)

    def _find(self, parameter: Any) -> tuple[int, tuple[str, str], bool] | None:
        """Its saved position, its name, and whether it is known to have been trainable."""
        for name in self._own_names.get(identity_of(parameter), ()):
            if (position := self._positions.get(name)) is not None:
                return position, name, bool(self._recorded) and self._recorded[position].is_trainable
        return None

    def _group_among(self, saved: dict[int, tuple[str, str]], number: int) -> int:
        """`saved` has the groups that the parameters of the target's group were in, with one name for each."""
        if len({repr(self._settings[each] | {"params": None}) for each in saved}) > 1:
            self._plan.problems.append(
                f"{self._path!r} has {_listed(saved.values())} in one parameter group, and the checkpoint has them in "
                "groups with different settings."
            )
        return min(saved, default=min(number, len(self._settings) - 1))


def _listed(names: Collection[tuple[str, str]]) -> str:
    return some_of([joined(*name) for name in names])

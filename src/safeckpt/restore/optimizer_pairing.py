"""Which saved parameter each of an optimizer's parameters is: by name where names can be had, else by position."""

import warnings
from collections.abc import Callable, Container, Hashable, Mapping, Sequence
from functools import cached_property
from typing import Any, TypeAlias

from safeckpt.core.parallel.optimizers import OptimizerView, parameters_of
from safeckpt.core.parameter_names import names_by_parameter
from safeckpt.core.tensors.sharded import identity_of
from safeckpt.errors import some_of
from safeckpt.format.structure import joined
from safeckpt.format.tree import Node
from safeckpt.restore.keys import KeyMatch
from safeckpt.restore.locating import Subtree
from safeckpt.restore.optimizer_fit import own_names, recorded_parameters
from safeckpt.restore.plan import Plan

Models: TypeAlias = Mapping[str, tuple[Any, Subtree]]
"""The target's modules and stages by path, each with the place where its state was found."""

_Identities: TypeAlias = tuple[list[str | None], list[str | None]]
"""A name or None for each saved parameter, and for each of the target's."""


def spans(groups: Sequence[Mapping[str, Any]]) -> list[range]:
    spans = [range(0)]
    for group in groups:
        spans.append(range(spans[-1].stop, spans[-1].stop + len(group["params"])))
    return spans[1:]


class Pairing:
    def __init__(
        self,
        plan: Plan,
        optimizer: OptimizerView,
        subtree: Subtree,
        saved_groups: list[dict[str, Any]],
        path: str,
        models: Models,
    ) -> None:
        self._plan = plan
        self._checkpoint = plan.checkpoint
        self._structure = plan.checkpoint.structure
        self.optimizer = optimizer
        self.subtree = subtree
        self._groups = saved_groups
        self.path = path
        self._models = models
        self._names = names_by_parameter((owner, module) for owner, (module, _) in models.items())
        self._parameters = list(map(identity_of, parameters_of(optimizer)))
        recorded = recorded_parameters(plan.checkpoint, subtree.node)
        self.recorded = recorded if len(recorded) == sum(len(group["params"]) for group in saved_groups) else []

    def has_name(self, position: int) -> bool:
        return self._parameters[position] in self._names

    def saved_dtype(self, position: int) -> str | None:
        """That of the parameter itself, if its model is being loaded too."""
        for owner, name in self._names.get(self._parameters[position], ()):
            if layout := self._structure.layout(self._saved_weights[owner].get(name)):
                return layout[0]
        return None

    @cached_property
    def _saved_weights(self) -> dict[str, dict[str, Node]]:
        return {owner: self._structure.by_label(subtree.node) for owner, (_, subtree) in self._models.items()}

    def moved(self) -> list[int]:
        """The positions of the parameters that are known to have stood elsewhere."""
        saved, own = self._recorded_identities() or ([], [])
        known = set(saved) - {None}
        return [position for position, name in enumerate(own) if name in known and name != saved[position]]

    def refuse_order(self, moved: Sequence[int]) -> None:
        self.problem(
            f"has {some_of(list(map(self.label, moved)))} in another order than when it was saved, and "
            f"{self.optimizer.name} keeps state by position. Give it its parameters in the order that it had."
        )

    def label(self, position: int) -> str:
        names = self._names.get(self._parameters[position])
        return joined(*names[0]) if names else f"parameter {position}"

    def problem(self, text: str) -> None:
        self._plan.problems.append(f"{self.path!r} {text}")

    def sources(
        self, fits: Callable[[int, int], bool], idle: tuple[Container[int], Container[int]]
    ) -> dict[int, int] | None:
        """For the position of each of the target's parameters, its position in the checkpoint.

        `fits` says whether the parameter at one position could take the saved state at another. `idle` has the
        positions, in the checkpoint and in the target, of parameters that the other side need not have.
        """
        identities = self._recorded_identities() or self._keys_as_names() or self._own_names()
        identities = identities or self._inferred_identities(fits)
        saved, own = identities or (
            [None] * sum(len(g["params"]) for g in self._groups),
            [None] * len(self._parameters),
        )
        sources: dict[int, int] = {}
        saved_spans = spans(self._groups)
        missing = set(self._plan.report.missing)
        known = {*own, *(joined(*name) for names in self._names.values() for name in names)}
        for number, (theirs, ours) in enumerate(zip(saved_spans, spans(self.optimizer.param_groups), strict=True)):
            by_identity = {saved[position]: position for position in theirs if saved[position] is not None}
            sources |= {position: by_identity[own[position]] for position in ours if own[position] in by_identity}
            nameless = [position for position in theirs if saved[position] is None]
            unmatched = [position for position in ours if position not in sources]
            # A layer that the model's own hooks have renamed was loaded, though the checkpoint lacks its name.
            if not nameless and missing.isdisjoint(own[position] for position in unmatched):
                renamed = [position for position in theirs if saved[position] not in known]
                nameless = renamed if len(renamed) == len(unmatched) and self._models else []
            # DeepSpeed takes the frozen parameters out of an optimizer.
            busy = [n for n in nameless if n not in idle[0]], [n for n in unmatched if n not in idle[1]]
            if len(nameless) != len(unmatched) and len(busy[0]) == len(busy[1]) and nameless:
                nameless, unmatched = busy
            if len(nameless) == len(unmatched):
                sources |= dict(zip(unmatched, nameless, strict=True))
            elif nameless:
                self.problem(
                    f"has {len(theirs)} parameters in group {number} in the checkpoint and {len(ours)} in the target."
                )
                return None
        used = set(sources.values())
        unused = {saved[position] for position in range(len(saved)) if position not in used and position not in idle[0]}
        for position in range(len(own)):
            if position not in sources and own[position] in unused:
                self.problem(f"has {self.label(position)!r} in another parameter group than the checkpoint does.")
                unused.discard(own[position])
            elif position not in sources and position not in idle[1]:
                self._plan.report.missing.append(f"{self.path}.state.{self.label(position)}")
        self._plan.report.unexpected.extend(sorted(f"{self.path}.state.{identity}" for identity in unused))
        if self._parameters and not sources:
            self.problem("has no parameter in common with the checkpoint, so nothing would be loaded.")
        return sources

    def _recorded_identities(self) -> _Identities | None:
        """From the names that `save` records when it is given the live model too."""
        if not self.recorded or not self._models:
            return None
        owners = {subtree.path: owner for owner, (_, subtree) in self._models.items()}
        first_names = {name: joined(*names[0]) for names in self._names.values() for name in names}
        by_name_alone: dict[str, set[str]] = {}
        for (_, name), first in first_names.items():
            by_name_alone.setdefault(name, set()).add(first)

        def identity(owner: str, name: str) -> str | None:
            if owner in owners:
                return first_names.get((owners[owner], name), joined(owners[owner], name))
            # Its module is not in the target under that path. Without a name of its own it goes by position.
            return next(iter(by_name_alone[name])) if len(by_name_alone.get(name, ())) == 1 else None

        saved = [identity(*name) if name else None for name, *_ in self.recorded]
        own = [self.label(n) if parameter in self._names else None for n, parameter in enumerate(self._parameters)]
        return saved, own

    def _keys_as_names(self) -> _Identities | None:
        """FSDP and torch.distributed.checkpoint key an optimizer's state by the parameters' names."""
        saved = [key for group in self._groups for key in group["params"]]
        if not saved or not all(type(key) is str for key in saved):
            return None
        named = [(name, n) for n, each in enumerate(self._parameters) for _, name in self._names.get(each, ())]
        firsts = {name: joined(*names[0]) for names in self._names.values() for _, name in names}
        matched = KeyMatch(saved, firsts, str).names
        if len(dict(named)) == len(named) and any(name in firsts for name in matched.values()):
            firsts |= {name: self.label(position) for name, position in named}
            own = [self.label(n) if self.has_name(n) else None for n in range(len(self._parameters))]
            return [firsts.get(matched[key], key) for key in saved], own
        if not own_names(self.optimizer.param_groups):
            advice = "Load it in one call with the model that has those names."
            # FSDP1 sorts them, whatever their order was.
            if len(saved) > 2 and all(list(each["params"]) == sorted(each["params"]) for each in self._groups):
                self.problem(f"has its state under the parameters' names. {advice}")
            else:
                self._plan.warn(f"{self.path!r} was saved with names, and is matched by position. {advice}")
        return None

    def _own_names(self) -> _Identities | None:
        """From `param_names`, which an optimizer has if it was built from `named_parameters()`."""
        saved, own = own_names(self._groups), own_names(self.optimizer.param_groups)
        saved = saved or own_names([group | {"param_names": group["params"]} for group in self._groups])
        if not saved:
            return None
        if not own and all(parameter in self._names for parameter in self._parameters):
            own = [self._names[parameter][0][1] for parameter in self._parameters]
        if len(own) != len(self._parameters) or len(set(own)) < len(own) or len(set(saved)) < len(saved):
            return None
        matched = KeyMatch(saved, set(own), str).names
        return ([matched[name] for name in saved], list(own)) if set(matched.values()) & set(own) else None

    def _inferred_identities(self, fits: Callable[[int, int], bool]) -> _Identities | None:
        """From the order of the saved model's parameters, where the optimizer simply follows the model's order."""
        own_spans = spans(self.optimizer.param_groups)
        if spans(self._groups) != own_spans:
            return None
        saved_rank = self._saved_ranks()
        own_rank = {parameter: position for position, parameter in enumerate(self._names)}
        order: list[int] = []
        for span in own_spans:
            group = [self._parameters[position] for position in span]
            ranks = [own_rank.get(parameter, -1) for parameter in group]
            follows = all(parameter in saved_rank for parameter in group) and ranks == sorted(ranks)
            order += sorted(span, key=lambda position: saved_rank[self._parameters[position]]) if follows else span
        moved = [self.label(position) for source, position in enumerate(order) if source != position]
        if not moved or not all(fits(position, source) for source, position in enumerate(order)):
            return None
        warnings.warn(
            f"{self._checkpoint.name}: {some_of(moved)} are in another order than in the saved model. The state of "
            f"{self.path!r} has no names, so it is taken to follow the saved model's order.",
            stacklevel=2,
        )
        return list(map(self.label, order)), list(map(self.label, range(len(order))))

    def _saved_ranks(self) -> dict[Hashable, tuple[int, int, int]]:
        """Where each parameter stood in its saved model.

        Keys get renamed, moved and sorted. A state dict's record of module versions keeps the true order.
        """
        ranks: dict[Hashable, tuple[int, int, int]] = {}
        for number, (owner, (_, subtree)) in enumerate(self._models.items()):
            modules = {key: n for n, key in enumerate(self._structure.by_label(self._structure.versions(subtree.node)))}
            parameters = {name: p for p, names in self._names.items() for path, name in names if path == owner}
            matched = KeyMatch(self._structure.by_label(subtree.node), parameters, str).names
            for position, (key, name) in enumerate(matched.items()):
                if name in parameters and (module := key.rpartition(".")[0]) in modules:
                    rank = (number, modules[module], position)
                    ranks[parameters[name]] = min(rank, ranks.get(parameters[name], rank))
        return ranks

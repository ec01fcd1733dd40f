"""Walking a target, and planning each object in it."""

import random
from collections import Counter, deque
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn

from safeckpt.core import containers
from safeckpt.core.comparison import picture, same
from safeckpt.core.containers import child_path
from safeckpt.core.in_place_update import InPlaceUpdate, addresses_of
from safeckpt.core.kinds import classes, registry
from safeckpt.core.kinds.classes import is_stateful
from safeckpt.core.parallel.optimizers import is_optimizer
from safeckpt.core.parallel.pipeline import stages_in
from safeckpt.core.stage_parts import Part, StageParts
from safeckpt.core.state_index import StateIndex
from safeckpt.errors import some_of
from safeckpt.format.manifest import STAGES
from safeckpt.format.structure import Child, joined
from safeckpt.format.tree import Node, tag_of
from safeckpt.restore.locating import Subtree, matched
from safeckpt.restore.modules import plan_module, plan_tensors
from safeckpt.restore.optimizer_parameters import plan_beside_delegation
from safeckpt.restore.optimizers import plan_optimizer
from safeckpt.restore.plan import Plan, called, loading_into
from safeckpt.restore.postcheck import Findings
from safeckpt.restore.stage_optimizers import SavedOptimizers
from safeckpt.restore.stages import plan_stages
from safeckpt.restore.stateful_objects import Delegation
from safeckpt.runtime import collector
from safeckpt.tensorio.read.materialize import build

_GENERATORS: dict[type, Callable[[Any, Any], Any]] = {
    torch.Generator: lambda target, saved: target.set_state(saved.get_state()),
    random.Random: lambda target, saved: target.setstate(saved.getstate()),
    np.random.RandomState: lambda target, saved: target.set_state(saved.get_state(legacy=False)),
    np.random.Generator: lambda target, saved: setattr(target.bit_generator, "state", saved.bit_generator.state),
}
_GENERATORS |= {
    getattr(np.random, name): lambda target, saved: setattr(target, "state", saved.state)
    for name in ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")
}

_Outcome: TypeAlias = Callable[[], Any]
"""Fills in what is only data, and gives the value that its container is then to hold."""


class _Liveness:
    """Tells live values, which must fit the checkpoint, from data, which takes whatever form was saved.

    Live are stateful objects, generators, parameters and what holds any of them. So are other tensors, unless they are
    `among_data`: in a deque or among an object's attributes, where they are a history or a buffer and not weights.
    """

    def __init__(self) -> None:
        self._known: dict[tuple[int, bool], tuple[object, bool]] = {}

    def __call__(self, value: Any, among_data: bool = False) -> bool:
        if type(value) in containers.SCALARS:
            return False
        if isinstance(value, Tensor):
            return not among_data or type(value) is not Tensor
        if _is_loaded_in_place(value):
            return True
        if (key := (id(value), among_data)) not in self._known:
            self._known[key] = value, False  # for a cycle
            if not containers.is_only_scalars(value) and (items := _items_of(value)):
                below = among_data or _holds_data(value)
                self._known[key] = value, any(self(item, below) for item in items.values())
        return self._known[key][1]


def _is_loaded_in_place(value: Any) -> bool:
    return type(value) in _GENERATORS or is_stateful(value) or bool(stages_in(value))


def _holds_data(container: Any) -> bool:
    return not isinstance(container, (Mapping, list, tuple))


def _is_fixed(value: Any, among_data: bool) -> bool:
    """Whether it is live through dicts, lists and tuples alone, as a state dict or a dict of modules is."""
    if among_data or is_stateful(value) or not isinstance(value, (Mapping, list, tuple)):
        return not among_data and (isinstance(value, Tensor) or _is_loaded_in_place(value))
    return any(_is_fixed(item, False) for item in (containers.items_of(value) or {}).values())


def _items_of(value: Any) -> dict[Any, Any] | None:
    return {"": _Pickled(value).state_dict()} if _Pickled.suits(value) else containers.items_of(value)


class _Pickled:
    """One of torch's safe globals whose state is not simply its attributes."""

    def __init__(self, value: Any) -> None:
        self._value = value

    @staticmethod
    def suits(value: Any) -> bool:
        is_object = not registry.is_registered(value) and classes.kind_of(value) is classes.OBJECT
        return is_object and classes.has_own_pickling(type(value))

    def state_dict(self) -> Any:
        return classes.pickled_state(self._value)

    def load_state_dict(self, state: Any) -> None:
        classes.set_pickled_state(self._value, state)


def is_live(value: Any) -> bool:
    return _Liveness()(value)


def can_be_filled(value: Any) -> bool:
    """Whether a load can do anything for it without replacing it."""
    if is_live(value) or isinstance(value, np.ndarray):
        return True
    return not isinstance(value, tuple) and bool(containers.items_of(value))


def plan_target(plan: Plan, target: Any, start: Subtree) -> None:
    with collector.paused(len(plan.checkpoint.entries)):
        walk = _Walk(plan, StateIndex({"": target}))
        walk.finish(target, walk.visit(target, start, ""))


def plan_entries(plan: Plan, entries: dict[str, Any], beside: Mapping[str, nn.Module]) -> None:
    """For a choice among the checkpoint's entries, which is no state dict even if it holds only tensors.

    The modules `beside` them are not loaded, and name the optimizers' parameters.
    """
    walk = _Walk(plan, StateIndex(entries, beside.values()))
    saved = plan.checkpoint.structure.by_label(plan.checkpoint.root)
    walk.models = {key: (module, Subtree(saved[key], key)) for key, module in beside.items() if key in saved}
    with collector.paused(len(plan.checkpoint.entries)):
        walk.finish(entries, walk.container(entries, Subtree(plan.checkpoint.root, ""), "", among_data=False))


class _Walk:
    def __init__(self, plan: Plan, state_index: StateIndex) -> None:
        self._plan = plan
        self._state_index = state_index
        plan.prefers_masters |= bool(state_index.optimizers)
        plan.visit = self.visit
        self._structure = plan.checkpoint.structure
        self._is_live = _Liveness()
        self._update = InPlaceUpdate(self._taken, are_entries_apart=plan.checkpoint.has_entry_files)
        self._data: dict[str, Node] = {}
        self._loaded: dict[str, Any] = {}
        self._visited: dict[tuple[int, int], object] = {}
        self.models: dict[str, tuple[Any, Subtree]] = {}
        # A pipeline's optimizers and their groups need not be in the order that the unsplit model's have.
        manifest = plan.checkpoint.manifest
        with loading_into(""):
            self._parts = parts = StageParts(
                state_index, or_unsplit=manifest is not None and STAGES in manifest.entries
            )
        self._scheduled: list[tuple[Part, Subtree]] = []
        self._stages, self._of_stages, self._schedulers = (
            {id(part.value): part for part in each} for each in (parts.models, parts.optimizers, parts.schedulers)
        )
        self._optimizers: list[tuple[Any, Subtree, str]] = []

    def _taken(self) -> set[int]:
        return addresses_of(self._state_index.held_by_models()).union(*(claim() for claim in self._plan.claims))

    def visit(self, target: Any, subtree: Subtree, path: str, among_data: bool = False) -> _Outcome:
        if part := self._stages.get(id(target)):
            self.models[part.path] = target, plan_stages(self._plan, part, subtree)
        elif id(target) in self._of_stages:
            self._optimizers.append((target, subtree, path))
        elif part := self._schedulers.get(id(target)):
            self._scheduled.append((part, subtree))
        elif is_stateful(target):
            self._stateful(target, subtree, path)
        elif type(target) in _GENERATORS:
            self._generator(target, subtree, path)
        elif isinstance(target, Tensor):
            parent, _, name = (path or "tensor").rpartition(".")
            plan_tensors(self._plan, {name: target}, Subtree(["dict", name, subtree.node], subtree.path), parent)
        elif _Pickled.suits(target):
            node = self._structure.resolve(subtree.node)
            self._stateful(
                _Pickled(target), Subtree(node[-1] if tag_of(node) == "object" else node, subtree.path), path
            )
        elif not among_data and isinstance(target, Mapping) and _is_state_dict(target):
            plan_tensors(self._plan, target, Subtree(self._structure.as_mapping(subtree.node), subtree.path), path)
        elif path or self._is_live(target) or not isinstance(target, (list, np.ndarray, deque)):
            return self.container(target, subtree, path, among_data=among_data)
        else:
            return self._data_at(target, subtree.node, path)
        return lambda: target

    def _stateful(self, target: Any, subtree: Subtree, path: str) -> None:
        node = self._structure.resolve(subtree.node)
        if (key := (id(target), id(node))) in self._visited:
            return
        self._visited[key] = target, node  # held, so that their ids are not reused
        if isinstance(target, nn.Module):
            self.models[path] = target, plan_module(self._plan, target, subtree, path)
        elif is_optimizer(target):
            self._optimizers.append((target, subtree, path))
        else:
            Delegation(self._plan, target, subtree, path, is_found=bool(path)).schedule()

    def finish(self, target: Any, outcome: _Outcome) -> None:
        plan = self._plan
        # After the modules, which name the parameters and may yet have to give them memory.
        divided: dict[str | None, SavedOptimizers] = {}
        for optimizer, subtree, path in self._optimizers:
            with loading_into(path):
                if (part := self._of_stages.get(id(optimizer))) is None:
                    self._optimizer(optimizer, subtree, path)
                elif self.models:
                    divided[part.path] = self._divide(part, subtree)
                else:
                    plan.problems.append(f"{path!r} can be loaded only together with its model.")
        for (path, _, schedulers), subtree in self._scheduled:
            for scheduler in schedulers:
                saved = divided.get(self._parts.owner_of(scheduler))
                if (own := subtree if saved is None else saved.scheduler_for(scheduler, subtree)) is not None:
                    self._stateful(scheduler, own, path)
        if self._data:
            self._loaded = build(plan.checkpoint, self._data, plan.placement)
            results: list[Any] = []
            plan.completions.append(lambda: results.append(outcome()))
            plan.checks.append(lambda findings: self._check_data(findings, target, results[0]))

    def _divide(self, part: Part, subtree: Subtree) -> SavedOptimizers:
        views = list(map(self._state_index.view_of, part.members))
        saved = SavedOptimizers(self._plan, subtree, part.path, self.models, views)
        for view in views:
            if (own := saved.part_for(view)) is not None:
                self._optimizer(view.optimizer, own, part.path)
        return saved

    def _optimizer(self, optimizer: Any, subtree: Subtree, path: str) -> None:
        plan, view = self._plan, self._state_index.view_of(optimizer)
        if not plan_optimizer(plan, view, subtree, path, self.models, self._state_index):
            delegation = Delegation(plan, optimizer, subtree, path, is_found=bool(path))
            plan_beside_delegation(plan, view, delegation.subtree, path, self.models, self._state_index)
            delegation.schedule()

    def _check_data(self, findings: Findings, target: Any, result: Any) -> None:
        if result is not target and not same(picture(result), picture(target)):
            findings.problems.append(
                f"The target is a {type(target).__name__}, which cannot take the saved values. Put it in a dict."
            )
        elif self._update.replaced:
            self._plan.warn(
                f"{some_of(self._update.replaced)} could not be filled in place: saved in another shape or dtype, "
                "or held under another entry too. Other references still point to the old object."
            )

    def _data_at(self, old: Any, node: Node, path: str) -> _Outcome:
        while path in self._data:  # as for the keys 1 and "1"
            path += "~"
        self._data[path] = node
        return lambda: self._update.refill(old, self._loaded[path], path)

    def container(self, target: Any, subtree: Subtree, path: str, *, among_data: bool) -> _Outcome:
        plan, items = self._plan, containers.items_of(target) or {}
        among_data = among_data or _holds_data(target)
        saved = matched(plan.checkpoint, items, subtree.node)
        live = {key for key, item in items.items() if self._is_live(item, among_data)}
        # Where only data would have been, as beside a generator in a namespace, items may come and go as data does.
        is_open = (
            bool(path)
            and not isinstance(target, (list, tuple, deque, np.ndarray))
            and not _is_fixed(target, among_data)
        )
        outcomes: dict[Any, _Outcome] = {}
        for position, (key, item) in enumerate(items.items()):
            inner = child_path(path, key, position)
            if key in saved and key in live:
                place = Subtree(saved[key].node, joined(subtree.path, saved[key].label))
                outcomes[key] = self.visit(item, place, inner, among_data)
            elif key in saved:
                outcomes[key] = self._data_at(item, saved[key].node, inner)
            elif key in live or not is_open:
                plan.report.missing.append(inner)
        children, taken = self._structure.contents(subtree.node), Counter(child.label for child in saved.values())
        for child in children:
            if taken[child.label]:
                taken[child.label] -= 1
            elif is_open and type(child.key) is not list and not self._is_of_live_object(child.node):
                outcomes[child.key] = self._data_at(None, child.node, joined(path, child.label))
            elif path or isinstance(target, (list, tuple)):
                plan.report.unexpected.append(joined(path, child.label))
            else:  # the caller chooses among a checkpoint's entries
                plan.report.ignored.append(child.label)
        if not path and live and live.isdisjoint(saved):
            plan.problems.append("Nothing at all would be loaded, other than plain values.")
        if len(saved) < len(items):
            held = some_of([child.label for child in children], 10) or "no entries"
            plan.hints.append(f"{repr(subtree.path) if subtree.path else 'The checkpoint'} holds {held}.")
        if keys := {key: child for key, child in saved.items() if isinstance(key, Tensor)}:
            plan.checks.append(partial(self._check_order, keys, path))

        def fill() -> Any:
            results = {key: outcome() for key, outcome in outcomes.items()}
            return containers.with_items(
                target, {key: new for key, new in results.items() if key not in items or new is not items[key]}
            )

        return fill

    def _is_of_live_object(self, node: Node) -> bool:
        return self._structure.versions(node) is not None or self._structure.is_optimizer_state(node)

    def _check_order(self, keys: Mapping[Tensor, Child], path: str, findings: Findings) -> None:
        """Tensors as keys can be told apart only once they have their values back."""
        for key, child in keys.items():
            saved = picture(build(self._plan.checkpoint, {path: child.key})[path])
            if not same(saved, picture(key)) and any(same(saved, picture(other)) for other in keys):
                findings.problems.append(
                    f"The keys of {called(path)} are tensors, in another order than when it was saved. Use their names."
                )
                return

    def _generator(self, target: Any, subtree: Subtree, path: str) -> None:
        """Others, such as a DataLoader, hold the generator too, so replacing it would not restore them."""
        saved = build(self._plan.checkpoint, {path: subtree.node})[path]
        if type(saved) is not type(target):
            self._plan.problems.append(
                f"{called(path)} is a {type(saved).__name__} in the checkpoint, not a generator."
            )
        else:
            self._plan.completions.append(partial(_GENERATORS[type(target)], target, saved))


def _is_state_dict(mapping: Mapping[Any, Any]) -> bool:
    return all(type(key) is str and isinstance(value, Tensor) for key, value in mapping.items())

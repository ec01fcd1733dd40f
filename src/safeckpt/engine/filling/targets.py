"""Walking a target, and planning each object in it."""

from collections.abc import Mapping, MutableMapping, MutableSequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from safeckpt.core.capture import child_path
from safeckpt.core.kinds.classes import is_stateful
from safeckpt.engine.filling.locating import Spot, locate
from safeckpt.engine.filling.modules import plan_module, plan_tensors
from safeckpt.engine.filling.optimizers import plan_optimizer
from safeckpt.engine.filling.plan import Plan
from safeckpt.engine.materialize import build
from safeckpt.errors import some_of
from safeckpt.format.structure import joined


def is_live(value: Any) -> bool:
    """Whether `value` is loaded in place, being or holding a tensor or a stateful object."""
    if isinstance(value, (dict, list, tuple)) and not is_stateful(value):
        return any(map(is_live, value.values() if isinstance(value, dict) else value))
    return isinstance(value, Tensor) or is_stateful(value)


def plan_target(plan: Plan, target: Any, start: Spot) -> None:
    walk = _Walk(plan)
    walk.visit(target, start, "")
    # After the modules, which name the parameters and may yet have to give them memory.
    for optimizer, spot, path in walk.optimizers:
        plan_optimizer(plan, optimizer, spot, path, walk.models)


def _is_lasting(key: str) -> bool:
    """False for the keys of torch's own objects that come and go with its versions."""
    return not key.startswith("_") and key != "verbose"


class _Walk:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._structure = plan.checkpoint.structure
        self.models: dict[str, tuple[nn.Module, Spot]] = {}
        self.optimizers: list[tuple[torch.optim.Optimizer, Spot, str]] = []

    def visit(self, target: Any, spot: Spot, path: str) -> None:
        if isinstance(target, nn.Module):
            self.models[path] = target, plan_module(self._plan, target, spot, path)
        elif isinstance(target, torch.optim.Optimizer):
            self.optimizers.append((target, spot, path))
        elif is_stateful(target):
            self._stateful(target, spot, path)
        elif isinstance(target, Tensor):
            parent, _, name = (path or "tensor").rpartition(".")
            plan_tensors(self._plan, {name: target}, Spot(["dict", name, spot.node], spot.path), parent)
        elif isinstance(target, Mapping) and all(type(k) is str and isinstance(v, Tensor) for k, v in target.items()):
            plan_tensors(self._plan, target, spot, path)
        else:
            self._container(target, spot, path)

    def _container(self, target: Any, spot: Spot, path: str) -> None:
        plan, saved = self._plan, self._structure.by_label(spot.node)
        items = list(target.items() if isinstance(target, Mapping) else enumerate(target))
        labels = [child_path("", key, position) for position, (key, _) in enumerate(items)]
        for label, (key, value) in zip(labels, items, strict=True):
            inner = joined(path, label)
            if label not in saved:
                plan.report.missing.append(inner)
            elif is_live(value):
                self.visit(value, Spot(saved[label], joined(spot.path, label)), inner)
            elif isinstance(target, (MutableMapping, MutableSequence)):
                loaded = build(plan.checkpoint, {inner: saved[label]}, plan.placement)[inner]
                plan.completions.append(partial(target.__setitem__, key, loaded))
            else:
                plan.problems.append(
                    f"{inner!r} is in a {type(target).__name__}, where it cannot be replaced. Use a list."
                )
        left = [joined(path, label) for label in saved if label not in set(labels)]
        # The caller chooses among a checkpoint's entries. Further down, what is left over is a difference.
        (plan.report.unexpected if path or not isinstance(target, Mapping) else plan.report.ignored).extend(left)
        if any(label not in saved for label in labels):
            plan.hints.append(f"{spot.path or 'The checkpoint'} holds {some_of(list(saved), 10) or 'no entries'}.")

    def _stateful(self, target: Any, start: Spot, path: str) -> None:
        plan, own, spot = self._plan, target.state_dict(), start
        if isinstance(own, Mapping):
            keys = {child_path("", key, n) for n, key in enumerate(own)}
            spot = (
                locate(plan.checkpoint, start, lambda node: (len(keys & set(self._structure.by_label(node))),)) or start
            )
            saved = set(self._structure.by_label(spot.node))
            fixed = isinstance(target, (torch.optim.lr_scheduler.LRScheduler, torch.amp.GradScaler))
            plan.report.missing.extend(
                joined(path, key) for key in sorted(keys - saved) if not fixed or _is_lasting(key)
            )
            if fixed:  # the keys of other objects may grow as they run
                plan.report.unexpected.extend(joined(path, key) for key in sorted(saved - keys) if _is_lasting(key))
            if keys and keys.isdisjoint(saved):
                plan.problems.append(
                    f"The checkpoint has no state of a {type(target).__name__} for {path or 'the target'!r}."
                )
                return
        state = build(plan.checkpoint, {spot.path: spot.node}, plan.placement)[spot.path]
        if isinstance(own, Mapping) and isinstance(state, dict) and not plan.strict:
            state.update({key: value for key, value in own.items() if key not in state})
        plan.completions.append(partial(target.load_state_dict, state))

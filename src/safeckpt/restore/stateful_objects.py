"""Planning the load of any object with `state_dict` and `load_state_dict`: it gets its own state back."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch.utils.data import DataLoader

from safeckpt.core import containers, internals
from safeckpt.core.comparison import picture, same
from safeckpt.core.containers import child_path
from safeckpt.core.parallel.optimizers import bare, is_optimizer
from safeckpt.core.stage_parts import is_scheduler
from safeckpt.format.structure import joined
from safeckpt.format.tree import Node
from safeckpt.restore.empty_groups import regroup_scheduler
from safeckpt.restore.locating import Subtree, locate
from safeckpt.restore.own_state import OwnState
from safeckpt.restore.plan import Plan, called
from safeckpt.restore.postcheck import Handover
from safeckpt.restore.trial_load import small_copy
from safeckpt.tensorio.read.materialize import build

_OUR_LOADERS = "safeckpt.dataloader."
# Keys that older checkpoints lack.
_ADDED_TO_OUR_LOADERS = {"replicas"}


def _labels(state: Mapping[Any, Any]) -> set[str]:
    return {child_path("", key, position) for position, key in enumerate(state)}


def _is_lasting(key: str) -> bool:
    """False for the keys of torch's own objects that come and go with its versions."""
    return not key.startswith("_") and key != "verbose"


def _starts_when_asked(target: object) -> bool:
    """torchdata's nodes start from their first item when asked for their state, whatever is loaded afterwards."""
    cls = internals.imported(*internals.NODES_LOADER)
    return cls is not None and any(isinstance(each, cls) for each in containers.nearest_to(target))


def is_checked(target: object) -> bool:
    """Asking a DataLoader for its state starts its workers. Our own loaders check their position as they go on."""
    return not (isinstance(target, DataLoader) or _is_our_loader(target) or _starts_when_asked(target))


def _is_our_loader(target: object) -> bool:
    home = getattr(getattr(type(target), "load_state_dict", None), "__module__", None) or ""
    return home.startswith(_OUR_LOADERS)


class Delegation:
    def __init__(self, plan: Plan, target: Any, start: Subtree, path: str, *, is_found: bool) -> None:
        """`is_found` says that `start` was reached by the target's own key, so that only a misfit sends us further."""
        self._plan, self._target, self._path = plan, target, path
        self._structure = plan.checkpoint.structure
        self._own = None if _starts_when_asked(target) else target.state_dict()
        if isinstance(self._own, Mapping):
            keys, here = _labels(self._own), self._saved_keys(start.node)
            if not (keys & here if is_found else keys <= here):
                start = locate(plan.checkpoint, start, lambda node: (len(keys & self._saved_keys(node)),)) or start
        self.subtree = Subtree(self._structure.resolve(start.node), start.path)

    def _saved_keys(self, node: Node) -> set[str]:
        return {child.label for child in self._structure.contents(node)}

    def schedule(self) -> None:
        plan, target, own = self._plan, self._target, self._own
        if isinstance(own, Mapping) and not self._keys_fit(own):
            return
        optimizers = [held for held in getattr(target, "__dict__", {}).values() if is_optimizer(held)]
        saved, excused = OwnState(plan, own, self.subtree, self._path, optimizers), list[Any]()
        if isinstance(own, Mapping) and isinstance(state := saved.value, dict) and not plan.strict:
            # Those that the checkpoint lacks, and all where the target has no state, as a disabled GradScaler.
            excused = [key for key in own if key not in state] if own else list(state)
            state.update({key: value for key, value in own.items() if key not in state})
        if is_checked(target):
            handover = Handover(target, target.state_dict, self._path, own, strict=plan.strict)
            handover.expect(saved.value, were_live=saved.were_live)
            handover.excuse(excused)
            plan.checks.append(handover.check)
            if (
                isinstance(own, Mapping)
                and isinstance(saved.value, dict)
                and ("last_epoch" in own or is_scheduler(target))
            ):
                plan.preparations.append(partial(self._follow_groups, saved, handover, excused))
        plan.completions.append(partial(saved.give_to, target, target.load_state_dict))

    def _follow_groups(self, saved: OwnState, handover: Handover, excused: list[Any]) -> None:
        """For a scheduler, once its optimizer has been planned."""
        own = bare(self._target.optimizer) if is_scheduler(self._target) else None
        for change in (each for each in self._plan.regroupings if each.optimizer is None or each.optimizer is own):
            regroup_scheduler(saved.value, self._own or {}, change)
            handover.expect(saved.value, were_live=saved.were_live)
            handover.excuse(excused)

    def _keys_fit(self, own: Mapping[Any, Any]) -> bool:
        plan, target, keys, saved = self._plan, self._target, _labels(own), self._saved_keys(self.subtree.node)
        keys -= _ADDED_TO_OUR_LOADERS if _is_our_loader(target) else set()
        is_fixed = isinstance(target, (torch.optim.lr_scheduler.LRScheduler, torch.amp.GradScaler))
        if not is_fixed and (keys <= saved or self._fixes_keys(own)):  # the keys of other objects may grow as they run
            return True
        if keys and keys.isdisjoint(saved):
            plan.problems.append(f"The checkpoint has no state of a {type(target).__name__} for {called(self._path)}.")
            return False
        if is_fixed:
            self._compare_fixed_keys(own, self.subtree.node, self._path)
        else:
            plan.report.missing.extend(joined(self._path, key) for key in sorted(keys - saved))
        return True

    def _fixes_keys(self, own: Mapping[Any, Any]) -> bool:
        """Whether a copy of the target makes up for the keys that the saved state lacks, as in a version upgrade."""
        if not self._structure.is_mapping(self.subtree.node) or (copy := small_copy(self._target)) is None:
            return False
        (state,) = build(self._plan.checkpoint, {self.subtree.path: self.subtree.node}, self._plan.placement).values()
        is_upgrade = any(
            "version" in str(key).lower() and not same(picture(state[key]), picture(own[key]))
            for key in own
            if key in state
        )
        lacking = [key for key in own if key not in state]
        before = {key: picture(own[key], digests=True) for key in lacking}
        try:
            copy.load_state_dict(state)
            after = copy.state_dict()
            return (
                is_upgrade
                or all(key not in after for key in lacking)
                or any(key in after and not same(before[key], picture(after[key])) for key in lacking)
            )
        except Exception as error:  # the difference stands, and the error goes into the report with it
            self._plan.hints.append(f"The load_state_dict of {called(self._path)} raised {error!r}.")
            return False

    def _compare_fixed_keys(self, own: Mapping[Any, Any], node: Node, path: str) -> None:
        plan, keys, saved = self._plan, _labels(own), self._structure.by_label(node)
        plan.report.missing.extend(joined(path, key) for key in sorted(keys - set(saved)) if _is_lasting(key))
        # Another library's scheduler may gain attributes as it runs.
        is_torchs = type(self._target).__module__.startswith("torch.")
        if is_torchs or not keys <= saved.keys():
            plan.report.unexpected.extend(joined(path, key) for key in sorted(set(saved) - keys) if _is_lasting(key))
        ours, theirs = (
            internals.inner_schedulers(own),
            self._structure.children(internals.inner_schedulers(saved) or None),
        )
        if len(ours) != len(theirs):
            plan.problems.append(
                f"{called(path)} chains {len(theirs)} schedulers in the checkpoint and {len(ours)} in the target."
            )
            return
        for inner, child in zip(ours, theirs, strict=True):
            if isinstance(inner, Mapping) and is_torchs:
                self._compare_fixed_keys(inner, child.node, joined(path, child.label))

"""Planning the load of any object with `state_dict` and `load_state_dict`: it gets its own state back."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from safeckpt.core import containers, internals
from safeckpt.core.comparison import picture, same
from safeckpt.core.kinds.classes import is_stateful
from safeckpt.core.paths import child_path
from safeckpt.core.sharded import dtensors
from safeckpt.core.sharded.optimizers import is_optimizer
from safeckpt.engine.filling.fit import misfit
from safeckpt.engine.filling.locating import Spot, locate, matched
from safeckpt.engine.filling.optimizers.receivers import room_for_state
from safeckpt.engine.filling.plan import Plan, called, loading_into
from safeckpt.engine.filling.postcheck import Handover, names_a_version
from safeckpt.engine.filling.rehearsal import small_copy
from safeckpt.engine.reading.materialize import build, rebuilder_for
from safeckpt.format.structure import joined
from safeckpt.format.tree import Node, tag_of


def _labels(state: Mapping[Any, Any]) -> set[str]:
    return {child_path("", key, position) for position, key in enumerate(state)}


def _is_lasting(key: str) -> bool:
    """False for the keys of torch's own objects that come and go with its versions."""
    return not key.startswith("_") and key != "verbose"


def is_checked(target: object) -> bool:
    """Asking a DataLoader for its state starts its workers. Our own loaders check their place as they go on."""
    home = getattr(getattr(type(target), "load_state_dict", None), "__module__", None) or ""
    return not isinstance(target, DataLoader) and not home.startswith("safeckpt.training.")


class Delegation:
    def __init__(self, plan: Plan, target: Any, start: Spot, path: str, *, is_found: bool) -> None:
        """`is_found` says that `start` was reached by the target's own key, so that only a misfit sends us further."""
        self._plan, self._target, self._path = plan, target, path
        self._structure = plan.checkpoint.structure
        self._own = target.state_dict()
        self.spot = start
        if isinstance(self._own, Mapping):
            keys, here = _labels(self._own), self._saved_keys(start.node)
            if not (keys & here if is_found else keys <= here):
                self.spot = locate(plan.checkpoint, start, lambda node: (len(keys & self._saved_keys(node)),)) or start

    def _saved_keys(self, node: Node) -> set[str]:
        return {child.label for child in self._structure.contents(node)}

    def schedule(self, visit: Callable[[Any, Spot, str], object]) -> None:
        """`visit` plans a live object that the state holds, which is loaded in place and handed back."""
        plan, target, own, spot = self._plan, self._target, self._own, self.spot
        del self._own  # which may be copies
        if isinstance(own, Mapping) and not self._keys_fit(own):
            return
        optimizers = [held for held in getattr(target, "__dict__", {}).values() if is_optimizer(held)]
        objects: dict[int, Any] = {}
        sharded: dict[int, Tensor] = {}
        for value, inner, path in self._live_within(own, spot, self._path, optimizers, set()):
            if isinstance(value, Tensor):
                sharded |= self._stream(value, inner.node, path)
            else:
                objects[id(inner.node)] = value
                visit(value, Spot(self._structure.resolve(inner.node), inner.path), path)
        rebuilder = rebuilder_for(plan.checkpoint, [spot.node], plan.placement, sharded, objects)
        state, excused = rebuilder.build(spot.node, spot.path), list[Any]()
        if isinstance(own, Mapping) and isinstance(state, dict) and not plan.strict:
            excused = [key for key in (*own, *state) if (key in own) != (key in state) and (key in own or not own)]
            state.update({key: value for key, value in own.items() if key not in state})
        if is_checked(target):
            handover = Handover(target, target.state_dict, self._path, own)
            handover.expect(state, were_live=rebuilder.were_live)
            handover.excuse(excused)
            plan.checks.append(handover.check)
        plan.completions.append(
            partial(self._load, state, sharded) if objects else partial(target.load_state_dict, state)
        )

    def _load(self, state: Any, sharded: Mapping[int, Tensor]) -> None:
        try:
            self._target.load_state_dict(state)
        except (TypeError, AttributeError):  # it expects the states of its live objects, as `load` gives them
            nodes = {self.spot.path: self.spot.node}
            self._target.load_state_dict(
                build(self._plan.checkpoint, nodes, self._plan.placement, sharded)[self.spot.path]
            )

    def _keys_fit(self, own: Mapping[Any, Any]) -> bool:
        plan, target, keys, saved = self._plan, self._target, _labels(own), self._saved_keys(self.spot.node)
        is_fixed = isinstance(target, (torch.optim.lr_scheduler.LRScheduler, torch.amp.GradScaler))
        if not is_fixed and (keys <= saved or self._mends_keys(own)):  # the keys of other objects may grow as they run
            return True
        if keys and keys.isdisjoint(saved):
            plan.problems.append(f"The checkpoint has no state of a {type(target).__name__} for {called(self._path)}.")
            return False
        if is_fixed:
            self._compare_fixed_keys(own, self.spot.node, self._path)
        else:
            plan.report.missing.extend(joined(self._path, key) for key in sorted(keys - saved))
        return True

    def _mends_keys(self, own: Mapping[Any, Any]) -> bool:
        """Whether a copy of the target makes up for the keys that the saved state lacks, as in a version upgrade."""
        if not self._structure.is_mapping(self.spot.node) or (copy := small_copy(self._target)) is None:
            return False
        state = build(self._plan.checkpoint, {self.spot.path: self.spot.node}, self._plan.placement)[self.spot.path]
        is_upgrade = any(
            names_a_version(key) and not same(picture(state[key]), picture(own[key])) for key in own if key in state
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

    def _live_within(
        self, own: Any, spot: Spot, path: str, optimizers: list[Any], seen: set[int]
    ) -> Iterator[tuple[Any, Spot, str]]:
        """The stateful objects and the DTensors of a state."""
        is_saved_whole = tag_of(self._structure.resolve(spot.node)) in (None, "object", "registered")
        if dtensors.is_distributed(own) or (is_stateful(own) and not is_saved_whole):
            yield own, spot, path
            return
        if id(own) in seen or containers.is_only_scalars(own) or not (items := containers.items_of(own)):
            return
        if (
            internals.imported(*internals.DTENSOR)
            and isinstance(own, Mapping)
            and self._structure.is_optimizer_state(spot.node)
        ):
            saved_state = self._structure.by_label(spot.node)["state"]
            items = {"state": room_for_state(self._plan.checkpoint, saved_state, own, optimizers)}
        wanted = {key: item for key, item in items.items() if type(item) not in (*containers.SCALARS, Tensor)}
        for key, child in matched(self._plan.checkpoint, wanted, spot.node).items() if wanted else ():
            inner = Spot(child.node, joined(spot.path, child.label))
            yield from self._live_within(items[key], inner, joined(path, child.label), optimizers, seen | {id(own)})

    def _stream(self, dtensor: Tensor, node: Node, path: str) -> dict[int, Tensor]:
        """An object's own DTensor takes its values in place, and is handed back to it. Returns it under its entry."""
        plan, data = self._plan, self._structure.data(node)
        with loading_into(path):
            reason = misfit(plan.checkpoint, node, stand_in := dtensors.stand_in(dtensor))
        if reason or tag_of(data) != "tensor":
            plan.problems.append(f"{path!r} {reason or 'is a view in the checkpoint, and sharded in the target'}.")
            return {}
        plan.preparations.append(partial(plan.stream, plan.checkpoint, data[1], stand_in))
        return {data[1]: dtensor}

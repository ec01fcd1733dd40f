"""A saved state in the form in which its object gave it: with the object's own live parts in it."""

import copy
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, TypeVar

from torch import Tensor

from safeckpt.core import containers, internals
from safeckpt.core.in_place_update import addresses_of
from safeckpt.core.kinds.attributes import attributes_of
from safeckpt.core.kinds.classes import is_stateful
from safeckpt.core.parallel import dtensors
from safeckpt.format.structure import joined
from safeckpt.format.tree import Node, tag_of
from safeckpt.restore.fit import misfit
from safeckpt.restore.locating import Subtree, matched
from safeckpt.restore.optimizer_buffers import room_for_state
from safeckpt.restore.plan import Plan, loading_into
from safeckpt.tensorio.read.materialize import build, rebuilder_for

T = TypeVar("T")


class OwnState:
    def __init__(self, plan: Plan, own: Any, subtree: Subtree, path: str, optimizers: list[Any]) -> None:
        """The stateful objects and the DTensors of the `own` state are planned, to be loaded in place.

        `optimizers` are those of the object that gave it.
        """
        self._plan, self._subtree, self._structure = plan, subtree, plan.checkpoint.structure
        self._objects: dict[int, Any] = {}
        self._sharded: dict[int, Tensor] = {}
        for value, inner, inner_path in self._live_within(own, subtree, path, optimizers, set()):
            if isinstance(value, Tensor):
                self._sharded |= self._stream(value, inner.node, inner_path)
            else:
                self._objects[id(inner.node)] = value
                plan.visit(value, inner, inner_path)
        rebuilder = rebuilder_for(plan.checkpoint, [subtree.node], plan.placement, self._sharded, self._objects)
        plan.claims.append(addresses_of(containers.nearest_to(own)).copy)
        self.value = rebuilder.build(subtree.node, subtree.path)
        self.were_live = rebuilder.were_live

    def give_to(self, owner: object, load: Callable[[Any], T]) -> T:
        if not self._objects:
            return load(self.value)
        attributes = {} if owner is None else attributes_of(owner)
        logs = [(each, copy.copy(each)) for each in attributes.values() if type(each) in (list, dict, deque)]
        try:
            return load(self.value)
        except (TypeError, AttributeError, AssertionError):  # so what it has done so far is undone
            containers.with_items(owner, attributes)
            for log, before in logs:
                containers.with_only(log, before, containers.items_of(before) or {})
        # It expects the states of its live objects, as `load` gives them.
        nodes = {self._subtree.path: self._subtree.node}
        return load(build(self._plan.checkpoint, nodes, self._plan.placement, self._sharded)[self._subtree.path])

    def _live_within(
        self, own: Any, subtree: Subtree, path: str, optimizers: list[Any], seen: set[int]
    ) -> Iterator[tuple[Any, Subtree, str]]:
        """The stateful objects and the DTensors of a state."""
        is_saved_whole = tag_of(self._structure.resolve(subtree.node)) in (None, "object", "registered")
        if dtensors.is_distributed(own) or (is_stateful(own) and not is_saved_whole):
            yield own, subtree, path
            return
        if id(own) in seen or containers.is_only_scalars(own) or not (items := containers.items_of(own)):
            return
        if (
            internals.imported(*internals.DTENSOR)
            and isinstance(own, Mapping)
            and self._structure.is_optimizer_state(subtree.node)
        ):
            saved_state = self._structure.by_label(subtree.node)["state"]
            items = {"state": room_for_state(self._plan.checkpoint, saved_state, own, optimizers)}
        wanted = {key: item for key, item in items.items() if type(item) not in (*containers.SCALARS, Tensor)}
        for key, child in matched(self._plan.checkpoint, wanted, subtree.node).items() if wanted else ():
            inner = Subtree(child.node, joined(subtree.path, child.label))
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

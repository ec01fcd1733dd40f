"""Walking a live state, which yields its structure and its leaves."""

import math
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler

from safeckpt.core import kinds
from safeckpt.core.containers import child_path
from safeckpt.core.kinds import classes, configs, records, registry, standard, tensors
from safeckpt.core.kinds.base import Blob, Kind, Refusal, saving_at
from safeckpt.core.parallel import dtensors, placeholders
from safeckpt.core.parallel.modules import for_saving
from safeckpt.core.parallel.optimizers import is_optimizer
from safeckpt.core.parallel.pipeline import stages_in
from safeckpt.core.parallel.wrappers import plain_state_dict
from safeckpt.core.parameter_names import ParameterNames
from safeckpt.core.sharing import storage_key
from safeckpt.core.state_index import StateIndex
from safeckpt.core.tensors.sharded import Sharded
from safeckpt.errors import UnsupportedValueError
from safeckpt.format.deferred import Deferred, NamedState, Unreadable
from safeckpt.format.entries import Entry
from safeckpt.format.json_text import is_unicode
from safeckpt.format.limits import MAX_NESTING
from safeckpt.format.structure import joined
from safeckpt.format.tree import MAPPINGS, STATEFUL, TRAINABLE, Node, tag_of

_EXACT_IN_JSON = 2**53

AsPlain: TypeAlias = Callable[[Any, str], Any]
"""From a value of an unknown type, and its path, to what is saved in its place."""


@dataclass(slots=True, eq=False)
class Leaf:
    """A plain tensor, a deferred one or a blob. It stands in the structure until it is known how it will be stored."""

    path: str
    value: Any
    storage: Hashable = None
    is_computed_with: bool = False
    """Whether an object will go on with the loaded tensor itself, and not copy it into one of its own."""
    like: Entry | None = None
    """For one of a pipeline, its entry but for the name, as all ranks have agreed on it."""
    tie: Hashable = None
    """Equal for those of a pipeline that are one tensor. No rank need hold it."""


def state_of(value: Any, path: str = "") -> Any:
    """The state that a module or another stateful object stands for. A sharded module's has stand-ins in it."""
    if not isinstance(value, nn.Module):
        return value.state_dict()
    with saving_at(path):
        module = for_saving(value, gathered_counts=False)
    placeholders.check_module(module, path)
    state = plain_state_dict(module)
    return state if module is value else with_stand_ins(state, path)


def with_stand_ins(state: dict[str, Any], path: str) -> dict[str, Any]:
    """In place."""
    for name, tensor in state.items():
        try:
            state[name] = dtensors.stand_in(tensor) if dtensors.is_distributed(tensor) else tensor
        except Refusal as refusal:
            raise refusal.at(joined(path, name)) from None
    return state


class Capture:
    def __init__(
        self,
        state: Any,
        every_name: bool,
        unpickled: Mapping[int, Callable[[], Any]] | None,
        state_index: StateIndex | None = None,
        as_plain: AsPlain | None = None,
        as_pickled: bool = False,
        path: str = "",
    ) -> None:
        """`every_name` gives a Parameter that is held twice a leaf under each name, as a tensor has.

        `unpickled` is given for a state that is being read, not saved. By the id of each stand-in in
        it, it has a function that returns the real value.

        `state_index` covers the state, and any modules that are saved elsewhere and name the optimizers' parameters.

        `as_pickled` refuses what would load as something else than it does from a pickle, such as a live module.
        """
        self._as_pickled = as_pickled
        self._as_plain = as_plain
        self._stand_ins = unpickled or {}
        self._state_index = state_index or StateIndex({})
        self._parameter_names = ParameterNames(self._state_index)
        self.leaves: list[Leaf] = []
        self.repeated: set[int] = set()
        """The ids of the nodes that stand in more than one place."""
        self.unreadable: dict[str, Unreadable] = {}
        self.reduced: dict[str, str] = {}
        """By path, the class of each object that stands for its state."""
        self._every_name = every_name
        # By id. The object is held too, so that a temporary's id is not reused.
        self._seen: dict[int, tuple[object, Node]] = {}
        self._open: dict[int, str] = {}
        self._owners: list[object] = []
        self._live: dict[int, object] = {}
        self._maybe_placeholders: list[tuple[str, Tensor]] = []
        self.root = self._node(state, path)
        self._parameter_names.record(lambda: (leaf.value for leaf in self.leaves), self._node)
        if unpickled is None:
            placeholders.check_placeholders(self._maybe_placeholders)

    def _node(self, value: Any, path: str) -> Node:
        cls = type(value)
        if (cls is str and is_unicode(value)) or cls is bool or value is None:
            return value
        if (cls is int and abs(value) <= _EXACT_IN_JSON) or (cls is float and math.isfinite(value)):
            return value
        try:
            if cls is Tensor and tensors.is_plain(value):
                return self._tensor(value, path)
            if cls is Blob:
                self.leaves.append(Leaf(path, value))
                return self.leaves[-1]
            if id(value) in self._seen:
                return self._marked(value, self._again(value, path))
            self._enter(value, path)
            node, keeps_identity = self._compound(value, path)
        except Refusal as refusal:
            raise refusal.at(path) from refusal.__cause__
        del self._open[id(value)]
        if keeps_identity and not isinstance(value, (tuple, frozenset)):
            self._seen[id(value)] = value, node
        return self._marked(value, node)

    def _marked(self, value: object, node: Node) -> Node:
        """So that a load can tell whether the owner has got a live object back."""
        return [STATEFUL, node] if self._owners and id(value) in self._live else node

    def _enter(self, value: object, path: str) -> None:
        if id(value) in self._open:
            outer = repr(self._open[id(value)]) if self._open[id(value)] else "the whole state"
            raise Refusal(f"it refers back to {outer}, which contains it. Break the cycle")
        if len(self._open) >= MAX_NESTING:
            raise Refusal(f"it is nested more than {MAX_NESTING} levels deep. Flatten it")
        self._open[id(value)] = path

    def _again(self, value: object, path: str) -> Node:
        node = self._seen[id(value)][1]
        if type(node) is list:
            self.repeated.add(id(node))
            if self._every_name and isinstance(value, Tensor) and type(node[1]) is Leaf:
                self._tensor(value.detach(), path)
        return node

    def _tensor(self, tensor: Tensor, path: str) -> Leaf:
        placeholders.check_has_values(tensor)
        is_adopted = bool(self._owners) and not isinstance(self._owners[-1], nn.Module)
        leaf = Leaf(path, tensor, storage_key(tensor), is_adopted)
        # A live module has been checked exactly.
        suspect = leaf.storage is None and type(tensor) is not Sharded and placeholders.may_be_placeholder(tensor)
        if suspect and not any(isinstance(owner, nn.Module) for owner in self._owners):
            self._maybe_placeholders.append((path, tensor))
        self.leaves.append(leaf)
        return leaf

    def _compound(self, value: Any, path: str) -> tuple[Node, bool]:
        """The node, and whether the value's identity matters."""
        if id(value) in self._stand_ins:
            value = self._stand_ins[id(value)]()
        if id(value) in self._state_index.joined:
            node, leaves = self._state_index.joined[id(value)]
            self.leaves += leaves
            return node, True
        cls = type(value)
        if cls is dict:
            return ["dict", *self._pairs(value, path)], True
        if cls is OrderedDict:
            pairs = self._pairs(value, path)
            attributes = self._node(dict(vars(value)), path) if vars(value) else None
            return ["OrderedDict", attributes, *pairs], True
        if cls is list or cls is tuple:
            if len(value) >= standard.PACK_FROM and standard.packed_dtype(value):
                return self._split(standard.PACKED, value, path), True
            items = [self._node(item, joined(path, str(n))) for n, item in enumerate(value)]
            return [cls.__name__, *items], True
        if cls is int or cls is float:
            return self._split(standard.INT if cls is int else standard.FLOAT, value, path), False
        if isinstance(value, Deferred):
            self.leaves.append(Leaf(path, value))
            return self.leaves[-1], True
        if cls is NamedState:
            names = ([TRAINABLE, *name] for name in value.names)
            return ["optimizer", ["list", *names], *self._pairs(value.state, path)], True
        if isinstance(value, Unreadable):
            self.unreadable[path] = value
            return value.node, False
        if isinstance(value, Tensor) and not registry.is_registered(value):
            if dtensors.is_distributed(value):
                if self._as_pickled:
                    raise Refusal("it is one rank's part of a tensor. Call safeckpt.save on every rank")
                return self._tensor(dtensors.stand_in(value), path), False
            placeholders.check_whole(value)
            if (kind := tensors.kind_of(value)) is None:
                return self._tensor(value, path), False
        elif (kind := self._kind_of(value)) is None:
            if self._as_plain is not None and (isinstance(value, type) or not classes.is_stateful(value)):
                return self._node(self._as_plain(value, path), path), False
            node = self._stateful(value, path)
            return node, tag_of(node) in MAPPINGS
        return self._split(kind, value, path), kind.keeps_identity

    def _kind_of(self, value: Any) -> Kind | None:
        kind = kinds.kind_of(value)
        if self._as_pickled and kind in configs.KINDS and configs.has_schema(value):
            raise Refusal("it is a structured config, which would come back without its schema")
        if kind is None and self._is_made_by_optimizer(value) and classes.is_safe_global(type(value)):
            return classes.OBJECT
        # What is converted from a pickle must load where its classes are gone.
        return None if self._as_plain is not None and kind in kinds.NAMING_CLASSES else kind

    def _is_made_by_optimizer(self, value: object) -> bool:
        """Such as a projector, which a new optimizer does not have until its first step."""
        is_within = bool(self._owners) and is_optimizer(self._owners[-1])
        return is_within and not is_optimizer(value) and not isinstance(value, (nn.Module, LRScheduler))

    def _pairs(self, mapping: Mapping[Any, Any], path: str) -> list[Node]:
        nodes: list[Node] = []
        for position, (key, item) in enumerate(mapping.items()):
            inner = child_path(path, key, position)
            if type(key) is not str:
                records.check_key(key)
            nodes += (self._node(key, inner), self._node(item, inner))
        return nodes

    def _split(self, kind: Kind, value: Any, path: str) -> Node:
        parts = kind.split(value)
        for part, expected in zip(parts, kind.part_types, strict=True):
            if type(part) is not Blob and not isinstance(part, expected):  # the reader would refuse it
                raise Refusal(f"this {kind.tag} holds an unusual {type(part).__name__}. Convert that to a plain value")
        if kind is records.ATTRIBUTE_DICT:
            return [
                kind.tag,
                *[self._node(part, path) for part in parts[:2]],
                self._beside_items(value, parts[2], path),
            ]
        return [kind.tag, *[self._node(part, path) for part in parts]]

    def _beside_items(self, value: object, attributes: Any, path: str) -> Node:
        """The user cannot leave out what a library keeps there."""
        try:
            return self._node(attributes, path)
        except UnsupportedValueError as error:
            cls = type(value)
            raise Refusal(
                f"a {cls.__name__} keeps more than plain values beside its items. Convert it to a dict, or call "
                f"{registry.how_to_register(cls)}"
            ) from error

    def _stateful(self, value: Any, path: str) -> Node:
        if not classes.is_stateful(value):
            raise Refusal(_unsupported(value))
        if self._as_pickled:
            raise Refusal(f"it is a whole {type(value).__name__}, which only a pickle can hold. Save its state_dict()")
        self._live[id(value)], self.reduced[path] = value, type(value).__name__
        self._owners.append(value)
        value = self._state_index.view_of(value) if is_optimizer(value) else value
        node = self._node(state_of(value, path), path)
        self._owners.pop()
        self._parameter_names.notice(value, path, node)
        return node


def _unsupported(value: object) -> str:
    cls = type(value)
    if stages_in(value):
        return "it is a pipeline stage. Pass it to save or to a Checkpointer, by itself or in plain dicts and lists"
    if cls.__module__.startswith("torch.distributed.pipelining."):
        return f"a {cls.__name__} has no state of its own. Put the pipeline's stages in the state in its place"
    if isinstance(value, type) or (callable(value) and hasattr(value, "__qualname__")):
        return (
            f"it is code ({value.__qualname__}), which only a pickle could hold. Leave it out, or save a name "
            "for it. An object that holds it can be given to safeckpt.register(cls, to_state, from_state)"
        )
    return (
        f"safeckpt does not know the type {cls.__module__}.{cls.__qualname__}, and writes no pickle. Convert "
        f"it to plain values, or call {registry.how_to_register(cls)}"
    )

"""From a tree and its tensors back to a state."""

from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from safeckpt.core import kinds
from safeckpt.core.containers import child_path
from safeckpt.core.kinds.base import Kind, Refusal, described
from safeckpt.core.kinds.records import check_key
from safeckpt.core.kinds.torch_values import constant
from safeckpt.core.sharing import view_of
from safeckpt.errors import CheckpointError, damaged, raise_if_out_of_resources
from safeckpt.format.deferred import refuse_unreadable
from safeckpt.format.entries import Entry
from safeckpt.format.structure import joined
from safeckpt.format.tree import MAPPINGS, STATEFUL, Node, Tree, tag_of, view_fields

_COPIED = (str, bytes, list, tuple, dict, np.ndarray)


class Rebuilder:
    def __init__(
        self,
        name: str,
        tree: Tree,
        entries: Sequence[Entry],
        values: Mapping[int, Any],
        objects: Mapping[int, Any] | None = None,
    ) -> None:
        """`values` has a tensor, or for a blob an array of bytes, for each entry that will be needed.

        `objects` stand in the place of the nodes whose ids they are under.
        """
        self._objects = objects or {}
        self.were_live: dict[int, Any] = {}
        """By id, the states built so far that were live objects within another's state."""
        self._name = name
        self._tree = tree
        self._entries = entries
        self._values = values
        self._shared: dict[int, Any] = {}
        self._views: dict[tuple[Any, ...], Tensor] = {}

    def build(self, node: Node, path: str = "") -> Any:
        if type(node) is not list:
            return node
        tag = node[0]
        if tag == "tensor" or tag == "blob":
            return self._values[node[1]]
        if id(node) in self._objects:
            return self._objects[id(node)]
        try:
            if tag == STATEFUL:
                state = self.build(node[1], path)
                self.were_live[id(state)] = state
                return state
            if tag == "ref":
                return self._referred(node[1], path)
            if tag in MAPPINGS:
                return self._mapping(node, path)
            if tag == "list" or tag == "tuple":
                items = [self.build(item, joined(path, str(n))) for n, item in enumerate(node[1:])]
                return items if tag == "list" else tuple(items)
            if tag == "view":
                return self._view(node)
            if tag not in kinds.BY_TAG:
                refuse_unreadable(node, self._name, path)
                raise Refusal(f"it is of the kind {tag!r}, which this safeckpt does not know. Upgrade safeckpt")
            return self._joined(kinds.BY_TAG[tag], node[1:], path)
        except Refusal as refusal:
            raise refusal.in_file(self._name, path) from refusal.__cause__
        except (CheckpointError, MemoryError, torch.OutOfMemoryError, Warning):
            raise
        except Exception as error:  # parts that make no sense fail in as many ways as there are kinds
            raise_if_out_of_resources(error, self._name)
            raise damaged(self._name, f"the record of {described(path)} is not valid: {error!r}.") from error

    def _referred(self, index: int, path: str) -> Any:
        if index not in self._shared:
            self._shared[index] = self.build(self._tree.shared[index], path)
        return self._shared[index]

    def _mapping(self, node: Node, path: str) -> dict[Any, Any]:
        mapping: dict[Any, Any] = OrderedDict() if node[0] == "OrderedDict" else {}
        first = MAPPINGS[node[0]]
        for key_node, value in zip(node[first::2], node[first + 1 :: 2], strict=True):
            if tag_of(key_node) == "names":
                run, skipped = range(value[1], value[2]), key_node[1]
                mapping.update({self._entries[index].name[skipped:]: self._values[index] for index in run})
            else:
                check_key(key := self.build(key_node, path))
                mapping[key] = self.build(value, child_path(path, key, len(mapping)))
        if node[0] == "OrderedDict" and node[1] is not None:
            vars(mapping).update(self._part(node[1], dict, path))
        return mapping

    def _joined(self, kind: Kind, parts: list[Node], path: str) -> Any:
        typed = zip(parts, kind.part_types, strict=True)
        return kind.join(*[self._part(part, expected, path) for part, expected in typed])

    def _part(self, node: Node, expected: Any, path: str) -> Any:
        part = self.build(node, path)
        copied_again = tag_of(node) == "ref" and expected is not object and isinstance(part, _COPIED)
        if copied_again or not isinstance(part, expected):
            raise TypeError(f"it has a part of type {type(part).__name__} where none belongs")
        return part

    def _view(self, node: Node) -> Tensor:
        offset, dtype, shape, strides = fields = view_fields(node)
        key = (node[1], *fields)
        if key not in self._views:
            self._views[key] = view_of(self._values[node[1]], offset, constant(dtype), shape, strides)
        return self._views[key]

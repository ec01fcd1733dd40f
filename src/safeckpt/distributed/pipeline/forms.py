"""Values as one stage tells the others of them: tree nodes in which each tensor is a JSON object.

Most values of a model differ only in their tensors' contents, so they share a few forms.
"""

import base64
import json
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from safeckpt.core.capture import Leaf
from safeckpt.core.flatten import entry_of
from safeckpt.core.kinds.base import Blob
from safeckpt.core.tensors import transfer
from safeckpt.core.tensors.sharded import ABSENT
from safeckpt.format.entries import Entry
from safeckpt.format.structure import label_of
from safeckpt.format.tree import MAPPINGS, Node, pairs, tag_of


def record_of(leaf: Leaf, tie: str | None, *, with_data: bool) -> dict[str, Any]:
    entry = entry_of("", leaf)
    record: dict[str, Any] = {"is": [entry.dtype, entry.shape, entry.strides], "on": entry.device, "tie": tie}
    if with_data:
        data = bytearray(entry.nbytes)
        if data:
            transfer.gather(leaf.value.array if isinstance(leaf.value, Blob) else leaf.value, 0, memoryview(data))
        record["data"] = base64.b64encode(data).decode()
    return record


def with_leaves(node: Node, replace: Callable[[Any], Any]) -> Node:
    """A copy in which each leaf, or each record, is replaced."""
    if type(node) is list:
        return [with_leaves(child, replace) for child in node]
    return replace(node) if type(node) in (Leaf, dict) else node


def content_of(node: Node) -> str:
    """Equal for equal values on any devices, as far as their records tell."""
    return json.dumps(with_leaves(node, lambda record: [*record["is"][:2], record.get("data")]))


def pairs_of(mapping: Node) -> list[tuple[Node, Node]]:
    """For a tree that is not finished, and so has no runs of tensors."""
    return list(pairs(mapping, ()))


class _Slot(NamedTuple):
    suffix: str
    like: Entry
    value: Any
    tie: str | None


class Form:
    def __init__(self, node: Node, scope: Hashable = None) -> None:
        """Its records' ties hold within the `scope`."""
        self.node, self._scope = node, scope
        self._slots = list(_slots_in(node, ""))

    @cached_property
    def content(self) -> str:
        return content_of(self.node)

    @cached_property
    def placed(self) -> list[str]:
        """For a listing, the tensors that stay with their holders."""
        slots = (slot for slot in self._slots if slot.value is ABSENT)
        return [f"{slot.suffix} ({slot.like.dtype}, {list(slot.like.shape)})".lstrip() for slot in slots]

    def built(self, path: str, leaves: list[Leaf], tensors: Sequence[Any] = (), tie: Hashable = None) -> Node:
        """As `Capture` would give it. `tensors` are this rank's for those that are `placed`. It adds to `leaves`."""
        if not self._slots:
            return self.node
        made, own = [], iter(tensors)
        for suffix, like, value, shared in self._slots:
            made.append(
                Leaf(
                    f"{path}{suffix}" if path else suffix[1:],
                    next(own, ABSENT) if value is ABSENT else value,
                    like=like,
                    tie=(self._scope, shared) if shared is not None else tie and (tie, suffix),
                )
            )
        leaves += made
        return made[0] if type(self.node) is dict else _filled(self.node, iter(made))


def _filled(node: Node, leaves: Iterator[Leaf]) -> Node:
    return [
        next(leaves) if type(child) is dict else _filled(child, leaves) if type(child) is list else child
        for child in node
    ]


def _slots_in(node: Node, suffix: str) -> Iterator[_Slot]:
    if type(node) is dict:
        dtype, shape, strides = node["is"]
        value = np.frombuffer(bytearray(base64.b64decode(node["data"])), np.uint8) if "data" in node else ABSENT
        yield _Slot(suffix, Entry("", dtype, tuple(shape), strides and tuple(strides), node["on"]), value, node["tie"])
    elif (tag := tag_of(node)) in MAPPINGS:
        yield from _slots_in(node[1] if MAPPINGS[tag] > 1 else None, suffix)
        for position, pair in enumerate(pairs_of(node)):
            for part in pair:
                yield from _slots_in(part, f"{suffix}.{label_of(pair[0], position)}")
    elif tag is not None:
        for position, child in enumerate(node[1:]):
            yield from _slots_in(child, f"{suffix}.{position}" if tag in ("list", "tuple") else suffix)


class Value(NamedTuple):
    """One of a stage's weights, or an optimizer's state for one."""

    stage: int
    form: Form
    """As the first rank of that stage has it. All ranks decide by this."""
    own: tuple[Form, Sequence[Any]] | None = None
    """On the ranks of that stage, their own form and tensors."""

    def built(self, path: str, leaves: list[Leaf], tie: Hashable = None) -> Node:
        form, tensors = self.own or (self.form, ())
        return form.built(path, leaves, tensors, tie)

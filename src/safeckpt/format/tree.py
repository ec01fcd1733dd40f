"""The structure of a state, as tagged JSON. A node is a JSON scalar, or `[tag, *nodes]`."""

import math
import struct
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, TypeAlias

from safeckpt.format import json_text
from safeckpt.format.dtypes import DTYPES
from safeckpt.format.entries import HOST, Entry
from safeckpt.format.limits import MAX_NESTING
from safeckpt.format.strides import checked_sizes, span

Node: TypeAlias = Any

# Where the keys and values start in each kind of mapping. An OrderedDict has its attributes first, and
# an optimizer's state the names of its parameters.
MAPPINGS = {"dict": 1, "OrderedDict": 2, "optimizer": 2}

STATEFUL = "stateful"
"""The tag around the state of a live object that stood within another's state."""

UNREADABLE = "unreadable"
"""The tag of a value in another tool's file that cannot be loaded. It is never stored."""

# Among an optimizer's names: the tag of a name whose parameter required gradients, and the tag around the values of a
# parameter that has no name.
TRAINABLE = "list"
UNNAMED = "unnamed"

# A tensor's own nodes sit below the deepest container.
_MAX_HEIGHT = MAX_NESTING + 4


@dataclass
class Tree:
    root: Node
    shared: list[Node] = field(default_factory=list)
    """Objects that the state holds more than once. Each may refer only to those before it."""

    def dumps(self) -> str:
        return json_text.dumps({"root": self.root, "shared": self.shared})

    def check(self, entries: Sequence[Entry]) -> None:
        """Raise ValueError unless it is shallow, acyclic, and no larger when expanded than `entries` allow."""
        _Checker(entries).check(self)

    def reordered(self, order: Sequence[int]) -> "Tree":
        """For a table of entries that has the present ones in this `order`."""
        numbers = {old: new for new, old in enumerate(order)}
        return Tree(_renumbered(self.root, numbers), [_renumbered(node, numbers) for node in self.shared])


def _renumbered(node: Node, numbers: Mapping[int, int]) -> Node:
    if (tag := tag_of(node)) in ("tensor", "view", "blob"):
        return [tag, numbers[node[1]], *node[2:]]
    if tag is None:
        return node
    made: list[Node] = []
    for child in node:
        if tag_of(child) != "tensors":
            made.append(_renumbered(child, numbers))
            continue
        names = made.pop()  # a run falls apart into several
        for _, run in groupby(range(child[1], child[2]), lambda old: numbers[old] - old):
            olds = list(run)
            made += (names, ["tensors", numbers[olds[0]], numbers[olds[-1]] + 1])
    return made


def flat_tree(count: int) -> Tree:
    """A dict of all the entries under their names, which is what a foreign file holds."""
    return Tree(["dict", ["names", 0], ["tensors", 0, count]] if count else ["dict"])


def tag_of(node: Node) -> str | None:
    return node[0] if type(node) is list else None


def pairs(mapping: Node, entries: Sequence[Entry]) -> Iterator[tuple[Node, Node]]:
    """The keys and values of a mapping node, with its runs of tensors spelt out."""
    first = MAPPINGS[mapping[0]]
    for key, value in zip(mapping[first::2], mapping[first + 1 :: 2], strict=True):
        if tag_of(key) == "names":
            for index in range(value[1], value[2]):
                yield entries[index].name[key[1] :], ["tensor", index]
        else:
            yield key, value


class _Checker:
    def __init__(self, entries: Sequence[Entry]) -> None:
        self._entries = entries
        self._heights: list[int] = []
        # Runs and blobs cost memory each time they are used, so an entry may be in only one.
        self._claimed = bytearray(len(entries))

    def check(self, tree: Tree) -> None:
        if type(tree.shared) is not list:
            raise ValueError("the shared values are not a list")
        for node in tree.shared:
            # Tuples of shared tuples could make one key take for ever to hash.
            if tag_of(node) in ("tuple", "frozenset", "namedtuple", "slice", "ref", STATEFUL):
                raise ValueError("an immutable value is shared")
            self._heights.append(self._height(node, 0))
        self._height(tree.root, 0)

    def _height(self, node: Node, depth: int) -> int:
        if type(node) is not list:
            if type(node) is dict:
                raise ValueError("a node is a JSON object")
            if type(node) is float and not math.isfinite(node):
                raise ValueError("a number is not finite")
            return 0
        if len(node) < 1 or type(node[0]) is not str:
            raise ValueError("a node has no tag")
        if node[0] == "ref":
            height = self._heights[_index(node, len(self._heights))]
        elif node[0] == "names" and len(node) == 2 and type(node[1]) is int:  # the short way
            height = 1
        else:
            self._check_entries(node)
            height = 1
            for child in node if depth < _MAX_HEIGHT else ():
                if type(child) in (list, dict) or (type(child) is float and not math.isfinite(child)):
                    height = max(height, 1 + self._height(child, depth + 1))
        if depth + height > _MAX_HEIGHT:
            raise ValueError(f"it is nested more than {MAX_NESTING} levels deep")
        return height

    def _check_entries(self, node: Node) -> None:
        tag = node[0]
        if tag in MAPPINGS:
            _check_pairs(node[MAPPINGS[tag] :] if len(node) >= MAPPINGS[tag] else [None])
        if tag not in ("tensor", "view", "blob", "tensors"):
            return
        first = _index(node, len(self._entries))
        if tag == "view":
            _check_view(node, self._entries[first])
        stop = node[2] if tag == "tensors" and len(node) == 3 else first + 1
        if type(stop) is not int or not first < stop <= len(self._entries):
            raise ValueError("a run of tensors is out of range")
        if tag in ("blob", "tensors"):
            if any(self._claimed[first:stop]):
                raise ValueError(f"tensor {self._entries[first].name!r} is claimed twice")
            self._claimed[first:stop] = b"\1" * (stop - first)
        if any((entry.device == HOST) != (tag == "blob") for entry in self._entries[first:stop]):
            raise ValueError("a tensor is used as a blob, or a blob as a tensor")


def view_fields(view: Node) -> tuple[int, str, tuple[int, ...], tuple[int, ...]]:
    """A view's offset, dtype, shape and strides."""
    _, _, offset, dtype, shape, strides = view
    return offset, dtype, checked_sizes(shape[1:]), checked_sizes(strides[1:])


def _check_view(view: Node, base: Entry) -> None:
    offset, dtype, shape, strides = view_fields(view)
    itemsize = DTYPES[dtype].itemsize
    stop = offset + span(shape, strides) * itemsize
    if type(offset) is not int or not 0 <= offset < stop <= base.nbytes or offset % itemsize:
        raise ValueError("a view lies outside its tensor")


def _check_pairs(items: list[Node]) -> None:
    if len(items) % 2:
        raise ValueError("a key has no value")
    for key, value in zip(items[::2], items[1::2], strict=True):
        if type(key) is list and key[:1] == ["names"]:
            is_run = type(value) is list and len(value) == 3 and value[0] == "tensors"
            if not is_run or len(key) != 2 or type(key[1]) is not int:
                raise ValueError("a run is malformed")


def _index(node: Node, count: int) -> int:
    if len(node) < 2 or type(node[1]) is not int or not 0 <= node[1] < count:
        raise ValueError(f"a {node[0]!r} node refers to nothing")
    return node[1]


def plain_value(node: Node) -> Any:
    """A number, a string or None as it is, and anything else as `<kind>`."""
    tag = tag_of(node)
    try:
        if tag == "int":
            return int(node[1], 16)
        if tag == "float":
            return struct.unpack(">d", bytes.fromhex(node[1]))[0]
    except (ValueError, TypeError, IndexError, struct.error):
        return f"<invalid {tag}>"
    return node if tag is None else f"<{tag}>"

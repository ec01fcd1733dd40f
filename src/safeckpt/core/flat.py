"""A state as flat records: a table of entries, the values behind them, and the tree."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import numpy as np
from torch import Tensor

from safeckpt.core.capture import Leaf
from safeckpt.core.state_index import memory_of
from safeckpt.core.tensors.sharded import ABSENT, Sharded
from safeckpt.format.deferred import Unreadable
from safeckpt.format.entries import HOST, Entry
from safeckpt.format.header import METADATA
from safeckpt.format.json_text import is_unicode
from safeckpt.format.tree import MAPPINGS, Node, Tree, tag_of

# A longer tree is stored as a tensor, so that the header stays small.
_LONGEST_INLINE_TREE = 1 << 20
_INNER = (list, Leaf)


@dataclass
class Flat:
    entries: list[Entry]
    values: list[Any]
    """For each entry a tensor, an array, or a function of an offset and a buffer that fills the buffer."""
    tree: Tree
    dropped: dict[str, str]
    """Each name that has no entry of its own, and the entry that holds its values."""
    unreadable: dict[str, Unreadable] = field(default_factory=dict)
    reduced: dict[str, str] = field(default_factory=dict)
    """With `unreadable`, as `Capture` has them."""

    @property
    def sharded(self) -> list[int]:
        """The entries of which this rank holds only shards, or nothing."""
        return [index for index, value in enumerate(self.values) if value is ABSENT or type(value) is Sharded]

    def entries_in(self, memories: set[Hashable]) -> set[int]:
        """`memories` come from `memory_of`."""
        values = enumerate(self.values if memories else ())
        return {index for index, value in values if isinstance(value, Tensor) and memory_of(value) in memories}

    def stored_tree(self) -> str:
        """The text for the header. This may add an entry, so it comes before the entries are written."""
        text = self.tree.dumps()
        # Other readers would take an extra entry among plain weights for an unexpected weight.
        if len(text) <= _LONGEST_INLINE_TREE or self._is_plain_weights():
            return text
        (name,) = unique_names(["safeckpt.tree"], {entry.name for entry in self.entries})
        self.entries.append(Entry(name, "uint8", (len(text),), device=HOST))
        self.values.append(np.frombuffer(text.encode(), np.uint8))
        return f'{{"entry":{len(self.entries) - 1}}}'

    def _is_plain_weights(self) -> bool:
        root = self.tree.root
        if (tag := tag_of(root)) not in MAPPINGS:
            return False
        return all(tag_of(value) in ("tensors", "tensor", "view") for value in root[MAPPINGS[tag] + 1 :: 2])


def unique_names(paths: Sequence[str], taken: set[str]) -> list[str]:
    """Each path itself where it can be a name, and with `~2`, `~3`, ... where it cannot."""
    taken = taken | {METADATA}
    names = list(paths)
    if len(set(names) - taken) == len(names) and is_unicode("".join(names)):
        return names
    clashes = []
    for index, path in enumerate(paths):
        if path in taken or not is_unicode(path):
            clashes.append(index)
        taken.add(path)
    suffixes: dict[str, count[int]] = {}
    for index in clashes:
        stem = paths[index].encode(errors="backslashreplace").decode()
        candidates = (f"{stem}~{number}" for number in suffixes.setdefault(stem, count(2)))
        names[index] = next(name for name in candidates if name not in taken)
        taken.add(names[index])
    return names


class Finisher:
    """Turns a structure with leaves in it into the tree that is stored."""

    def __init__(
        self, entries: list[Entry], indices: dict[Leaf, int], borrowed: dict[Leaf, Node], repeated: set[int]
    ) -> None:
        self._entries = entries
        self._indices = indices
        self._borrowed = borrowed
        self._repeated = repeated
        self._references: dict[int, Node] = {}
        self._shared: list[Node] = []
        self._in_a_run: set[int] = set()

    def finish(self, root: Node) -> Tree:
        return Tree(self._node(root), self._shared)

    def _node(self, node: Node) -> Node:
        if type(node) is Leaf:
            if node in self._borrowed:
                return self._borrowed[node]
            index = self._indices[node]
            return ["blob" if self._entries[index].device == HOST else "tensor", index]
        if type(node) is not list:
            return node
        if id(node) in self._references:
            return self._references[id(node)]
        if node[0] in MAPPINGS:
            finished = self._mapping(node)
        else:
            finished = [self._node(child) if type(child) in _INNER else child for child in node]
        if id(node) in self._repeated:
            self._shared.append(finished)
            finished = self._references[id(node)] = ["ref", len(self._shared) - 1]
        return finished

    def _mapping(self, node: Node) -> Node:
        """Keys that are the ends of their tensors' names are not written again: they form runs."""
        first = MAPPINGS[node[0]]
        finished = [node[0], *map(self._node, node[1:first])]
        for key, value in zip(node[first::2], node[first + 1 :: 2], strict=True):
            index = self._indices.get(value) if type(value) is Leaf and value not in self._borrowed else None
            if index is None or index in self._in_a_run or type(key) is not str:
                finished += (self._node(key), self._node(value))
            elif not (name := self._entries[index].name).endswith(key):
                finished += (key, ["tensor", index])
            else:
                self._in_a_run.add(index)
                names = ["names", len(name) - len(key)]
                if len(finished) > first and finished[-2] == names and finished[-1][2] == index:
                    finished[-1][2] += 1
                else:
                    finished += (names, ["tensors", index, index + 1])
        return finished

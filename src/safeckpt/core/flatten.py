"""From a live state to flat records: a table of entries, the values behind them, and the tree."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from safeckpt.core.capture import Capture, Leaf
from safeckpt.core.kinds.base import Blob, Refusal
from safeckpt.core.kinds.torch_values import name_of
from safeckpt.core.sharing import Home, find_homes
from safeckpt.format.dtypes import DTYPES
from safeckpt.format.entries import HOST, Entry
from safeckpt.format.header import METADATA
from safeckpt.format.json_text import is_unicode
from safeckpt.format.strides import is_dense, row_major
from safeckpt.format.tree import MAPPINGS, Node, Tree, tag_of

# A longer tree is stored as a tensor, so that the header stays small.
_LONGEST_INLINE_TREE = 1 << 20


@dataclass
class Flat:
    entries: list[Entry]
    values: list[Tensor | NDArray[Any]]
    tree: Tree
    dropped: dict[str, str]
    """Each name that has no entry of its own, and the entry that holds its values."""

    def stored_tree(self) -> str:
        """The text for the header. This may add an entry, so it comes before the entries are written."""
        text = self.tree.dumps()
        # Other readers would take an extra entry among plain weights for an unexpected weight.
        if len(text) <= _LONGEST_INLINE_TREE or self._is_plain_weights():
            return text
        (name,) = _unique_names(["safeckpt.tree"], {entry.name for entry in self.entries})
        self.entries.append(Entry(name, "uint8", (len(text),), device=HOST))
        self.values.append(np.frombuffer(text.encode(), np.uint8))
        return f'{{"entry":{len(self.entries) - 1}}}'

    def _is_plain_weights(self) -> bool:
        root = self.tree.root
        if (tag := tag_of(root)) not in MAPPINGS:
            return False
        return all(tag_of(value) in ("tensors", "tensor", "view") for value in root[MAPPINGS[tag] + 1 :: 2])


def flatten(state: Any, *, dedupe: bool = True) -> Flat:
    """Take `state` apart without copying its tensors. Whatever cannot be saved is refused here."""
    capture = Capture(state, every_name=not dedupe)
    leaves = capture.leaves
    homes = find_homes([leaf.value for leaf in leaves], [leaf.storage for leaf in leaves])  # type: ignore[misc]
    stored = [leaf for n, leaf in enumerate(leaves) if n not in homes or not dedupe]
    unnamed = "" if isinstance(state, dict) else "tensor"
    names = _unique_names([leaf.path or unnamed for leaf in stored], set())
    entries = [_entry(name, leaf) for name, leaf in zip(names, stored, strict=True)]
    indices = {leaf: index for index, leaf in enumerate(stored)}
    borrowed = {leaves[n]: _borrowing(leaves[n], home, indices[leaves[home.tensor]]) for n, home in homes.items()}
    tree = _Finisher(entries, indices, borrowed, capture.repeated).finish(capture.root)
    try:
        tree.check(entries)  # the reader's own check
    except ValueError as error:
        raise Refusal(f"{error}. Flatten it").at("") from None
    values = [leaf.value.array if isinstance(leaf.value, Blob) else leaf.value for leaf in stored]
    dropped = {leaf.path: entries[node[1]].name for leaf, node in borrowed.items() if leaf not in indices}
    return Flat(entries, values, tree, dropped)


def _unique_names(paths: Sequence[str], taken: set[str]) -> list[str]:
    """Each path itself where it can be a name, and with `~2`, `~3`, ... where it cannot."""
    taken = taken | {METADATA}
    names = list(paths)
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


def _entry(name: str, leaf: Leaf) -> Entry:
    value = leaf.value
    if isinstance(value, Blob):
        return Entry(name, value.dtype, value.shape, device=HOST)
    dtype, shape, strides = name_of(value.dtype), tuple(value.shape), value.stride()
    if dtype not in DTYPES:
        raise Refusal(f"safeckpt does not know {value.dtype}. Upgrade safeckpt, or save a view as uint8").at(leaf.path)
    if any(getattr(value, "names", ())):
        raise Refusal("its dimensions have names. Save tensor.rename(None)").at(leaf.path)
    kept = strides != row_major(shape) and 0 not in shape and is_dense(shape, strides)
    return Entry(name, dtype, shape, strides if kept else None, "cpu" if value.is_cpu else str(value.device))


def _borrowing(leaf: Leaf, home: Home, entry: int) -> Node:
    if home.offset is None:
        return ["tensor", entry]
    view = leaf.value
    assert isinstance(view, Tensor)
    return [
        "view",
        entry,
        home.offset,
        name_of(view.dtype),
        ["tuple", *view.shape],
        ["tuple", *view.stride()],
    ]


class _Finisher:
    """Turns a capture's structure into the tree that is stored."""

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
            return self._borrowed.get(node) or [
                "blob" if type(node.value) is Blob else "tensor",
                self._indices[node],
            ]
        if type(node) is not list:
            return node
        if id(node) in self._references:
            return self._references[id(node)]
        finished = self._mapping(node) if node[0] in MAPPINGS else [self._node(child) for child in node]
        if id(node) in self._repeated:
            self._shared.append(finished)
            finished = self._references[id(node)] = ["ref", len(self._shared) - 1]
        return finished

    def _mapping(self, node: Node) -> Node:
        """Keys that are the ends of their tensors' names are not written again: they form runs."""
        first = MAPPINGS[node[0]]
        finished = [self._node(child) for child in node[:first]]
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

"""Finding one's way in a tree without building any of it."""

import difflib
import fnmatch
import re
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import NamedTuple

from safeckpt.errors import CheckpointError, MismatchError, some_of
from safeckpt.format.entries import Entry
from safeckpt.format.tree import MAPPINGS, STATEFUL, Node, Tree, pairs, tag_of, view_fields

# Containers that are held many times over can make a small tree stand for astronomically many paths.
_MOST_PATHS = 20_000_000

TENSOR_TAGS = frozenset(
    {"tensor", "view", "parameter", "variable", "subclass", "flattened", "sparse", "quantized", "jagged"}
)


# For each further kind of container, which of its parts is the dict or the list of its items.
_CONTENTS = {"deque": 1, "Counter": 1} | dict.fromkeys(
    ("defaultdict", "namespace", "namedtuple", "record", "attrdict", "object", "numpy.objects"), 2
)


def joined(path: str, label: str) -> str:
    return f"{path}.{label}" if path else label


def parents(path: str) -> Iterator[str]:
    """`a` and `a.b`, for `a.b.c`."""
    return (path[: dot.start()] for dot in re.finditer(r"\.", path))


def label_of(key: object, position: int) -> str:
    """A key as part of a path. An unusual key goes by position, since its repr may differ from run to run."""
    plain = isinstance(key, (str, float)) or (isinstance(key, int) and abs(key) < 2**63)
    return str(key) if plain else f"#{position}"


class Child(NamedTuple):
    label: str
    key: Node
    node: Node


class Structure:
    def __init__(self, name: str, tree: Tree, entries: Sequence[Entry]) -> None:
        self._name = name
        self._entries = entries
        self.tree = tree

    def resolve(self, node: Node) -> Node:
        node = node[-1] if tag_of(node) == STATEFUL else node
        return self.tree.shared[node[1]] if tag_of(node) == "ref" else node

    def is_mapping(self, node: Node) -> bool:
        return tag_of(self.resolve(node)) in MAPPINGS

    def is_container(self, node: Node) -> bool:
        tag = tag_of(self.resolve(node))
        return tag in MAPPINGS or tag in _CONTENTS or tag in ("list", "tuple")

    def is_tensor(self, node: Node) -> bool:
        return tag_of(self.resolve(node)) in TENSOR_TAGS

    def children(self, node: Node) -> list[Child]:
        """What a dict, a list or a tuple holds. Nothing for any other node."""
        node = self.resolve(node)
        if tag_of(node) in MAPPINGS:
            return [Child(_label(key, n), key, value) for n, (key, value) in enumerate(pairs(node, self._entries))]
        if tag_of(node) in ("list", "tuple"):
            return [Child(str(n), n, item) for n, item in enumerate(node[1:])]
        return []

    def contents(self, node: Node) -> list[Child]:
        """As `children`, and for any other container too, such as a namespace or a data class."""
        node = self.resolve(node)
        if tag_of(node) in _CONTENTS and len(node) > _CONTENTS[node[0]]:
            inner = node[_CONTENTS[node[0]]]
            # The state of an object with slots is a pair of dicts.
            parts = inner[1:] if (node[0], tag_of(inner)) == ("object", "tuple") else [inner]
            return [child for part in parts for child in self.children(part)]
        return self.children(node)

    def as_mapping(self, node: Node) -> Node:
        """An attribute dict's items, as a dict. Any other node itself."""
        resolved = self.resolve(node)
        return resolved[2] if tag_of(resolved) == "attrdict" and len(resolved) > 2 else node

    def by_label(self, node: Node) -> dict[str, Node]:
        return {child.label: child.node for child in self.children(node)}

    def is_optimizer_state(self, node: Node) -> bool:
        parts = self.by_label(node) if self.is_mapping(node) else {}
        groups = self.children(parts.get("param_groups"))
        return "state" in parts and bool(groups) and all("params" in self.by_label(group.node) for group in groups)

    def holds_optimizer_state(self, node: Node, depth: int = 3) -> bool:
        inner = self.children(node) if depth else []
        return self.is_optimizer_state(node) or any(self.holds_optimizer_state(c.node, depth - 1) for c in inner)

    def data(self, node: Node) -> Node:
        """The node of a tensor's values, without what makes it a Parameter."""
        node = self.resolve(node)
        while tag_of(node) in ("parameter", "variable") and len(node) > 1:
            node = self.resolve(node[1])
        return node

    def layout(self, node: Node) -> tuple[str, tuple[int, ...]] | None:
        """The dtype and shape of a plain tensor. None for anything else."""
        node = self.data(node)
        if tag_of(node) in ("tensor", "blob"):
            return self._entries[node[1]].dtype, self._entries[node[1]].shape
        return view_fields(node)[1:3] if tag_of(node) == "view" else None

    def leaves(self, root: Node) -> Iterator[tuple[str, Node]]:
        """Every path that has nothing below it, in order."""
        stack = [("", root)]
        for _ in range(_MOST_PATHS):
            if not stack:
                return
            path, node = stack.pop()
            if children := self.children(node):
                stack += [(joined(path, child.label), child.node) for child in reversed(children)]
            else:
                yield path, self.resolve(node)
        raise CheckpointError(f"it has more than {_MOST_PATHS:,} paths. Load it whole.", path=self._name)

    def entries_under(self, nodes: Iterable[Node], skipped: Container[int] = ()) -> set[int]:
        """The entries that building `nodes` needs, but for the nodes whose ids are `skipped`."""
        needed: set[int] = set()
        followed: set[int] = set()
        stack = list(nodes)
        while stack:
            node = stack.pop()
            tag = None if id(node) in skipped else tag_of(node)
            if tag in ("tensor", "view", "blob"):
                needed.add(node[1])
            elif tag == "tensors" and len(node) == 3:
                needed.update(range(node[1], node[2]))
            elif tag == "ref" and node[1] not in followed:
                followed.add(node[1])
                stack.append(self.resolve(node))
            elif tag is not None:
                stack += node[1:]
        return needed

    def subtree(self, path: str) -> Node:
        """The node at a dotted path. The path may end within dotted keys: `encoder` of `encoder.fc.weight`."""
        found = self._descend(self.tree.root, path) if path else [self.tree.root]
        if not found:
            raise self._not_found(f"entry {path!r}", path)
        return found[0]

    def _descend(self, node: Node, path: str) -> list[Node]:
        children = self.contents(node)
        found = [child.node for child in children if child.label == path]
        for child in children:
            if not found and path.startswith(child.label + "."):
                found = self._descend(child.node, path[len(child.label) + 1 :])
        if not found and self.children(node) and any(child.label.startswith(path + ".") for child in children):
            found = [self.within(self.resolve(node), path)]
        return found

    def within(self, mapping: Node, prefix: str) -> Node:
        """The items of a state dict that are under `prefix`, and their modules' versions, without it."""
        items = []
        for child in self.children(mapping):
            if child.label == prefix or child.label.startswith(prefix + "."):
                items += [child.label[len(prefix) + 1 :], child.node]
        versions = self.versions(mapping)
        return ["OrderedDict", versions and ["dict", "_metadata", self.within(versions, prefix)], *items]

    def versions(self, mapping: Node) -> Node:
        """What a state dict records about each module. None where it is not a module's own."""
        mapping = self.resolve(mapping)
        found = self.by_label(mapping[1]).get("_metadata") if tag_of(mapping) == "OrderedDict" else None
        return self.resolve(found) if self.is_mapping(found) else None

    def selected(self, keys: Sequence[str]) -> Node:
        """The root, with only the paths that `keys` name or match, and all that is below those."""
        paths = [path for path, _ in self.leaves(self.tree.root)]
        literal = {name for path in paths for name in (path, *parents(path))}
        names = {key for key in keys if key in literal}
        patterns = {key: re.compile(fnmatch.translate(key)) for key in keys if key not in names}
        for key, pattern in patterns.items():
            matches = set(filter(pattern.match, literal))
            if not matches:
                raise self._not_found(f"key that matches {key!r}", key)
            names |= matches

        def wanted(path: str) -> bool:
            return path in names or not names.isdisjoint(parents(path))

        if not self.children(self.tree.root):
            raise self._not_found("keys", "")
        return self._pruned(self.tree.root, "", wanted) or ["dict"]

    def _pruned(self, node: Node, path: str, wanted: Callable[[str], bool]) -> Node:
        items = []
        for child in self.children(node):
            inner = joined(path, child.label)
            if wanted(inner):
                items += [child.key, child.node]
            elif part := self._pruned(child.node, inner, wanted):
                items += [child.key, part]
        if not items:
            return None
        # Part of a list becomes a dict, so that its items keep their indices.
        node = self.resolve(node)
        return [*node[:2], *items] if node[0] == "OrderedDict" else ["dict", *items]

    def _not_found(self, what: str, wanted: str) -> MismatchError:
        top = [child.label for child in self.children(self.tree.root)]
        near = difflib.get_close_matches(wanted, [*top[:5000], *(entry.name for entry in self._entries[:5000])], 1)
        hint = f" Did you mean {near[0]!r}?" if near else ""
        return MismatchError(f"there is no {what}. It holds {some_of(top) or 'a single value'}.{hint}", path=self._name)


def _label(key: Node, position: int) -> str:
    if tag_of(key) == "enum" and type(key[-1]) is str:
        return str(key[-1])
    return label_of(key, position)

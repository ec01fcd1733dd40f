"""Taking prefixes off the keys of an open checkpoint's state dicts."""

from collections.abc import Sequence

from safeckpt.errors import MismatchError, some_of
from safeckpt.format.keys import WRAPPER_NAMES
from safeckpt.format.tree import MAPPINGS, Node, tag_of
from safeckpt.tensorio.read.checkpoint import Checkpoint


def stripped(checkpoint: Checkpoint, root: Node, prefixes: Sequence[str]) -> Node:
    """This also changes the checkpoint's shared nodes."""
    stripper = _Stripper(checkpoint, [prefix.removesuffix(".") for prefix in prefixes])
    node = stripper.node(root)
    if unused := [f"{prefix}." for prefix in stripper.prefixes if prefix not in stripper.used]:
        names = [path for path, _ in checkpoint.structure.leaves(root)]
        raise MismatchError(
            f"no key starts with {some_of(unused)}. It holds {some_of(names, 3)}.", path=checkpoint.name
        )
    return node


class _Stripper:
    def __init__(self, checkpoint: Checkpoint, prefixes: list[str]) -> None:
        self._name, self._structure = checkpoint.name, checkpoint.structure
        self.prefixes = prefixes
        self.used: set[str] = set()
        self._done: set[int] = set()

    def node(self, node: Node) -> Node:
        tag, shared = tag_of(node), self._structure.tree.shared
        if tag == "ref" and node[1] not in self._done:
            self._done.add(node[1])
            shared[node[1]] = self.node(shared[node[1]])
        if tag in ("list", "tuple"):
            return [tag, *map(self.node, node[1:])]
        if tag not in MAPPINGS:
            return node
        head, items, sources = node[: MAPPINGS[tag]], [], dict[str, str]()
        for child in self._structure.children(node):
            key = child.key
            if type(key) is str:
                key = self._key(key)
                if sources.setdefault(key, child.key) != child.key:
                    raise MismatchError(
                        f"{sources[key]!r} and {child.key!r} would both become {key!r}. Strip less, or "
                        "choose an entry.",
                        path=self._name,
                    )
            items += [key, self.node(child.node)]
        if (versions := self._structure.versions(node)) is not None:
            # A wrapper and its child get one name. The child comes later, and its version is the one that counts.
            named = {self._key(f"{c.label}.").removesuffix("."): c.node for c in self._structure.children(versions)}
            head[1] = ["dict", "_metadata", ["OrderedDict", None, *(part for item in named.items() for part in item)]]
        return [*head, *items]

    def _key(self, key: str) -> str:
        """Each prefix goes once, in any order, and a wrapper's name wherever it stands."""
        for name in WRAPPER_NAMES.intersection(self.prefixes, key.split(".")):
            self.used.add(name)
            key = ".".join(part for part in key.split(".") if part != name)
        left = list(self.prefixes)
        while (prefix := next((each for each in left if key.startswith(f"{each}.")), None)) is not None:
            self.used.add(prefix)
            left.remove(prefix)
            key = key[len(prefix) + 1 :]
        return key

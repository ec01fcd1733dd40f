"""Part of an open checkpoint as flat records whose values are still in the source."""

from collections.abc import Callable, Container

import torch

from safeckpt.core.capture import Leaf
from safeckpt.core.flat import Finisher, Flat, unique_names
from safeckpt.core.internals import quantized
from safeckpt.core.kinds.torch_values import constant, name_of
from safeckpt.core.tensors import transfer
from safeckpt.errors import UnsupportedValueError
from safeckpt.format.deferred import refuse_unreadable
from safeckpt.format.entries import Entry
from safeckpt.format.structure import joined
from safeckpt.format.tree import MAPPINGS, Node, tag_of
from safeckpt.tensorio.read.checkpoint import Checkpoint
from safeckpt.tensorio.read.compare import StoredBytes

CASTABLE = ("float16", "bfloat16", "float32", "float64")


def checked_dtype(dtype: torch.dtype | str | None) -> torch.dtype | None:
    if dtype is not None and name_of(dtype) not in CASTABLE:
        raise ValueError(f"dtype is {dtype!r}. Pass one of {', '.join(CASTABLE)}.")
    return None if dtype is None else constant(name_of(dtype))


def extract(
    checkpoint: Checkpoint,
    root: Node,
    *,
    every_name: bool,
    dtype: torch.dtype | None,
    name_prefix: str = "",
    kept: Container[str] = (),
) -> Flat:
    """`name_prefix` is as for `flatten`. The paths in `kept` keep their dtype."""
    return _Extraction(checkpoint, every_name, dtype, kept).flat(root, name_prefix)


class _Extraction:
    def __init__(
        self, checkpoint: Checkpoint, every_name: bool, dtype: torch.dtype | None, kept: Container[str]
    ) -> None:
        self._kept = kept
        self._checkpoint = checkpoint
        self._structure = checkpoint.structure
        self._every_name = every_name
        self._dtype = None if dtype is None else name_of(dtype)
        self._leaves: list[Leaf] = []
        """Each with the source's node as its value, and the dtype to write as its storage."""
        self._shared: dict[int, Node] = {}
        self._repeated: set[int] = set()

    def flat(self, root: Node, name_prefix: str) -> Flat:
        structure = self._walk(root, "", castable=True)
        firsts: dict[tuple[str, object], Leaf] = {}
        for leaf in self._leaves:
            firsts.setdefault((repr(leaf.value), leaf.storage), leaf)
        homes: dict[Leaf, tuple[Leaf, Node]] = {}
        for leaf in self._leaves:
            node = leaf.value
            base = firsts.get((repr(["tensor", node[1]]), None)) if node[0] == "view" and not leaf.storage else None
            if base is not None:
                homes[leaf] = base, node
            elif (first := firsts[repr(node), leaf.storage]) is not leaf:
                homes[leaf] = first, ["tensor", None]
        stored = [leaf for leaf in self._leaves if self._every_name or leaf not in homes]
        indices = {leaf: index for index, leaf in enumerate(stored)}
        names = unique_names([leaf.path.removeprefix(name_prefix) or "tensor" for leaf in stored], set())
        entries = [self._entry(name, leaf) for name, leaf in zip(names, stored, strict=True)]
        borrowed = {leaf: [node[0], indices[home], *node[2:]] for leaf, (home, node) in homes.items()}
        tree = Finisher(entries, indices, borrowed, self._repeated).finish(structure)
        return Flat(entries, [self._filler(leaf) for leaf in stored], tree, {})

    def _walk(self, node: Node, path: str, *, castable: bool) -> Node:
        """The structure with leaves for tensors. The parts of a value, such as its scales, are not castable."""
        tag = tag_of(node)
        if tag in ("tensor", "view", "blob"):
            layout = self._structure.layout(node)
            assert layout is not None
            cast = castable and tag != "blob" and layout[0] in CASTABLE and layout[0] != self._dtype
            # bfloat16 cannot count past 256.
            cast = cast and path.rpartition(".")[2] != "step" and path not in self._kept
            self._leaves.append(Leaf(path, node, self._dtype if cast else None))
            return self._leaves[-1]
        if tag == "ref":
            if node[1] in self._shared:
                self._repeated.add(id(self._shared[node[1]]))
                if self._every_name and self._structure.layout(node):
                    self._walk(self._structure.data(node), path, castable=castable)
            else:
                self._shared[node[1]] = self._walk(self._structure.resolve(node), path, castable=castable)
            return self._shared[node[1]]
        if tag in MAPPINGS:
            # In float16, second moments would be flushed to zero.
            castable = castable and not self._structure.is_optimizer_state(node)
            walked = [self._walk(part, path, castable=False) for part in node[: MAPPINGS[tag]]]
            children = self._structure.children(node)
            packed = quantized.packed_among([child.label for child in children]) if self._dtype else ()
            for child in children:
                inner = joined(path, child.label)
                walked += (
                    self._walk(child.key, inner, castable=False),
                    self._walk(child.node, inner, castable=castable and child.label not in packed),
                )
            return walked
        if tag in ("list", "tuple"):
            return [
                tag,
                *(self._walk(item, joined(path, str(n)), castable=castable) for n, item in enumerate(node[1:])),
            ]
        if tag is None:
            return node
        refuse_unreadable(node, self._checkpoint.name, path)
        return [self._walk(part, path, castable=castable and tag in ("parameter", "variable")) for part in node]

    def _entry(self, name: str, leaf: Leaf) -> Entry:
        source, layout = self._checkpoint.entries[leaf.value[1]], self._structure.layout(leaf.value)
        assert layout is not None
        strides = None if leaf.value[0] == "view" else source.strides
        return Entry(name, str(leaf.storage or layout[0]), layout[1], strides, source.device)

    def _filler(self, leaf: Leaf) -> Callable[[int, memoryview], None]:
        stored, layout = StoredBytes(self._checkpoint, leaf.value), self._structure.layout(leaf.value)
        if leaf.storage is None or layout is None:
            return stored
        old, new = constant(layout[0]), constant(str(leaf.storage))

        def fill(start: int, out: memoryview) -> None:
            raw = torch.empty(len(out) // new.itemsize * old.itemsize, dtype=torch.uint8, device="cpu")
            stored(start // new.itemsize * old.itemsize, raw.numpy().data)
            values = raw.view(old)
            cast = values.to(new)
            if not cast.isfinite().all() and (cast.isinf() & values.isfinite()).any():
                raise UnsupportedValueError(
                    f"{leaf.path!r} has values too large for {name_of(new)}, which would "
                    "become infinite. Choose a dtype with a wider range.",
                    path=self._checkpoint.name,
                )
            transfer.gather(cast, 0, out)

        return fill

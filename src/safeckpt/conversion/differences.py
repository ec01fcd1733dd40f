"""Comparing parts of two open checkpoints by dotted path."""

from dataclasses import dataclass

import torch

from safeckpt.core.kinds.torch_values import name_of
from safeckpt.errors import CorruptCheckpointError, some_of
from safeckpt.format.deferred import refuse_unreadable
from safeckpt.format.tree import MAPPINGS, Node, pairs, plain_value, tag_of
from safeckpt.layouts.opening import open_checkpoint
from safeckpt.runtime import progress
from safeckpt.tensorio.read.checkpoint import Checkpoint
from safeckpt.tensorio.read.compare import largest_difference, with_same_bytes


@dataclass(frozen=True)
class Difference:
    description: str
    largest: float | None = None
    """For tensors of one shape, the largest absolute difference between two elements."""


class ElementsDiffer(Difference):
    """Two tensors have one shape and dtype, and other values."""


@dataclass(frozen=True)
class DiffReport:
    only_in_a: list[str]
    only_in_b: list[str]
    changed: dict[str, Difference]

    @property
    def equal(self) -> bool:
        return not (self.only_in_a or self.only_in_b or self.changed)


def differences(
    left: Checkpoint, a: Node, right: Checkpoint, b: Node, cast: torch.dtype | None = None, *, is_copy: bool = False
) -> DiffReport:
    """Where the right has the dtype `cast`, the left counts as it would after that cast."""
    ours, theirs = _leaves(left, a), _leaves(right, b)
    comparison = _Comparison(left, right, cast)
    progress.expect(sum(left.entries[index].nbytes for index in left.structure.entries_under([a])))
    both = {path: (node, theirs[path]) for path, node in ours.items() if path in theirs}
    same = _with_same_bytes(left, right, both) if is_copy else set()
    found = {path: comparison.difference(*nodes) for path, nodes in both.items() if path not in same}
    return DiffReport(
        [path for path in ours if path not in theirs],
        [path for path in theirs if path not in ours],
        {path: difference for path, difference in found.items() if difference},
    )


def _with_same_bytes(left: Checkpoint, right: Checkpoint, both: dict[str, tuple[Node, Node]]) -> set[str]:
    """The quick way, where few are expected to differ."""
    indices = {}
    for path, (ours, theirs) in both.items():
        a, b = left.structure.data(ours), right.structure.data(theirs)
        if tag_of(a) == tag_of(b) == "tensor" and left.structure.layout(a) == right.structure.layout(b):
            indices[path] = b[1], a[1]
    partners = dict(indices.values())
    same = with_same_bytes(left, right, partners)
    return {path for path, (theirs, ours) in indices.items() if theirs in same and partners[theirs] == ours}


def check_copy(source: Checkpoint, node: Node, path: str, cast: torch.dtype | None = None) -> None:
    """Raise unless the checkpoint at `path` holds what `node` does."""
    with open_checkpoint(path) as copy:
        report = differences(source, node, copy, copy.root, cast, is_copy=True)
    if not report.equal:
        odd = some_of([*report.changed, *report.only_in_a, *report.only_in_b])
        raise CorruptCheckpointError(
            f"what was written differs from {source.name} in {odd}. Do not use it. If nothing changed either "
            "of them meanwhile, please report this.",
            path=path,
        )


def _leaves(checkpoint: Checkpoint, root: Node) -> dict[str, Node]:
    leaves: dict[str, Node] = {}
    for path, node in checkpoint.structure.leaves(root):
        if checkpoint.unreadable:  # two such values would pass for equal
            _refuse_unreadable_within(checkpoint, node, path)
        while path in leaves:  # as for the keys 1 and "1"
            path += "~"
        leaves[path] = node
    return leaves


def _refuse_unreadable_within(checkpoint: Checkpoint, node: Node, path: str) -> None:
    refuse_unreadable(node := checkpoint.structure.resolve(node), checkpoint.name, path)
    for part in node[1:] if tag_of(node) else ():
        _refuse_unreadable_within(checkpoint, part, path)


class _Comparison:
    def __init__(self, left: Checkpoint, right: Checkpoint, cast: torch.dtype | None) -> None:
        self._cast = cast
        self._left = left
        self._right = right
        self._shared: dict[tuple[int, int], bool] = {}

    def difference(self, a: Node, b: Node) -> Difference | None:
        first, second = self._left.structure.layout(a), self._right.structure.layout(b)
        if first is None or second is None:
            if self._same(self._left.structure.data(a), self._right.structure.data(b)):
                return None
            before, after = plain_value(a), plain_value(b)
            return Difference("the values differ" if repr(before) == repr(after) else f"{before!r} against {after!r}")
        if first[1] != second[1]:
            return Difference(f"shape {list(first[1])} against {list(second[1])}")
        cast = self._cast if self._cast is not None and second[0] == name_of(self._cast) != first[0] else None
        largest = largest_difference(self._left, a, self._right, b, cast)
        if first[0] != second[0] and cast is None:
            return Difference(f"{first[0]} against {second[0]}", largest or 0.0)
        # Which NaN a cast gives depends on where in a vector it stands.
        return (
            None
            if largest is None or (cast is not None and not largest)
            else ElementsDiffer(f"the values differ by up to {largest:g}", largest)
        )

    def _same(self, a: Node, b: Node) -> bool:
        """Whether two nodes stand for one value, which needs none of their classes."""
        if tag_of(a) == tag_of(b) == "ref":
            if (a[1], b[1]) not in self._shared:
                self._shared[a[1], b[1]] = self._same(self._left.structure.resolve(a), self._right.structure.resolve(b))
            return self._shared[a[1], b[1]]
        a, b = self._left.structure.resolve(a), self._right.structure.resolve(b)
        if self._left.structure.layout(a) and self._right.structure.layout(b):
            return self.difference(a, b) is None
        if tag_of(a) in MAPPINGS and tag_of(b) in MAPPINGS:
            a, b = _by_key(self._left, a), _by_key(self._right, b)
        if type(a) is not list or type(b) is not list:
            return repr(a) == repr(b)
        return len(a) == len(b) and all(self._same(x, y) for x, y in zip(a, b, strict=True))


def _by_key(checkpoint: Checkpoint, mapping: Node) -> Node:
    ordered = sorted(pairs(mapping, checkpoint.entries), key=lambda pair: repr(pair[0]))
    return ["dict", *(part for pair in ordered for part in pair)]

"""An open checkpoint, of any format and any number of files: what it holds, and ways to read it. No torch."""

import bisect
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate
from typing import Any, TypeAlias

from safeckpt.errors import CheckpointError, CorruptCheckpointError, MismatchError, damaged
from safeckpt.format import json_text
from safeckpt.format.dtypes import DTYPES
from safeckpt.format.entries import HOST, Entry
from safeckpt.format.header import read_header
from safeckpt.format.manifest import Manifest
from safeckpt.format.structure import Structure
from safeckpt.format.tree import Node, Tree, tag_of
from safeckpt.runtime import progress
from safeckpt.storage.common.interface import Source
from safeckpt.tensorio.blocks import BLOCK, Buffers
from safeckpt.tensorio.read.reader import Reader, Target, bytes_needed

Fill: TypeAlias = Callable[[int, memoryview], None]
"""Fills a buffer with an entry's row-major bytes, from an offset."""
OnDamage: TypeAlias = Callable[[CorruptCheckpointError], None]


class Part(ABC):
    """One file's entries."""

    name: str
    entries: list[Entry]
    size: int
    unchecked: str | None = None
    """Why its values cannot be checked, if they cannot."""

    @property
    def files(self) -> dict[str, int]:
        """With their sizes."""
        return {self.name: self.size}

    @abstractmethod
    def read(
        self, targets: Mapping[int, Target], ring: Buffers | None, shared: bool, on_damage: OnDamage | None
    ) -> None: ...

    @abstractmethod
    def read_range(self, index: int, start: int, out: memoryview) -> None:
        """Fill `out` with an entry's row-major bytes from `start`."""

    @abstractmethod
    def mapped(self, index: int) -> Any:
        """The entry where it lies, as bytes or as a tensor. None where it would have to be read."""


class SafetensorsPart(Part):
    def __init__(self, source: Source, *, verify: bool) -> None:
        self.name = source.name
        self.header = read_header(source, verify=verify)
        self.entries = self.header.entries
        self.size = self.header.file_size
        self.unchecked = "it has no checksums" if self.header.checksums is None else None
        self._source = source
        self._verify = verify

    def read(
        self, targets: Mapping[int, Target], ring: Buffers | None, shared: bool, on_damage: OnDamage | None
    ) -> None:
        reader = Reader(self._source, self.header, verify=self._verify, on_damage=on_damage)
        reader.read(targets, ring, shared=shared)

    def read_range(self, index: int, start: int, out: memoryview) -> None:
        Reader(self._source, self.header, verify=self._verify).read_range(index, start, out)

    @cached_property
    def _mapping(self) -> memoryview | None:
        return self._source.mapping()

    def mapped(self, index: int) -> memoryview | None:
        start = self.header.data_start + self.entries[index].start
        return None if self._mapping is None else self._mapping[start : start + self.entries[index].nbytes]


@dataclass(eq=False)
class Checkpoint:
    name: str
    format: str
    parts: list[Part]
    make_tree: Callable[["Checkpoint"], Tree]
    metadata: dict[str, str] = field(default_factory=dict)
    guessed_ties: frozenset[str] = frozenset()
    """Names that a foreign file's metadata ties to others. Its writer records a mere view in the same way."""
    master_names: Mapping[str, str] = field(default_factory=dict)
    """For weights in a file with keys of its own, or with no record of ties: their names among ZeRO's masters."""
    folder: str | None = None
    """Where its configs would be."""
    has_entry_files: bool = False
    """Whether it is a training checkpoint, ours or not, whose entries are files of their own."""
    manifest: Manifest | None = None
    lent: Mapping[int, Any] = field(default_factory=dict)
    """For a dry run, live tensors that stand for entries, so that nothing is copied."""
    relocated: dict[int, Fill] = field(default_factory=dict)
    """The entries whose values an earlier release stored under other names, and how to read those."""
    refused: dict[int, str] = field(default_factory=dict)
    """The entries that an earlier release stored wrongly for good, each with the reason."""
    unreadable: Mapping[str, CheckpointError] = field(default_factory=dict)
    """By path, the values of another tool's file that cannot be loaded, each with the error for it."""

    def __post_init__(self) -> None:
        self.entries = [entry for part in self.parts for entry in part.entries]
        self.built: set[int] = set()
        """The entries that have been read whole into new tensors, and so need no check of their own."""
        self._firsts = [0, *accumulate(len(part.entries) for part in self.parts)]

    @cached_property
    def structure(self) -> Structure:
        return Structure(self.name, self.make_tree(self), self.entries)

    @property
    def root(self) -> Node:
        return self.structure.tree.root

    @cached_property
    def has_checksums(self) -> bool:
        return any(part.unchecked is None for part in self.parts)

    @cached_property
    def widest_views(self) -> dict[int, int]:
        """By entry, the element size of its widest view. Memory that is not aligned for that crashes a kernel."""
        sizes, nodes = dict[int, int](), [self.root, *self.structure.tree.shared]
        while nodes:
            if tag_of(node := nodes.pop()) == "view":
                sizes[node[1]] = max(sizes.get(node[1], 1), DTYPES[node[3]].itemsize)
            elif tag_of(node):
                nodes += node[1:]
        return sizes

    def _locate(self, index: int) -> tuple[int, int]:
        number = bisect.bisect_right(self._firsts, index) - 1
        return number, index - self._firsts[number]

    def read(
        self,
        targets: Mapping[int, Target],
        ring: Buffers | None = None,
        *,
        shared: bool = False,
        on_damage: OnDamage | None = None,
    ) -> None:
        """The arguments are those of `Reader`."""
        if progress.is_counted():
            progress.expect(bytes_needed(self.entries, targets))
        if self.relocated or self.refused:
            moved = {
                n: to for n, to in targets.items() if to is not None and (n in self.relocated or n in self.refused)
            }
            read_in_blocks(self.entries, moved, self.read_range, ring)
            targets = {index: target for index, target in targets.items() if index not in moved}
        if len(self.parts) == 1:
            self.parts[0].read(targets, ring, shared, on_damage)
            return
        by_part: dict[int, dict[int, Target]] = defaultdict(dict)
        for index, target in targets.items():
            number, within = self._locate(index)
            by_part[number][within] = target
        for number in sorted(by_part):
            self.parts[number].read(by_part[number], ring, shared, on_damage)

    def check(self, on_damage: OnDamage | None = None, *, cached: bool = False) -> None:
        """Read every byte and the structure, and keep nothing, unless they are to be `cached` for a load."""
        self.read(dict.fromkeys(range(len(self.entries))), shared=cached, on_damage=on_damage)
        self.make_tree(self)

    def read_range(self, index: int, start: int, out: memoryview) -> None:
        if index in self.refused:
            raise MismatchError(f"{self.refused[index]}", path=self.name)
        if index in self.relocated:
            self.relocated[index](start, out)
            return
        number, within = self._locate(index)
        self.parts[number].read_range(within, start, out)

    def mapped(self, index: int) -> Any:
        number, within = self._locate(index)
        return None if index in self.relocated or index in self.refused else self.parts[number].mapped(within)


def read_in_blocks(
    entries: Sequence[Entry],
    targets: Mapping[int, Target],
    read_range: Callable[[int, int, memoryview], None],
    ring: Buffers | None,
) -> None:
    """`Part.read`, for a source that can only give ranges."""
    buffers = ring or Buffers(BLOCK)
    for index, target in targets.items():
        if target is None:  # there is nothing left to check
            continue
        span = range(entries[index].nbytes) if isinstance(target, memoryview) else target.span
        for start in span[::BLOCK]:
            if isinstance(target, memoryview):
                read_range(index, start, target[start : start + BLOCK])
            else:
                buffer = buffers.take()
                read_range(index, start, data := buffer[: min(BLOCK, span.stop - start)])
                (target.queue if buffers.non_blocking else target)(start, data)
                buffers.give_back_once_copied(buffer)
        progress.advance(len(span))


def stored_tree(checkpoint: Checkpoint) -> Tree:
    """The tree of one of our own checkpoints, which the first file's header holds or points to."""
    first = checkpoint.parts[0]
    assert isinstance(first, SafetensorsPart)
    try:
        stored = json_text.loads(first.header.own["tree"])
        if "entry" in stored:
            if stored["entry"] < 0 or checkpoint.entries[stored["entry"]].device != HOST:
                raise ValueError("it is not where the header says")
            text = bytearray(checkpoint.entries[stored["entry"]].nbytes)
            checkpoint.read({stored["entry"]: memoryview(text)})
            stored = json_text.loads(text.decode())
        tree = Tree(stored["root"], stored["shared"])
        tree.check(checkpoint.entries)
    except (ValueError, TypeError, LookupError) as error:
        raise damaged(first.name, f"the structure is not valid: {error}.") from error
    return tree


def combined(
    name: str, format: str, members: Sequence[Checkpoint], make_root: Callable[[Structure, list[Node]], Node]
) -> Checkpoint:
    """Several checkpoints as one, whose root is made from the members' roots."""

    def make_tree(whole: Checkpoint) -> Tree:
        tree, roots, first = Tree(None), [], 0
        for member in members:
            own, shared = member.structure.tree, len(tree.shared)
            tree.shared += [_shifted(node, first, shared) for node in own.shared]
            roots.append(_shifted(own.root, first, shared))
            first += len(member.entries)
        tree.root = make_root(Structure(name, tree, whole.entries), roots)
        return tree

    parts = [part for member in members for part in member.parts]
    ties = frozenset().union(*(member.guessed_ties for member in members))
    unreadable = {path: error for member in members for path, error in member.unreadable.items()}
    metadata = dict(members[0].metadata) if members else {}
    return Checkpoint(name, format, parts, make_tree, metadata, ties, unreadable=unreadable)


def _shifted(node: Node, entries: int, shared: int) -> Node:
    tag = tag_of(node)
    if tag in ("tensor", "view", "blob", "ref"):
        return [tag, node[1] + (shared if tag == "ref" else entries), *node[2:]]
    if tag == "tensors":
        return [tag, *(bound + entries for bound in node[1:])]
    return node if tag is None else [_shifted(child, entries, shared) for child in node]

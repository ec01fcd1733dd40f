"""An open checkpoint: what it holds, and a way to read any of it. Needs no torch."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from safeckpt.engine.buffers import Allocator
from safeckpt.engine.reader import Reader, Target
from safeckpt.errors import RESTORE, CorruptCheckpointError
from safeckpt.format import json_text
from safeckpt.format.entries import HOST
from safeckpt.format.header import read_header
from safeckpt.format.tree import Tree, flat_tree
from safeckpt.storage.base import Source
from safeckpt.storage.places import Place, open_source


class Checkpoint:
    def __init__(self, source: Source, *, verify: bool) -> None:
        self.name = source.name
        self._source = source
        self._verify = verify
        self.header = read_header(source, verify=verify)
        self.entries = self.header.entries

    def read(
        self,
        targets: Mapping[int, Target],
        allocate: Allocator | None = None,
        *,
        shared: bool = False,
        on_damage: Callable[[CorruptCheckpointError], None] | None = None,
    ) -> None:
        reader = Reader(self._source, self.header, verify=self._verify, on_damage=on_damage)
        reader.read(targets, allocate, shared=shared)

    def read_tree(self) -> Tree:
        if not self.header.own:
            return flat_tree(len(self.entries))
        try:
            stored = json_text.loads(self.header.own["tree"])
            if "entry" in stored:
                stored = json_text.loads(self._read_text(stored["entry"]))
            tree = Tree(stored["root"], stored["shared"])
            tree.check(self.entries)
        except (ValueError, TypeError, LookupError) as error:
            raise CorruptCheckpointError(f"{self.name}: the structure is not valid: {error}. {RESTORE}") from error
        return tree

    def _read_text(self, index: int) -> str:
        if self.entries[index].device != HOST:
            raise ValueError("it is not where the header says")
        text = bytearray(self.entries[index].nbytes)
        self.read({index: memoryview(text)})
        return text.decode()


@contextmanager
def open_checkpoint(f: Place, *, verify: bool = True) -> Iterator[Checkpoint]:
    with open_source(f) as source:
        checkpoint = Checkpoint(source, verify=verify)
        yield checkpoint
        source.leave_at(checkpoint.header.file_size)

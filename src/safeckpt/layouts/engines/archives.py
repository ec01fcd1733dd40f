"""The torch.save files of one open checkpoint, and what the readers of each engine's files share."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

from safeckpt.core.computed import values_of
from safeckpt.errors import CheckpointError, CorruptCheckpointError, damaged
from safeckpt.format.deferred import Deferred
from safeckpt.layouts.engines.names import not_read
from safeckpt.layouts.files.opener import Opener, kind_of
from safeckpt.layouts.torch_save.archive import Archive, blaming_the_file
from safeckpt.layouts.torch_save.contents import Contents
from safeckpt.layouts.torch_save.stand_ins import StandIns
from safeckpt.layouts.torch_save.stored import remembering
from safeckpt.layouts.torch_save.values import value_in
from safeckpt.storage import fs
from safeckpt.storage.common.interface import Source
from safeckpt.storage.common.streams import Window

# Each takes about a kilobyte, and a millisecond to parse again.
_REMEMBERED_CHUNKS = 20_000


class Archives:
    def __init__(self, opener: Opener) -> None:
        self.verify = opener.verify
        self.stand_ins = StandIns()
        self.remembered = remembering()
        self.chunk = lru_cache(_REMEMBERED_CHUNKS)(self.value)
        self.sizes: dict[str, int] = {}
        self.unchecked: dict[str, str] = {}
        """The files that have no CRCs, each with the reason."""
        self.listed: list[Callable[[], Iterable[tuple[str, int, int | None]]]] = []
        """Each gives the places of archives, as `contents` takes them, for a check of every byte."""
        self._files, self._sources = opener.files, dict[str, Source]()
        self._checked: set[tuple[str, int]] | None = set() if opener.verify else None

    def source(self, path: str) -> Source:
        if path not in self._sources:
            try:
                self._sources[path] = self._files.enter_context(fs.open_file(path))
            except FileNotFoundError:
                raise missing(path) from None
            self.sizes[path] = self._sources[path].extent(2**63)
        return self._sources[path]

    def contents(self, path: str, start: int = 0, size: int | None = None) -> Contents:
        source = self.source(path) if size is None else Window(self.source(path), start, size)
        is_legacy = size is None and source.extent(1) and source.read(0, 1) == b"\x80" and kind_of(source) == "legacy"
        contents = Contents(source, None if is_legacy else Archive(source), self._checked)
        if contents.unchecked:
            self.unchecked[path] = contents.unchecked
        return contents

    def value(self, path: str, start: int = 0, size: int | None = None) -> Any:
        if size is None:
            self.listed.append(lambda: [(path, 0, None)])
        return value_in(self.contents(path, start, size), self.stand_ins)

    def damage(self) -> Iterator[CorruptCheckpointError]:
        """In any record that has not been checked yet, whether a tensor needs it or not."""
        for place in (place for places in self.listed for place in places()):
            try:
                with blaming_the_file(place[0], "it is damaged"):
                    for name in (contents := self.contents(*place)).names:
                        contents.storage(name).check()
            except CorruptCheckpointError as error:
                yield error


@contextmanager
def as_expected(path: str, tool: str) -> Iterator[None]:
    """A pickle that has passed its CRC and has another structure is not damaged, but of a kind that we do not know."""
    try:
        yield
    except CheckpointError:
        raise
    except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RuntimeError) as error:
        raise not_read(path, f"{tool} wrote it in an unknown form ({error!r})") from error


def missing(path: str) -> CorruptCheckpointError:
    return damaged(path, "this rank's file is missing, so a save or a copy did not finish.", "missing-file")


def of_another_step(path: str, evidence: str) -> CorruptCheckpointError:
    advice = "Put the files of one save together, or use another checkpoint."
    return CorruptCheckpointError(f"it is from another step than the others: {evidence}.", path=path, advice=advice)


def require_one_step(marks: Mapping[str, Hashable], what: str, likeliest: Hashable = None) -> None:
    """`marks` has, by file, something that all of one save share. `likeliest` decides between equal numbers."""
    counts = Counter(marks.values())
    usual = max(counts, key=lambda mark: (counts[mark], mark == likeliest), default=None)
    for path in (path for path, mark in marks.items() if mark != usual):
        other = next(name for name, mark in marks.items() if mark == usual)
        raise of_another_step(path, f"its {what} is {marks[path]}, and that of {other} is {usual}")


def as_number(value: Any) -> int | float | None:
    """Steps are counted in tensors, ints and floats alike."""
    if isinstance(value, Deferred) and value.numel == 1:
        value = values_of(value, 0, 1).item()
    if type(value) not in (int, float) or value != value:
        return None
    return int(value) if value % 1 == 0 else float(value)

"""What stands in a state for a value that is not in memory."""

import math
from dataclasses import dataclass
from typing import Any

from safeckpt.errors import CheckpointError, UnsafePickleError, UnsupportedValueError
from safeckpt.format.dtypes import DTYPES
from safeckpt.format.tree import UNREADABLE, Node, tag_of


class Deferred:
    """A plain tensor whose values are read, or computed, when they are asked for."""

    __slots__ = ()
    dtype: str
    shape: tuple[int, ...]
    device: str

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.numel * DTYPES[self.dtype].itemsize

    def __call__(self, start: int, out: memoryview) -> None:
        """Fill `out` with its row-major bytes from `start`, in whole elements."""
        raise NotImplementedError

    def check(self) -> None:
        """Raise if what it would be read from is damaged."""


@dataclass(eq=False)
class Unreadable:
    """A value of another tool's file that cannot be loaded. Only whoever asks for it gets an error."""

    reason: str
    advice: str = ""
    needs_code: bool = False

    @property
    def node(self) -> Node:
        return [UNREADABLE, self.reason, self.advice, self.needs_code]

    def error(self, file: str, path: str = "") -> CheckpointError:
        kind = UnsafePickleError if self.needs_code else UnsupportedValueError
        if not path:
            return kind(self.reason, path=file, advice=self.advice)
        advice = f"{self.advice} To take the rest, choose it with keys= or entry=, or use load_into.".lstrip()
        return kind(f"cannot load {path!r}: {self.reason}", path=file, advice=advice, key=path)


@dataclass(eq=False)
class NamedState:
    """An optimizer's state, with each parameter's module and name."""

    state: dict[str, Any]
    names: list[tuple[str, str]]


def refuse_unreadable(node: Node, file: str, path: str) -> None:
    if tag_of(node) == UNREADABLE and len(node) == 4:
        raise Unreadable(str(node[1]), str(node[2]), bool(node[3])).error(file, path)

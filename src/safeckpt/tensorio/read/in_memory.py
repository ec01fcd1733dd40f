"""A flattened state, read as if it were a file."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from safeckpt.core.flat import Flat
from safeckpt.core.tensors import transfer
from safeckpt.tensorio.blocks import Allocator
from safeckpt.tensorio.read.checkpoint import OnDamage, Part, read_in_blocks
from safeckpt.tensorio.read.reader import Target


class MemoryPart(Part):
    def __init__(self, name: str, flat: Flat, *, size: int = 0, unchecked: str | None = None) -> None:
        self.name = name
        self.entries = flat.entries
        self.size = size
        self.unchecked = unchecked
        self._values = flat.values

    def read(
        self, targets: Mapping[int, Target], allocate: Allocator | None, shared: bool, on_damage: OnDamage | None
    ) -> None:
        read_in_blocks(self.entries, targets, self.read_range, allocate)

    def read_range(self, index: int, start: int, out: memoryview) -> None:
        transfer.gather(self._values[index], start, out)

    def mapped(self, index: int) -> Any:
        value = self._values[index]
        return value if isinstance(value, Tensor) and transfer.host_bytes(value) is not None else None

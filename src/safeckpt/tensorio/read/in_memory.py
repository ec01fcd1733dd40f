"""A flattened state, read as if it were a file."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from safeckpt.core.flat import Flat
from safeckpt.core.tensors import transfer
from safeckpt.errors import CorruptCheckpointError
from safeckpt.format.deferred import Deferred
from safeckpt.tensorio.blocks import Buffers
from safeckpt.tensorio.read.checkpoint import Checkpoint, OnDamage, Part, read_in_blocks
from safeckpt.tensorio.read.reader import Target


class MemoryPart(Part):
    def __init__(
        self, name: str, flat: Flat, *, size: int = 0, unchecked: str | None = None, files: dict[str, int] | None = None
    ) -> None:
        """`files` are those that its deferred tensors lie in, where that is not `name`."""
        self.name = name
        self.entries = flat.entries
        self.size = size
        self.unchecked = unchecked
        self._values = flat.values
        self._files = files

    @property
    def files(self) -> dict[str, int]:
        return super().files if self._files is None else self._files

    def read(
        self, targets: Mapping[int, Target], ring: Buffers | None, shared: bool, on_damage: OnDamage | None
    ) -> None:
        read_in_blocks(self.entries, targets, self.read_range, ring)
        for value in (self._values[index] for index, target in targets.items() if target is None):
            try:
                value.check() if isinstance(value, Deferred) else None
            except CorruptCheckpointError as error:
                if on_damage is None:
                    raise
                on_damage(error)

    def read_range(self, index: int, start: int, out: memoryview) -> None:
        transfer.gather(self._values[index], start, out)

    def mapped(self, index: int) -> Any:
        value = self._values[index]
        return value if isinstance(value, Tensor) and transfer.host_bytes(value) is not None else None


def as_checkpoint(name: str, format: str, flat: Flat, **options: Any) -> Checkpoint:
    """The `options` are those of `MemoryPart`."""
    unreadable = {path: value.error(name, path) for path, value in flat.unreadable.items()}
    return Checkpoint(name, format, [MemoryPart(name, flat, **options)], lambda _: flat.tree, unreadable=unreadable)

"""Where each parameter lies in the flat partitions that ZeRO's ranks saved."""

import math
from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

from safeckpt.errors import damaged
from safeckpt.format.boxes import Box
from safeckpt.layouts.engines.archives import Archives
from safeckpt.layouts.torch_save.stored import Joined, Shard, StoredTensor


class Parameter(NamedTuple):
    name: str
    shape: tuple[int, ...]
    start: int
    """Below stage 3, in the ranks' partitions once they are joined. At stage 3, in each rank's."""

    @property
    def numel(self) -> int:
        return math.prod(self.shape)


class FlatGroup:
    """A parameter group below stage 3, where a rank has one stretch of it. At stage 3, a sub-group, where a rank has a
    stretch of each parameter."""

    def __init__(
        self, shapes: dict[str, tuple[int, ...]], ranks: int, *, is_stage_3: bool, paddings: Sequence[int] | None = None
    ) -> None:
        self._ranks, self._is_stage_3 = ranks, is_stage_3
        counts = [math.prod(shape) for shape in shapes.values()]
        if is_stage_3:
            counts = [-(-count // ranks) for count in counts]
        elif paddings is not None:
            counts = [count + padding for count, padding in zip(counts, paddings, strict=True)]
        *starts, self._length = accumulate(counts, initial=0)
        # Below stage 3 the whole is padded to a multiple of twice the ranks.
        self._partition_size = self._length if is_stage_3 else -(-self._length // (2 * ranks)) * 2
        self.parameters = [Parameter(*item, start) for item, start in zip(shapes.items(), starts, strict=True)]

    def fits(self, partitions: Sequence[object]) -> bool:
        return self._misfit(partitions) is None

    def _misfit(self, partitions: Sequence[object]) -> int | None:
        """The first rank whose partition is not as DeepSpeed makes it."""
        size = self._partition_size  # some buffers are saved with the padding, and some without
        for rank, each in enumerate(partitions):
            lean = size if self._is_stage_3 else min(size, max(0, self._length - rank * size))
            if type(each) is not StoredTensor or not each.is_row_major or not lean <= each.numel <= size:
                return rank
            if each.dtype != getattr(partitions[0], "dtype", None):
                return rank
        return None

    def cut(self, partitions: Sequence[Any], paths: Sequence[str], archives: Archives) -> list[Joined]:
        """A whole tensor for each parameter."""
        if (rank := self._misfit(partitions)) is not None:
            first = self.parameters[0].name if self.parameters else ""
            reason = f"its partition with {first!r} does not fit the shapes in the model's file, as if of another run."
            raise damaged(paths[rank], reason)
        dtype, device = partitions[0].dtype, partitions[0].device
        return [
            Joined(each.shape, dtype, device, archives.remembered(partial(self.shards, each, partitions)), is_flat=True)
            for each in self.parameters
        ]

    def shards(self, parameter: Parameter, partitions: Sequence[StoredTensor]) -> list[Shard]:
        shards, size = [], -(-parameter.numel // self._ranks) if self._is_stage_3 else self._partition_size
        for rank, partition in enumerate(partitions):
            begin = rank * size - (0 if self._is_stage_3 else parameter.start)  # counted within the parameter
            first, stop = max(0, begin), min(parameter.numel, begin + size)
            if first < stop:
                within = parameter.start if self._is_stage_3 else first - begin
                shards.append(Shard(Box((first,), (stop - first,)), partition.stretch(within, stop - first)))
        return shards

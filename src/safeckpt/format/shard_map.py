"""Where the shards of an entry's tensors lie: which rank holds which box of which tensor."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, NamedTuple

from safeckpt.errors import damaged
from safeckpt.format import json_text
from safeckpt.format.boxes import Box, is_tiling
from safeckpt.format.strides import checked_sizes, is_dense


@dataclass(eq=False)
class Layout:
    """One way to cut a tensor. A model has few, however many tensors it has."""

    shape: tuple[int, ...]
    shards: list[tuple[int, Box]]
    """Each box, after the rank that holds it."""


class Placed(NamedTuple):
    layout: Layout
    strides: tuple[int, ...] | None = None


@dataclass
class ShardMap:
    tensors: dict[str, Placed] = field(default_factory=dict)
    """By the name that each has in the skeleton."""
    files: dict[int, str] = field(default_factory=dict)
    """By rank."""

    @property
    def layouts(self) -> list[Layout]:
        return list(dict.fromkeys(placed.layout for placed in self.tensors.values()))

    @property
    def holders(self) -> list[int]:
        return sorted({rank for layout in self.layouts for rank, _ in layout.shards})


def with_moved(places: ShardMap, moved: Mapping[int, tuple[str, Sequence[tuple[int, int]]]], ranks: int) -> ShardMap:
    """`moved` has, by rank, a second file and the ranges of the tensors in it. Its holder is that rank plus `ranks`."""
    toggled = defaultdict(set)  # by the number of a tensor, the ranks at which a range starts or stops
    for rank, (_, ranges) in moved.items():
        for bound in chain(*ranges):
            toggled[bound].add(rank)
    layouts: dict[tuple[Layout, frozenset[int]], Layout] = {}
    tensors, movers = {}, frozenset[int]()
    for number, (name, (layout, strides)) in enumerate(places.tensors.items()):
        if number in toggled:
            movers ^= toggled[number]
        if (layout, movers) not in layouts:
            shards = [(rank + ranks * (rank in movers), box) for rank, box in layout.shards]
            layouts[layout, movers] = Layout(layout.shape, shards)
        tensors[name] = Placed(layouts[layout, movers], strides)
    return ShardMap(tensors, places.files | {rank + ranks: name for rank, (name, _) in moved.items()})


def tensor_of(shard: str) -> str:
    return shard.rpartition("[")[0]


def shard_name(tensor: str, box: Box) -> str:
    return f"{tensor}[{','.join(f'{part.start}:{part.stop}' for part in box.slices)}]"


def dump_shard_map(places: ShardMap) -> bytes:
    numbers = {layout: number for number, layout in enumerate(places.layouts)}
    stored = {
        "files": {str(rank): name for rank, name in places.files.items()},
        "layouts": [{"shape": each.shape, "pieces": [[rank, *box] for rank, box in each.shards]} for each in numbers],
        "tensors": {name: numbers[placed.layout] for name, placed in places.tensors.items()},
        "strides": {name: placed.strides for name, placed in places.tensors.items() if placed.strides},
    }
    return json_text.dumps(stored).encode()


def parse_shard_map(name: str, content: bytes, sizes: Mapping[str, int]) -> ShardMap:
    """`sizes` are those of the files that may hold shards."""
    try:
        stored = json_text.loads_file(content)
        files = {int(rank): file for rank, file in stored["files"].items()}
        layouts = dict(enumerate(map(_layout, stored["layouts"])))
        places = ShardMap(
            {key: _placed(layouts[n], stored["strides"].get(key)) for key, n in stored["tensors"].items()}
        )
        places.files = {rank: files[rank] for rank in places.holders}
        elements = sum(math.prod(placed.layout.shape) for placed in places.tensors.values())
        if elements > sum(sizes[file] for file in set(places.files.values())):
            raise ValueError("its tensors are larger than their files")
    except (ValueError, TypeError, LookupError, AttributeError) as error:
        cause = f"it refers to {error}, which is not there" if isinstance(error, KeyError) else error
        raise damaged(name, f"the list of shards is not valid: {cause}.") from error
    return places


def _layout(stored: Any) -> Layout:
    shards = [(rank, Box(checked_sizes(offsets), checked_sizes(sizes))) for rank, offsets, sizes in stored["pieces"]]
    layout = Layout(checked_sizes(stored["shape"]), shards)
    if not is_tiling(layout.shape, (box for _, box in shards)):
        raise ValueError("the shards of a tensor overlap, or leave a gap")
    return layout


def _placed(layout: Layout, strides: Any) -> Placed:
    if strides is not None and not is_dense(layout.shape, checked_sizes(strides)):
        raise ValueError("the strides of a tensor do not fit its shape")
    return Placed(layout, strides and tuple(strides))

"""Which stored shards hold which parts of the boxes that are wanted. torch's checkpoint planner works that out."""

import weakref
from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, TensorProperties, TensorStorageMetadata
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from safeckpt.core.tensors.transfer import INTEGERS
from safeckpt.format.boxes import Box
from safeckpt.format.dtypes import DTYPES
from safeckpt.format.entries import Entry
from safeckpt.format.shard_map import Layout
from safeckpt.tensorio.read.reader import Receiver, Target
from safeckpt.tensorio.read.regions import Regions, target_for, window_on

# Enough for the boxes of one rank, and too few for a stream of windows to pile up.
_REMEMBERED = 8


class Overlap(NamedTuple):
    in_piece: Box
    wanted: int
    in_wanted: Box


_planners: "weakref.WeakKeyDictionary[Layout, Any]" = weakref.WeakKeyDictionary()


def _chunk(box: Box) -> ChunkStorageMetadata:
    return ChunkStorageMetadata(torch.Size(box.offsets), torch.Size(box.sizes))


def _planned(stored: TensorStorageMetadata, wanted: tuple[Box, ...]) -> dict[int, list[Overlap]]:
    found = defaultdict(list)
    for item in create_read_items_for_chunk_list("", stored, list(map(_chunk, wanted))):
        shard, number, sizes = item.storage_index.index, item.dest_index.index, tuple(item.lengths)
        assert shard is not None and number is not None
        found[shard].append(
            Overlap(Box(tuple(item.storage_offsets), sizes), number, Box(tuple(item.dest_offsets), sizes))
        )
    return dict(sorted(found.items()))


def overlaps(layout: Layout, wanted: tuple[Box, ...]) -> dict[int, list[Overlap]]:
    """By the number of each shard that has a part in `wanted`, in order."""
    if layout not in _planners:
        chunks = [_chunk(box) for _, box in layout.shards]
        stored = TensorStorageMetadata(TensorProperties(), torch.Size(layout.shape), chunks)
        _planners[layout] = lru_cache(_REMEMBERED)(partial(_planned, stored))
    found: dict[int, list[Overlap]] = _planners[layout](wanted)
    return found


def targets_by_shard(layout: Layout, regions: Regions) -> Iterator[tuple[int, Box, Target]]:
    """The holder and the box of each shard that `regions` need, and where its bytes go."""
    for number, found in overlaps(layout, tuple(box for box, _ in regions.parts)).items():
        rank, box = layout.shards[number]
        parts = [(each.in_piece, regions.parts[each.wanted][1].detach()[each.in_wanted.slices]) for each in found]
        yield rank, box, target_for(box.sizes, regions.dtype, parts)


def regions_of(entry: Entry, start: int, target: memoryview | Receiver) -> Regions:
    """Memory takes the entry's bytes from `start`."""
    if isinstance(target, memoryview):
        # Only bits are moved, so any dtype of the same size serves, even where torch lacks the entry's own.
        size = DTYPES[entry.dtype].itemsize
        return window_on(entry.shape, INTEGERS.get(size, torch.complex128), start, target)
    assert isinstance(target, Regions)
    return target

"""Agreeing on which rank writes which shard. Each rank reports what it holds, and all work out the same answer."""

import dataclasses
import functools
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from torch import Tensor

from safeckpt.core.flat import Flat
from safeckpt.core.tensors.sharded import ABSENT, Sharded, Shards, shards_to_fill
from safeckpt.distributed.rank_groups import on_each
from safeckpt.distributed.ranks import Ranks, digest_of
from safeckpt.distributed.replicas import fingerprint
from safeckpt.errors import UnsupportedValueError, some_of
from safeckpt.format.boxes import Box, is_tiling
from safeckpt.format.entries import Entry
from safeckpt.format.shard_map import Layout, Placed, ShardMap, shard_name
from safeckpt.format.tree import flat_tree

Report: TypeAlias = dict[str, Any]
Pattern: TypeAlias = list[list[int]]
"""For each way in which a rank's tensors are cut, their positions among those that are placed."""

OWN_WAY = "Use torch.distributed.checkpoint or the framework's own checkpoint for this layout."
_NOTHING = np.empty(0, np.uint8)


@dataclasses.dataclass
class LocalShards:
    """What this rank holds of one flattened state."""

    flat: Flat
    equal: Collection[int] = ()
    """Plain entries that are known to be the same on every rank, and that any of them may write."""
    doubtful: Collection[int] = ()
    """Plain entries that must be the same on every rank. They are checked, and not placed."""

    def __post_init__(self) -> None:
        self.placed = self.by_name([*self.flat.sharded, *self.equal])

    def by_name(self, indices: Collection[int]) -> list[int]:
        return sorted(indices, key=[entry.name for entry in self.flat.entries].__getitem__)

    def shards_of(self, index: int) -> Shards:
        value = self.flat.values[index]
        return value.shards if isinstance(value, Sharded) else shards_to_fill(value)

    def listing(self) -> list[str]:
        entries = map(self.flat.entries.__getitem__, (*self.placed, *self.by_name(self.doubtful)))
        return [entry.name + _traits(entry.dtype, entry.shape) for entry in entries]

    def report(self) -> tuple[Report, Pattern]:
        """Tensors of one shape are mostly cut alike, so each cut is told once. Most ranks share a pattern."""
        cuts: dict[tuple[Any, ...], list[int]] = defaultdict(list)
        for position, index in enumerate(self.placed):
            if (value := self.flat.values[index]) is not ABSENT:
                boxes = tuple(box for box, _ in self.shards_of(index))
                cuts[value.shape, boxes, value.seat if isinstance(value, Sharded) else None].append(position)
        pattern = list(cuts.values())
        listing = digest_of([self.listing(), len(self.placed)])
        return {"listing": listing, "pattern": digest_of(pattern), "cuts": [cut[1:] for cut in cuts]}, pattern

    def proof(self, indices: Sequence[int]) -> str:
        """Of this rank's values of these entries."""
        held = [(self.flat.entries[index].dtype, *each) for index in indices for each in self.shards_of(index)]
        entries = [Entry("", dtype, box.sizes) for dtype, box, _ in held]
        return fingerprint(Flat(entries, [shard.detach() for *_, shard in held], flat_tree(0), {}), weights=True)

    def own_shards(self, places: ShardMap, rank: int) -> tuple[Flat, list[int]]:
        """The shards that this rank is to give, and the entry of each."""
        mine = {layout: {box for holder, box in layout.shards if holder == rank} for layout in places.layouts}
        entries: list[Entry] = []
        values: list[Tensor] = []
        origins = []
        for index in sorted(index for index in self.placed if self.flat.values[index] is not ABSENT):
            entry = self.flat.entries[index]
            for box, shard in self.shards_of(index):
                if box in mine[places.tensors[entry.name].layout]:
                    entries.append(Entry(shard_name(entry.name, box), entry.dtype, box.sizes, device=entry.device))
                    values.append(shard)
                    origins.append(index)
        return Flat(entries, values, flat_tree(len(entries)), {}), origins

    def skeleton(self) -> Flat:
        """The state with empty tensors in the place of those that are in shards."""
        entries, values = list(self.flat.entries), list(self.flat.values)
        for index in self.placed:
            entry = entries[index]
            entries[index], values[index] = Entry(entry.name, entry.dtype, (0,), None, entry.device), _NOTHING
        return dataclasses.replace(self.flat, entries=entries, values=values)


@functools.lru_cache(1024)
def _traits(dtype: str, shape: tuple[int, ...]) -> str:
    return f" ({dtype}, {list(shape)})"


def agree_on_shard_maps(local_shards: Sequence[LocalShards], ranks: Ranks, call: str) -> list[ShardMap]:
    """Collective. What it refuses, it refuses on every rank."""
    own = on_each(ranks, call, lambda: [each.report() for each in local_shards])
    reports = ranks.exchange(call, [report for report, _ in own])
    listings = [[report["listing"] for report in theirs] for theirs in reports]
    if stray := next((rank for rank, theirs in enumerate(listings) if theirs != listings[0]), None):
        listed = [name for each in local_shards for name in each.listing()]
        raise different_models(stray, unshared(listed, stray, ranks, call))
    maps = []
    for number, (each, (_, pattern)) in enumerate(zip(local_shards, own, strict=True)):
        told = [theirs[number] for theirs in reports]
        cuttings = _cuttings(each, told, ranks.distinct(call, [report["pattern"] for report in told], pattern))
        _check_replicas(each, cuttings, ranks, call)
        maps.append(_shard_map(each, cuttings))
    return maps


def unshared(own: list[str], stray: int, ranks: Ranks, call: str, first: int = 0) -> list[str]:
    """Collective. What only one of two ranks has in its list."""
    told = ranks.exchange(call, own if ranks.rank in (first, stray) else None)
    return sorted(set(told[first]) ^ set(told[stray]))


def different_models(rank: int, names: Collection[str], fix: str = OWN_WAY) -> UnsupportedValueError:
    return UnsupportedValueError(
        f"Ranks 0 and {rank} do not both have {some_of(names, 3)}, so they hold different parts of the model. Under "
        "torch's pipeline parallelism, put the PipelineStage in the state, in place of its module. Under expert "
        f"parallelism, make the experts DTensors. Other such layouts are not supported. {fix}"
    )


class _Cutting:
    """All who hold each box, for the tensors that are cut in one way."""

    def __init__(self, entry: Entry, indices: list[int], held: Sequence[tuple[Any, ...]]) -> None:
        """`held` has each rank with its boxes and its seat."""
        self.indices, self._shape = indices, entry.shape
        self._holders: dict[Box, list[int]] = defaultdict(list)
        for rank, boxes, _ in held:
            for offsets, sizes in boxes:
                self._holders[Box(tuple(offsets), tuple(sizes))].append(rank)
        if not _is_tiling(entry.shape, tuple(self._holders)):
            raise UnsupportedValueError(
                f"Cannot save {entry.name!r}: the parts that the {len(held)} ranks hold overlap, or leave a gap. "
                f"Every rank that has a part must make this call. If they all do: {OWN_WAY}"
            )
        self.replicas = max(map(len, self._holders.values()), default=1)
        self.first = held[0][0] if held else 0
        seats = Counter(seat for _, boxes, seat in held if boxes)
        self.shared_seats = {rank: seat for rank, _, seat in held if seat is not None and seats[seat] > 1}
        self._layouts: dict[int, Layout] = {}

    def layout(self, turn: int) -> Layout:
        if turn not in self._layouts:
            shards = [(ranks[turn % len(ranks)], box) for box, ranks in self._holders.items()]
            self._layouts[turn] = Layout(self._shape, shards)
        return self._layouts[turn]


_is_tiling = functools.lru_cache(64)(is_tiling)  # every stage cuts its tensors alike, and an optimizer its state


def _cuttings(local_shards: LocalShards, reports: Sequence[Report], patterns: Mapping[str, Pattern]) -> list[_Cutting]:
    """From every rank's report, in order. The work grows with tensors plus ranks, and not with their product."""
    followers = defaultdict(list)
    for rank, report in enumerate(reports):
        followers[report["pattern"]].append(rank)
    columns: list[list[tuple[str, int]]] = [[] for _ in local_shards.placed]
    for digest, pattern in patterns.items():
        for number, positions in enumerate(pattern):
            cut = digest, number
            for position in positions:
                columns[position].append(cut)
    alike, entries = defaultdict(list), local_shards.flat.entries
    for index, column in zip(local_shards.placed, columns, strict=True):
        alike[(entries[index].shape, *column)].append(index)
    cuttings = []
    for (_, *cuts), indices in alike.items():
        held = sorted((rank, *reports[rank]["cuts"][number]) for digest, number in cuts for rank in followers[digest])
        cuttings.append(_Cutting(entries[indices[0]], indices, held))
    return cuttings


def _shard_map(local_shards: LocalShards, cuttings: Sequence[_Cutting]) -> ShardMap:
    entries, layouts = local_shards.flat.entries, dict[int, Layout]()
    replicated: list[tuple[int, _Cutting]] = []
    for cutting in cuttings:
        if cutting.replicas == 1:
            layouts |= dict.fromkeys(cutting.indices, cutting.layout(0))
        else:
            replicated += ((index, cutting) for index in cutting.indices)
    # Replicas take turns, so that each writes about as much.
    loads: dict[tuple[int, int], list[int]] = {}
    for index, cutting in sorted(replicated, key=lambda pair: (-entries[pair[0]].nbytes, entries[pair[0]].name)):
        load = loads.setdefault((cutting.first, cutting.replicas), [0] * cutting.replicas)
        load[turn := load.index(min(load))] += entries[index].nbytes
        layouts[index] = cutting.layout(turn)
    placed = functools.cache(Placed)
    return ShardMap({entries[n].name: placed(layouts[n], entries[n].strides) for n in local_shards.placed})


def _check_replicas(local_shards: LocalShards, cuttings: Sequence[_Cutting], ranks: Ranks, call: str) -> None:
    """Ranks in one seat must hold the same values. Only after a difference do they compare tensor by tensor."""
    groups = [(each.indices, each.shared_seats) for each in cuttings if each.shared_seats]
    if local_shards.doubtful:
        groups.append((local_shards.by_name(local_shards.doubtful), dict.fromkeys(range(ranks.count), "")))
    if not groups:
        return
    told = ranks.run_on_all(
        call,
        lambda: {str(n): local_shards.proof(group) for n, (group, seats) in enumerate(groups) if ranks.rank in seats},
    )
    for number, (indices, seats) in enumerate(groups):
        firsts: dict[str, int] = {}
        for rank, seat in seats.items():
            if told[rank][str(number)] != told[first := firsts.setdefault(seat, rank)][str(number)]:
                raise _different_values(local_shards, indices, (first, rank), ranks, call)


def _different_values(
    local_shards: LocalShards, indices: list[int], pair: tuple[int, int], ranks: Ranks, call: str
) -> UnsupportedValueError:
    told = ranks.run_on_all(call, lambda: [local_shards.proof([index]) for index in indices if ranks.rank in pair])
    index = next(n for n, one, other in zip(indices, told[pair[0]], told[pair[1]], strict=True) if one != other)
    return UnsupportedValueError(
        f"Cannot save {local_shards.flat.entries[index].name!r}: ranks {pair[0]} and {pair[1]} have different values "
        "for the same part of it. Under expert parallelism, or tensor parallelism without DTensors, it is another "
        "weight on each rank, which is not supported. Make it a DTensor over all ranks. If it should be the same on "
        "all, broadcast it at the start and average its gradient."
    )

"""Agreeing on which rank writes which shard. Each rank reports what it holds, and all work out the same answer."""

import dataclasses
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any, TypeAlias

import numpy as np
import xxhash
from torch import Tensor

from safeckpt.core.flat import Flat
from safeckpt.core.flatten import flatten
from safeckpt.core.state_index import StateIndex
from safeckpt.core.tensors.sharded import Sharded, Shards, shards_to_fill
from safeckpt.distributed.ranks import Ranks
from safeckpt.distributed.replicas import fingerprint
from safeckpt.errors import UnsupportedValueError, some_of
from safeckpt.format.boxes import Box, is_tiling
from safeckpt.format.entries import Entry
from safeckpt.format.shard_map import Layout, Placed, ShardMap, shard_name
from safeckpt.format.tree import flat_tree

Report: TypeAlias = dict[str, Any]

OWN_WAY = "Use torch.distributed.checkpoint or the framework's own checkpoint for this layout."


def compare_optimizers(state_index: StateIndex, ranks: Ranks, call: str) -> None:
    """Before flattening: a rank may know nothing of the state of a parameter that it does not step."""
    heard = ranks.run_on_all(call, lambda: [flat.news() for flat in state_index.uneven_optimizers()])
    for number, flat in enumerate(state_index.uneven_optimizers()):
        flat.hear([theirs[number] for theirs in heard if len(theirs) > number])


@dataclasses.dataclass
class LocalShards:
    """What this rank holds of one flattened state."""

    flat: Flat
    equal: Collection[int] = ()
    """Plain entries that are known to be the same on every rank, and that any of them may write."""
    doubtful: Collection[int] = ()
    """Plain entries that must be the same on every rank. They are checked, and not placed."""

    def __post_init__(self) -> None:
        self.placed = self._by_name([*self.flat.sharded, *self.equal])
        self.compared = self._by_name({*self.placed, *self.doubtful})

    def _by_name(self, indices: Collection[int]) -> list[int]:
        return sorted(indices, key=lambda index: self.flat.entries[index].name)

    def shards_of(self, index: int) -> Shards:
        value = self.flat.values[index]
        return value.shards if isinstance(value, Sharded) else shards_to_fill(value)

    def listing(self) -> list[str]:
        entries = (self.flat.entries[index] for index in self.compared)
        return [f"{entry.name} ({entry.dtype}, {list(entry.shape)})" for entry in entries]

    def report(self) -> Report:
        """Tensors of one shape are mostly cut alike, so each way of cutting is told once."""
        cuts: dict[tuple[Box, ...], int] = {}
        held = (tuple(box for box, _ in self.shards_of(index)) for index in self.placed)
        return {
            "listing": xxhash.xxh3_64_hexdigest(ascii((self.listing(), len(self.placed))).encode()),
            "cut_of": [cuts.setdefault(boxes, len(cuts)) for boxes in held],
            "cuts": list(cuts),
            "proofs": {str(n): proof for n, index in enumerate(self.compared) if (proof := self._proof(index))},
        }

    def _proof(self, index: int) -> tuple[str, str] | None:
        value = self.flat.values[index]
        seat = value.seat if isinstance(value, Sharded) else "" if index in self.doubtful else None
        if seat is None:
            return None
        shards = [shard.detach() for _, shard in self.shards_of(index)]
        return seat, fingerprint(flatten(shards, unpickled={}), weights=True)[:12]

    def own_shards(self, places: ShardMap, rank: int) -> tuple[Flat, list[int]]:
        """The shards that this rank is to give, and the entry of each."""
        mine = {layout: {box for holder, box in layout.shards if holder == rank} for layout in places.layouts}
        entries: list[Entry] = []
        values: list[Tensor] = []
        origins = []
        for index in sorted(self.placed):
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
            entries[index] = dataclasses.replace(entries[index], shape=(0,), strides=None)
            values[index] = np.empty(0, np.uint8)
        return dataclasses.replace(self.flat, entries=entries, values=values)


def agree_on_shard_maps(local_shards: Sequence[LocalShards], ranks: Ranks, call: str) -> list[ShardMap]:
    """Collective. What it refuses, it refuses on every rank."""
    reports = ranks.run_on_all(call, lambda: [each.report() for each in local_shards])
    listings = [[report["listing"] for report in theirs] for theirs in reports]
    if stray := next((rank for rank, theirs in enumerate(listings) if theirs != listings[0]), None):
        own = [name for each in local_shards for name in each.listing()] if ranks.rank in (0, stray) else None
        names = ranks.exchange(call, own)
        raise different_models(stray, sorted(set(names[0]) ^ set(names[stray])))
    return [shard_maps_from(each, [theirs[number] for theirs in reports]) for number, each in enumerate(local_shards)]


def different_models(rank: int, names: Collection[str], fix: str = OWN_WAY) -> UnsupportedValueError:
    return UnsupportedValueError(
        f"Ranks 0 and {rank} do not both have {some_of(names, 3)}. They hold different parts of the model, as under "
        f"pipeline or expert parallelism, which is not supported. {fix}"
    )


def shard_maps_from(local_shards: LocalShards, reports: Sequence[Report]) -> ShardMap:
    """From every rank's report, in order."""
    _check_proofs(local_shards, reports)
    entries = [local_shards.flat.entries[index] for index in local_shards.placed]
    cuttings: dict[object, _Cutting] = {}
    loads: dict[int, list[int]] = {}
    layouts = {}
    columns = zip(entries, zip(*(report["cut_of"] for report in reports), strict=True), strict=True)
    for entry, column in sorted(columns, key=lambda pair: -pair[0].nbytes):
        if (cutting := cuttings.get((entry.shape, column))) is None:
            held = [report["cuts"][cut] for report, cut in zip(reports, column, strict=True)]
            cutting = cuttings[entry.shape, column] = _Cutting(entry, held)
        # Replicas take turns, so that each writes about as much.
        load = loads.setdefault(cutting.replicas, [0] * cutting.replicas)
        load[turn := load.index(min(load))] += entry.nbytes
        layouts[entry.name] = cutting.layout(turn)
    return ShardMap({entry.name: Placed(layouts[entry.name], entry.strides) for entry in entries})


def _check_proofs(local_shards: LocalShards, reports: Sequence[Report]) -> None:
    first: dict[tuple[str, str], tuple[int, str]] = {}
    for rank, report in enumerate(reports):
        for number, (seat, digest) in report["proofs"].items():
            other, expected = first.setdefault((number, seat), (rank, digest))
            if digest != expected:
                name = local_shards.flat.entries[local_shards.compared[int(number)]].name
                raise UnsupportedValueError(
                    f"Cannot save {name!r}: ranks {other} and {rank} have different values for the same part of it. "
                    "Under expert parallelism, or tensor parallelism without DTensors, it is another weight on each "
                    "rank, which is not supported. Make it a DTensor over all ranks. If it should be the same on "
                    "all, broadcast it at the start and average its gradient."
                )


class _Cutting:
    """All who hold each box, for tensors that are cut in one way."""

    def __init__(self, entry: Entry, held: Sequence[Sequence[Any]]) -> None:
        self._shape = entry.shape
        self._holders: dict[Box, list[int]] = defaultdict(list)
        for rank, boxes in enumerate(held):
            for offsets, sizes in boxes:
                self._holders[Box(tuple(offsets), tuple(sizes))].append(rank)
        if not is_tiling(entry.shape, self._holders):
            raise UnsupportedValueError(
                f"Cannot save {entry.name!r}: the parts that the {len(held)} ranks hold overlap, or leave a gap. "
                f"Every rank that has a part must make this call. If they all do: {OWN_WAY}"
            )
        self.replicas = max(map(len, self._holders.values()), default=1)
        self._layouts: dict[int, Layout] = {}

    def layout(self, turn: int) -> Layout:
        if turn not in self._layouts:
            shards = [(ranks[turn % len(ranks)], box) for box, ranks in self._holders.items()]
            self._layouts[turn] = Layout(self._shape, shards)
        return self._layouts[turn]

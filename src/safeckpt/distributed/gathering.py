"""Whole tensors on rank 0, a window at a time: it names the bytes that it wants, and those who hold them send them."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from safeckpt.core.flat import Flat
from safeckpt.core.flatten import flatten
from safeckpt.core.kinds.torch_values import constant
from safeckpt.core.state_index import StateIndex, memories_of
from safeckpt.core.tensors import transfer
from safeckpt.core.tensors.sharded import Sharded
from safeckpt.distributed.planner import LocalShards, agree_on_shard_maps
from safeckpt.distributed.rank_groups import on_each
from safeckpt.distributed.ranks import Ranks, RanksLostError
from safeckpt.distributed.replicas import fingerprint
from safeckpt.errors import some_of
from safeckpt.format.boxes import Box, boxes_between
from safeckpt.format.dtypes import DTYPES
from safeckpt.format.entries import Entry
from safeckpt.format.shard_map import Layout, shard_name
from safeckpt.format.tree import flat_tree
from safeckpt.runtime.log import logger
from safeckpt.tensorio.blocks import BLOCK
from safeckpt.tensorio.read.regions import Regions

_DONE = [-1, 0, 0, 0]


class Gathering:
    """Making one is collective, and so is `run`. What is not sharded is taken from rank 0."""

    def __init__(self, flats: Sequence[Flat], state_index: StateIndex, ranks: Ranks, call: str) -> None:
        self._ranks, self._call = ranks, call
        parameters = memories_of(state_index.parameters)
        local_shards = [LocalShards(flat, doubtful=flat.entries_in(parameters) - set(flat.sharded)) for flat in flats]
        places = agree_on_shard_maps(local_shards, ranks, call)
        self._entries = [list(flat.entries) for flat in flats]
        self._placed = [each.placed for each in local_shards]
        self._layouts = [[placed.layout for placed in each.tensors.values()] for each in places]
        self.held = [each.own_shards(where, ranks.rank)[0] for each, where in zip(local_shards, places, strict=True)]
        """All that this rank contributes. `run` takes these, or a snapshot of them."""
        self.held += [each.skeleton() for each in local_shards if ranks.rank == 0]
        self._mention_differences(local_shards, state_index)

    def _mention_differences(self, local_shards: Sequence[LocalShards], state_index: StateIndex) -> None:
        """In a bare state dict, nothing tells a rank's own statistics from its own experts."""
        buffers = memories_of(state_index.buffers().values())

        def digests() -> dict[str, str]:
            found = {}
            for each in local_shards:
                known = each.flat.entries_in(buffers).union(each.placed, each.doubtful)
                for index, (entry, value) in enumerate(zip(each.flat.entries, each.flat.values, strict=True)):
                    if index not in known and isinstance(value, Tensor) and value.is_floating_point() and value.dim():
                        found[entry.name] = fingerprint(Flat([entry], [value], flat_tree(1), {}))[:12]
            return found

        first, *others = self._ranks.run_on_all(self._call, digests)
        differing = sorted({name for theirs in others for name, _ in first.items() ^ theirs.items()})
        if differing and self._ranks.rank == 0:
            logger.warning("%s: the ranks differ in %s, and only rank 0's are kept.", self._call, some_of(differing))

    def run(self, held: Sequence[Flat], use: Callable[[list[Flat]], None]) -> None:
        """`use` gets the whole states on rank 0, with values that are fetched as they are read."""
        self._shards = [
            {entry.name: value for entry, value in zip(flat.entries, flat.values, strict=True)}
            for flat in held[: len(self._entries)]
        ]
        self._buffer = torch.empty(BLOCK, dtype=torch.uint8, device="cpu")
        try:
            self._ranks.run_on_all(self._call, self._serve if self._ranks.rank else partial(self._lead, held, use))
        finally:
            del self._shards, self._buffer

    def _lead(self, held: Sequence[Flat], use: Callable[[list[Flat]], None]) -> None:
        wholes = []
        for number, skeleton in enumerate(held[len(self._entries) :]):
            values = list(skeleton.values)
            for position, index in enumerate(self._placed[number]):
                values[index] = partial(self._fetch, number, position)
            wholes.append(dataclasses.replace(skeleton, entries=list(self._entries[number]), values=values))
        try:
            use(wholes)
        except BaseException as error:
            if self._ranks.is_connected:
                try:
                    self._ranks.announce(self._call, _DONE)
                except RanksLostError as lost:
                    raise error from lost
            raise
        self._ranks.announce(self._call, _DONE)

    def _fetch(self, number: int, position: int, start: int, out: memoryview) -> None:
        from safeckpt.tensorio.read import resharding

        entry, layout = self._tensor(number, position)
        for at in range(0, len(out), BLOCK):
            window = out[at : at + BLOCK]
            targets = list(resharding.targets_by_shard(layout, resharding.regions_of(entry, start + at, window)))
            self._ranks.announce(self._call, [number, position, start + at, len(window)])
            with self._unless_parting():
                for rank, box, target in targets:
                    self._take(number, entry, rank, box, target)

    def _take(self, number: int, entry: Entry, rank: int, box: Box, target: Any) -> None:
        """Of a shard, the elements that lie in a window follow one another."""
        first, size = (target.span.start, len(target.span)) if isinstance(target, Regions) else (0, len(target))
        data = self._buffer[:size] if isinstance(target, Regions) else torch.frombuffer(target, dtype=torch.uint8)
        if rank == 0:
            transfer.gather(self._shards[number][shard_name(entry.name, box)], first, data.numpy().data)
        else:
            self._ranks.receive(self._call, data, rank)
        if isinstance(target, Regions):
            target(first, data.numpy().data)

    def _serve(self) -> None:
        from safeckpt.tensorio.read import resharding

        while (request := self._ranks.announce(self._call, _DONE)) != _DONE:
            number, position, start, size = request
            entry, layout = self._tensor(number, position)
            itemsize = DTYPES[entry.dtype].itemsize
            with self._unless_parting():
                window = tuple(boxes_between(entry.shape, start // itemsize, (start + size) // itemsize))
                for shard, found in resharding.overlaps(layout, window).items():
                    rank, box = layout.shards[shard]
                    if rank == self._ranks.rank:
                        data = self._buffer[: sum(each.in_piece.numel for each in found) * itemsize]
                        first = min(each.in_piece.span(box.sizes)[0] for each in found) * itemsize
                        transfer.gather(self._shards[number][shard_name(entry.name, box)], first, data.numpy().data)
                        self._ranks.send(self._call, data, 0)

    @contextmanager
    def _unless_parting(self) -> Iterator[None]:
        """A rank that fails in the midst of a window cannot say so in turn. It hangs up, and the others name it."""
        try:
            yield
        except BaseException:
            self._ranks.close()
            raise

    def _tensor(self, number: int, position: int) -> tuple[Entry, Layout]:
        return self._entries[number][self._placed[number][position]], self._layouts[number][position]

    def in_memory(self) -> list[Flat]:
        """On rank 0, the states with their sharded tensors whole and on the CPU. Nothing on other ranks."""
        results: list[Flat] = []

        def read_all(wholes: list[Flat]) -> None:
            for whole, placed in zip(wholes, self._placed, strict=True):
                for index in placed:
                    entry, fetch = whole.entries[index], whole.values[index]
                    whole.values[index] = torch.empty(entry.shape, dtype=constant(entry.dtype), device="cpu")
                    if entry.nbytes:
                        fetch(0, transfer.host_bytes(whole.values[index]))
            results.extend(wholes)

        self.run(self.held, read_all)
        return results


def whole_state(
    state: Mapping[str, Any], state_index: StateIndex, ranks: Ranks, call: str, *, everywhere: bool
) -> dict[str, Any]:
    """A state dict with its sharded tensors whole, on the CPU and still tied. Unless `everywhere`, on rank 0 only."""
    tensors = {name: value for name, value in state.items() if isinstance(value, Tensor)}
    flat = on_each(ranks, call, lambda: flatten(tensors))
    wholes = Gathering([flat], state_index, ranks, call).in_memory()
    if not wholes and not everywhere:
        return {}
    gathered = {}
    for index in sorted(flat.sharded, key=lambda index: flat.entries[index].name):
        part = flat.values[index]
        whole = wholes[0].values[index] if wholes else torch.empty(part.shape, dtype=part.dtype, device="cpu")
        if everywhere and whole.numel():
            ranks.spread(call, whole.view(-1).view(torch.uint8))
        gathered[part.key] = whole
    return {name: gathered[value.key] if isinstance(value, Sharded) else value for name, value in state.items()}

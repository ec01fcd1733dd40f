"""An entry that ranks wrote in shards, read as if its tensors were whole. Only reading their values needs torch."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from typing import NoReturn

from safeckpt.errors import CheckpointError, CorruptCheckpointError, damaged
from safeckpt.format.boxes import Box
from safeckpt.format.header import Header, read_header
from safeckpt.format.manifest import File
from safeckpt.format.shard_map import ShardMap, shard_name
from safeckpt.runtime import progress
from safeckpt.storage import fs
from safeckpt.storage.locations import open_source
from safeckpt.tensorio.blocks import Buffers
from safeckpt.tensorio.read.checkpoint import Checkpoint, OnDamage, SafetensorsPart
from safeckpt.tensorio.read.reader import Reader, Target

OUTLINE = "outline"
"""In the header of a file whose tensors are empty where shards hold their values."""


def refuse_skeleton(checkpoint: Checkpoint) -> NoReturn:
    raise CheckpointError(
        "this is only the skeleton of an entry that ranks wrote in shards. Pass the checkpoint's folder.",
        path=checkpoint.name,
    )


class ShardedPart(SafetensorsPart):
    """A rank's file is open only while it is read, since there may be more of them than a process may open."""

    def __init__(
        self, skeleton: SafetensorsPart, places: ShardMap, folder: str, files: Mapping[str, File], share: slice
    ) -> None:
        """Of a tensor that is only to be checked, this process reads the shards in `share`."""
        vars(self).update(vars(skeleton))
        self._places = places
        self._paths = {rank: fs.join(folder, name) for rank, name in places.files.items()}
        self._files = {rank: files[name] for rank, name in places.files.items()}
        self._share = share
        self._headers: dict[int, tuple[Header, dict[str, int]]] = {}
        self.entries = [
            dataclasses.replace(entry, shape=placed.layout.shape, strides=placed.strides)
            if (placed := places.tensors.get(entry.name))
            else entry
            for entry in skeleton.entries
        ]

    @property
    def files(self) -> dict[str, int]:
        return super().files | {self._paths[rank]: file.size for rank, file in self._files.items()}

    def _is_in_shards(self, index: int) -> bool:
        return self.entries[index].name in self._places.tensors

    def read(
        self, targets: Mapping[int, Target], ring: Buffers | None, shared: bool, on_damage: OnDamage | None
    ) -> None:
        super().read({n: to for n, to in targets.items() if not self._is_in_shards(n)}, ring, shared, on_damage)
        by_rank: dict[int, list[tuple[int, Box, Target]]] = defaultdict(list)
        for index in filter(self._is_in_shards, targets):
            for rank, box, target in self._split(index, 0, targets[index]):
                by_rank[rank].append((index, box, target))
        for rank, wanted in by_rank.items():
            self._read_shards(rank, wanted, ring, shared, on_damage)

    def read_range(self, index: int, start: int, out: memoryview) -> None:
        if not self._is_in_shards(index):
            super().read_range(index, start, out)
            return
        with progress.counted_by(None):  # whoever asks for a range counts it
            for rank, box, target in self._split(index, start, out):
                self._read_shards(rank, [(index, box, target)], None, True, None)

    def mapped(self, index: int) -> memoryview | None:
        return None if self._is_in_shards(index) else super().mapped(index)

    def _split(self, index: int, start: int, target: Target) -> Iterator[tuple[int, Box, Target]]:
        entry = self.entries[index]
        layout = self._places.tensors[entry.name].layout
        if target is None:
            yield from ((rank, box, None) for rank, box in layout.shards[self._share])
        elif entry.nbytes:
            from safeckpt.tensorio.read import resharding

            yield from resharding.targets_by_shard(layout, resharding.regions_of(entry, start, target))

    def _read_shards(
        self,
        rank: int,
        wanted: list[tuple[int, Box, Target]],
        ring: Buffers | None,
        shared: bool,
        on_damage: OnDamage | None,
    ) -> None:
        with ExitStack() as stack:
            try:
                source = stack.enter_context(open_source(self._paths[rank]))
            except FileNotFoundError:
                raise missing_file(self._paths[rank]) from None
            if rank not in self._headers:
                header = read_header(source, verify=self._verify)
                if self._verify and header.digest != self._files[rank].checksum:
                    raise other_file(source.name)
                self._headers[rank] = header, {entry.name: n for n, entry in enumerate(header.entries)}
            targets = {self._number_of(rank, index, box): target for index, box, target in wanted}
            reader = Reader(source, self._headers[rank][0], verify=self._verify, on_damage=on_damage)
            reader.read(targets, ring, shared=shared)

    def _number_of(self, rank: int, index: int, box: Box) -> int:
        (header, numbers), entry = self._headers[rank], self.entries[index]
        number = numbers.get(name := shard_name(entry.name, box))
        if number is None or (header.entries[number].dtype, header.entries[number].shape) != (entry.dtype, box.sizes):
            raise damaged(self._paths[rank], f"it lacks the shard {name!r}.")
        return number


def missing_file(path: str) -> CorruptCheckpointError:
    return damaged(path, "the manifest lists this file, and it is missing.", "missing-file")


def other_file(path: str) -> CorruptCheckpointError:
    return damaged(path, "this is not the file that was saved with the manifest.")

"""Which files each rank is to write.

The first rank writes every entry, and another rank those in which it differs. Of an entry that is sharded, or large
and the same everywhere, that is only a skeleton, and each rank writes its shards.
"""

import dataclasses
import os
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from safeckpt.core.state_index import StateIndex
from safeckpt.distributed.gathering import Gathering
from safeckpt.distributed.pipeline.joining import complete_view
from safeckpt.distributed.planner import OWN_WAY, LocalShards, agree_on_shard_maps, different_models, unshared
from safeckpt.distributed.rank_groups import on_each
from safeckpt.distributed.ranks import Ranks
from safeckpt.errors import CheckpointError, some_of
from safeckpt.format.header import Draft
from safeckpt.format.index import INDEX_SUFFIX, dump_index
from safeckpt.format.manifest import BUFFERS, OWN_ENTRIES, PIECES, STATE_FOLDER
from safeckpt.format.shard_map import ShardMap, dump_shard_map, with_moved
from safeckpt.runtime import collector
from safeckpt.tensorio.read.rank_shards import OUTLINE
from safeckpt.training.dry_run import DryRun
from safeckpt.training.entries import Entries, Fingerprint, TensorFile
from safeckpt.training.request import MODEL, SaveRequest

_Fingerprints: TypeAlias = Sequence[Mapping[str, Fingerprint | None]]
"""By rank."""
_Moved: TypeAlias = dict[str, tuple[str, list[tuple[int, int]]]]
"""By entry, a rank's second file of shards, and the ranges of the numbers of the tensors in it."""
_KEEP_APART = f"Under another key than {MODEL!r}, each rank's module is saved by itself, and resumes on the same ranks."


class Division(NamedTuple):
    """How an incremental save makes two files of one."""

    names: list[str]
    apart: frozenset[str]
    """The tensors in the second."""


@dataclass
class SavePlan:
    entries: dict[str, dict[str, str]]
    """As in the manifest, for all ranks."""
    files: list[TensorFile] = field(default_factory=list)
    configs: dict[str, bytes] = field(default_factory=dict)
    editable: Collection[str] = ()
    places: dict[str, tuple[str, ShardMap]] = field(default_factory=dict)
    """For each entry that is in shards, the file that is to list them, and the list."""
    optimizers: Collection[str] = ()
    """Their paths in the state."""
    divided: dict[str, Division] = field(default_factory=dict)
    """Of this rank's files, by the name that each would have had."""

    def indexes(self, drafts: Mapping[str, Draft]) -> dict[str, bytes]:
        """What stands for each file that is divided, other than one of shards."""
        contents = {}
        for whole, (names, _) in self.divided.items():
            if whole not in names:
                entries = {os.path.basename(name): drafts[name].entries for name in names}
                digests = {os.path.basename(name): drafts[name].digest for name in names}
                contents[whole + INDEX_SUFFIX] = dump_index(entries, digests)
        return contents

    def moved_by(self, rank: int) -> _Moved:
        moved = {}
        for key, (_, places) in self.places.items():
            if (division := self.divided.get(places.files.get(rank, ""))) is not None:
                marks = "".join("01"[name in division.apart] for name in places.tensors)
                moved[key] = division.names[1], [each.span() for each in re.finditer("1+", marks)]
        return moved

    def shard_maps(self, moved: Sequence[_Moved]) -> dict[str, bytes]:
        """The files that list the shards, given what `moved_by` returns on each rank."""
        contents = {}
        for key, (name, places) in self.places.items():
            told = {rank: theirs[key] for rank, theirs in enumerate(moved) if key in theirs}
            contents[name] = dump_shard_map(with_moved(places, told, len(moved)) if told else places)
        return contents


def check_savable(request: SaveRequest, dry_run: DryRun | None, ranks: Ranks, call: str) -> None:
    """And, with a `dry_run`, restorable."""
    if StateIndex(request.state, request.beside.values()).is_partitioned():
        plan_save(request, ranks, call)
    else:
        on_each(ranks, call, lambda: Entries(request).capture(compare=False, changed=set()))
    if dry_run is not None:
        ranks.run_on_all(call, lambda: dry_run(request.state, request.beside))


def plan_save(request: SaveRequest, ranks: Ranks, call: str) -> SavePlan:
    entries = on_each(ranks, call, lambda: Entries(request, is_alone=ranks.count == 1))
    with collector.paused(entries.state_index.rows_of_stages):
        return _planned(entries, request, ranks, call)


def _planned(entries: Entries, request: SaveRequest, ranks: Ranks, call: str) -> SavePlan:
    fingerprints = _fingerprints_of_all(entries, ranks, call)
    stems, plan = _file_stems(fingerprints[0]), SavePlan({}, editable=request.editable)
    sharded: dict[str, LocalShards] = {}
    wholes: dict[str, TensorFile] = {}
    for key, first in fingerprints[ranks.node_ranks[0]].items():
        others = {rank: own for rank in ranks.node_ranks if (own := fingerprints[rank][key]) is not None}
        differing = [rank for rank, own in others.items() if first is None or own.digest != first.digest]
        if first is None or (key == BUFFERS and not differing):
            continue
        is_sharded = any(own.is_sharded for own in others.values())
        if is_sharded and len(ranks.node_ranks) < ranks.count:
            raise CheckpointError(
                f"{key!r} is sharded, and the ranks do not all see one folder, so no node would have a whole "
                "checkpoint. Save to a file system that they share."
            )
        if key == MODEL and is_sharded and entries.has_sharded_adapters:
            plan.entries[key] = {"0": entries.weights_name()}
            plan.files += _gathered_adapters(entries, ranks, call)
            continue
        can_share = ranks.count > 1 and len(others) == ranks.count and key not in (MODEL, *OWN_ENTRIES)
        if is_sharded or (first.is_large and can_share and not differing):
            sharded[key] = entries.local_shards(key, is_equal=not differing and len(others) == ranks.count)
        stem = f"{STATE_FOLDER}/{stems[key]}{'.outline' * (key in sharded)}"
        # Only the first rank writes the manifest, so only it needs the weights' name.
        is_weights = key == MODEL and ranks.leads and key not in sharded
        names = {"0": entries.weights_name() if is_weights else f"{stem}.safetensors"}
        plan.entries[key] = names = names | {str(rank): f"{stem}.rank-{rank}.safetensors" for rank in differing}
        if is_weights:
            plan.files += entries.weight_files()
        elif (name := names.get("0" if ranks.leads else str(ranks.rank))) is not None:
            file = wholes[key] = entries.state_file(key, name)
            if key in sharded:
                file = dataclasses.replace(file, flat=sharded[key].skeleton(), marks={OUTLINE: "1"})
            plan.files.append(file)
    if sharded:
        for key, shard_map in zip(sharded, agree_on_shard_maps(list(sharded.values()), ranks, call), strict=True):
            stem = f"{STATE_FOLDER}/{stems[key]}.pieces"
            shard_map.files = {rank: f"{stem}-{rank}.safetensors" for rank in shard_map.holders}
            plan.places[key] = f"{stem}.json", shard_map
            if ranks.rank in shard_map.files:
                whole = wholes.get(key) or entries.state_file(key, "")
                plan.files.append(_shards_file(whole, sharded[key], shard_map, ranks.rank))
    plan.optimizers = [path for path, _ in entries.state_index.optimizers]
    plan.configs = entries.configs if ranks.leads else {}
    return plan


def _fingerprints_of_all(entries: Entries, ranks: Ranks, call: str) -> _Fingerprints:
    changed: set[str] = set()
    if ranks.count > 1 or entries.state_index.pipelines:
        complete_view(entries.state_index, ranks, call)
        changed = changed.union(*ranks.run_on_all(call, entries.changes_to_base))
    told = ranks.run_on_all(call, lambda: entries.capture(compare=ranks.count > 1, changed=changed))
    fingerprints = [{key: each and Fingerprint(*each) for key, each in theirs.items()} for theirs in told]
    for rank, theirs in enumerate(fingerprints):
        if theirs.keys() != fingerprints[0].keys():
            odd = sorted(theirs.keys() ^ fingerprints[0].keys())
            raise CheckpointError(
                f"Ranks 0 and {rank} do not both have {some_of(odd)} in their state. Give all the same keys."
            )
        own, first = theirs.get(MODEL), fingerprints[0].get(MODEL)
        if own and first and own.names != first.names and (odd := unshared(entries.weight_names(), rank, ranks, call)):
            raise different_models(rank, odd, _KEEP_APART if not own.is_sharded else OWN_WAY)
    return fingerprints


def _gathered_adapters(entries: Entries, ranks: Ranks, call: str) -> list[TensorFile]:
    """An adapter is small, so it is put together at once, and PEFT can open the checkpoint."""
    files = entries.weight_files()
    wholes = Gathering([file.flat for file in files], entries.state_index, ranks, call).in_memory()
    return [dataclasses.replace(file, flat=whole) for file, whole in zip(files, wholes, strict=False)]


def _shards_file(whole: TensorFile, own_shards: LocalShards, shard_map: ShardMap, rank: int) -> TensorFile:
    flat, origins = own_shards.own_shards(shard_map, rank)
    parameters, masks, frozen = (
        {n for n, origin in enumerate(origins) if origin in chosen}
        for chosen in (whole.parameters, whole.masks, whole.frozen)
    )
    paths = [whole.paths[origin] for origin in origins]
    return TensorFile(shard_map.files[rank], flat, paths, parameters, masks, PIECES, frozen=frozen)


def _file_stems(keys: Iterable[str]) -> dict[str, str]:
    """Names that any file system takes, and tells apart."""
    stems: dict[str, str] = {}
    for number, key in enumerate(keys):
        stem = re.sub(r"[^a-z0-9_-]", "_", key.lower())[:64]
        stems[key] = f"{stem}~{number}" if stem in stems.values() else stem
    return stems

"""One rank's planning, and the size of what places the shards, for ranks that are only simulated."""

import gc
import json
import math
import statistics
import time

import torch

from benchmarks.measure import verdict
from safeckpt.core.flat import Flat
from safeckpt.core.tensors.sharded import Sharded, flat_shards
from safeckpt.distributed.planner import LocalShards, shard_maps_from
from safeckpt.format.entries import Entry
from safeckpt.format.manifest import PIECES, RNG, File, Manifest, dump_manifest, parse_manifest
from safeckpt.format.shard_map import dump_shard_map, parse_shard_map
from safeckpt.format.tree import flat_tree
from safeckpt.tensorio.read.resharding import overlaps

COUNTS = (64, 256, 1024)
WIDTH, INNER, KEYS, VOCABULARY, LAYERS = 8192, 28672, 1024, 128256, 80
LAYER = {"q": (WIDTH, WIDTH), "k": (KEYS, WIDTH), "v": (KEYS, WIDTH), "o": (WIDTH, WIDTH), "norm1": (WIDTH,)}
LAYER |= {"gate": (INNER, WIDTH), "up": (INNER, WIDTH), "down": (WIDTH, INNER), "norm2": (WIDTH,)}
WEIGHTS = {f"layers.{number}.{name}": shape for number in range(LAYERS) for name, shape in LAYER.items()}
WEIGHTS |= {"embed": (VOCABULARY, WIDTH), "norm": (WIDTH,), "head": (VOCABULARY, WIDTH)}
ENTRIES = [
    Entry(f"{name}.{part}", "float32", shape)
    for name, shape in WEIGHTS.items()
    for part in ("weight", "exp_avg", "exp_avg_sq")
]


def local_shards_of(rank: int, count: int, engine: str) -> LocalShards:
    """FSDP2 cuts whole rows, and ZeRO-3 anywhere."""
    stand_ins = {}
    for shape in set(WEIGHTS.values()):
        numel = math.prod(shape)
        size = -(-shape[0] // count) * (numel // shape[0]) if engine == "FSDP2" else -(-numel // count)
        values = torch.empty(max(0, min(size, numel - rank * size)), device="meta")
        stand_ins[shape] = Sharded(shape, values, flat_shards(shape, rank * size, values), shape)
    return LocalShards(Flat(ENTRIES, [stand_ins[entry.shape] for entry in ENTRIES], flat_tree(len(ENTRIES)), {}))


def measured(engine: str, count: int, rounds: int) -> tuple[int, float, float, int]:
    """The number of shards, the seconds to plan a save and a load, and the bytes of the manifest and the list."""
    told = [json.dumps(local_shards_of(rank, count, engine).report()) for rank in range(count)]
    own, later = local_shards_of(0, count, engine), local_shards_of(5, count * 3 // 4, engine)
    shards_file, rng_file = "state/optimizer.pieces-{}.safetensors", "state/safeckpt_rng.rank-{}.safetensors"
    names = [
        name.format(rank)
        for rank in range(count)
        for name in (shards_file, "state/model.pieces-{}.safetensors", rng_file)
    ]
    files = dict.fromkeys(names, File(10**12 // count, "0" * 16, PIECES))
    entries = {RNG: {str(rank): rng_file.format(rank) for rank in range(count)}}
    saving, loading = [], []
    for _ in range(rounds):
        gc.collect()
        started = time.perf_counter()
        own.report()
        places = shard_maps_from(own, list(map(json.loads, told)))
        places.files = {rank: shards_file.format(rank) for rank in places.holders}
        own.own_shards(places, 0)
        listed, manifest = dump_shard_map(places), dump_manifest(Manifest(1, count, "", {}, [], entries, files))
        saving.append(time.perf_counter() - started)

        started = time.perf_counter()
        sizes = {name: file.size for name, file in parse_manifest("manifest", manifest).files.items()}
        read = parse_shard_map("list", listed, sizes)
        for index, entry in enumerate(ENTRIES):
            overlaps(read.tensors[entry.name].layout, tuple(box for box, _ in later.shards_of(index)))
        loading.append(time.perf_counter() - started)
    shards = sum(len(placed.layout.shards) for placed in places.tensors.values())
    return shards, statistics.median(saving), statistics.median(loading), len(listed) + len(manifest)


def planning(_: object, rounds: int, __: object) -> None:
    parameters = sum(map(math.prod, WEIGHTS.values()))
    for engine in ("FSDP2", "ZeRO-3"):
        print(f"Planning {parameters / 1e9:.1f}B parameters with AdamW state, cut as by {engine}")
        rows = [measured(engine, count, rounds) for count in COUNTS]
        for count, (shards, saving, loading, size) in zip(COUNTS, rows, strict=True):
            print(
                f"  {count:5} ranks {shards:10,} pieces  save {saving:.3f} s  load {loading:.3f} s  {size / 1e6:.2f} MB"
            )
        growth = [last / first for first, last in zip(rows[0], rows[-1], strict=True)]
        for name, grown in zip(("a save's plan", "a load's plan", "the manifest"), growth[1:], strict=True):
            print(
                f"  -> {name} grows {grown / growth[0]:.2f} times as fast as the pieces{verdict(grown / growth[0], 1)}"
            )

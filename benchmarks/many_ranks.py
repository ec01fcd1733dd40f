"""One rank's planning, and the size of what places the shards, for ranks that are only simulated."""

import gc
import math
import shutil
import statistics
import time
from pathlib import Path

import torch

from benchmarks import simulated
from benchmarks.measure import verdict
from safeckpt.core.flat import Flat
from safeckpt.core.tensors.sharded import Sharded, flat_shards
from safeckpt.distributed.planner import LocalShards, agree_on_shard_maps
from safeckpt.format.entries import Entry
from safeckpt.format.manifest import (
    MANIFEST,
    PIECES,
    PLACES,
    RNG,
    File,
    Manifest,
    checksum_of,
    dump_manifest,
    parse_manifest,
)
from safeckpt.format.shard_map import dump_shard_map, parse_shard_map
from safeckpt.format.tree import flat_tree
from safeckpt.storage import fs
from safeckpt.tensorio.read.resharding import overlaps
from safeckpt.tensorio.write.flat_file import draft_of, write_values
from safeckpt.training.loading import Load
from safeckpt.training.request import SaveRequest
from safeckpt.training.save_plan import SavePlan, plan_save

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
    reports, patterns = zip(*(local_shards_of(rank, count, engine).report() for rank in range(count)), strict=True)
    firsts = {report["pattern"]: rank for rank, report in reversed(list(enumerate(reports)))}.values()
    answers = [
        [None] * count,
        [[each] for each in reports],
        [patterns[n] if n in firsts else None for n in range(count)],
    ]
    ranks = simulated.Replay(count, lambda _: answers.pop(0))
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
    agree_on_shard_maps([own], ranks, "")  # which records the answers
    del reports, patterns
    for _ in range(rounds):
        gc.collect()
        started = time.perf_counter()
        (places,) = agree_on_shard_maps([own], ranks.rewound(), "")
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


def written(plan: SavePlan, lists: dict[str, bytes], folder: Path) -> Manifest:
    """Rank 0's files, and a manifest that lists the other ranks' too. A resume that opened one of those would fail."""
    (folder / "state").mkdir(parents=True)
    files = {}
    for file in plan.files:
        draft = draft_of(file.flat, {}, file.marks)
        with fs.new_file(str(folder / file.name), draft.file_size, lambda: None) as sink:
            write_values(sink, draft, file.flat.values)
        files[file.name] = File(draft.file_size, draft.digest, file.role)
    for name, content in lists.items():
        files[name] = File((folder / name).write_bytes(content), checksum_of(content), PLACES)
    for names in (
        *(each.values() for each in plan.entries.values()),
        *(each.files.values() for _, each in plan.places.values()),
    ):
        files |= dict.fromkeys(names, files[next(iter(names))])
    places = {key: name for key, (name, _) in plan.places.items()}
    manifest = Manifest(1, simulated.RANKS, "", {}, [], plan.entries, files, places=places)
    (folder / MANIFEST).write_bytes(dump_manifest(manifest))
    return manifest


def bytes_read() -> int:
    """By this process, as Linux counts them."""
    return int(Path("/proc/self/io").read_text().split()[1])


def largest_run(folder: Path, rounds: int, *, with_optimizer: bool) -> None:
    """All that rank 0 does from the live state on. What the others say to it is made up beforehand."""
    with simulated.first_rank(with_optimizer=with_optimizer) as job:
        ranks, seconds = simulated.Replay(simulated.RANKS, job.answers), []
        for _ in range(1 + rounds):
            plan = lists = None
            gc.collect()
            started = time.perf_counter()
            plan = plan_save(SaveRequest(job.state), ranks.rewound(), "")
            lists = plan.shard_maps([])
            seconds.append(time.perf_counter() - started)
        tensors = [each for _, places in plan.places.values() for each in places.tensors.values()]
        shards, median = sum(len(each.layout.shards) for each in tensors), statistics.median(seconds[1:])
        print(f"  {'with AdamW' if with_optimizer else 'weights alone'}: {len(tensors):,} tensors in {shards:,} pieces")
        spread = f"{min(seconds[1:]):.2f} to {max(seconds[1:]):.2f}"
        print(f"    planning a save      {median:6.2f} s ({spread}){verdict(median, 5)}")
        manifest = written(plan, lists, folder)
        size, listed = (folder / MANIFEST).stat().st_size / 1e6, sum(map(len, lists.values())) / 1e6
        print(f"    the manifest         {size:6.2f} MB{verdict(size, 10)}")
        print(f"    and lists of shards  {size + listed:6.2f} MB{verdict(size + listed, 10)}")
        own = sum(file.size for name, file in manifest.files.items() if name.endswith(".pieces-0.safetensors"))
        metadata = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file()) - own
        del plan, lists, tensors
        ranks = simulated.Replay(simulated.RANKS, job.answers)
        for _ in range(2):
            before, started = bytes_read(), time.perf_counter()
            Load(str(folder), job.state, ranks.rewound(), verify_all=True).run(progress=False)
        read, took = bytes_read() - before, time.perf_counter() - started
        print(
            f"    a resume reads       {read / 1e6:6.1f} MB in {took:.1f} s: "
            f"its own shards are {own / 1e6:.1f}, the metadata {metadata / 1e6:.1f}, "
            f"and the checkpoint {manifest.nbytes / 1e6:,.0f}"
        )
    shutil.rmtree(folder)


def planning(folder: Path, rounds: int, _: object) -> None:
    print(f"Simulated: {simulated.TITLE}")
    for with_optimizer in (False, True):
        largest_run(folder / "simulated", rounds, with_optimizer=with_optimizer)
    parameters = sum(map(math.prod, WEIGHTS.values()))
    for engine in ("FSDP2", "ZeRO-3"):
        print(f"Simulated: planning {parameters / 1e9:.1f}B parameters with AdamW state, cut as by {engine}")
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

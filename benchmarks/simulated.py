"""Rank 0 of a job of 4,096 ranks. Its stage, DTensors and optimizer are real, over torch's fake process group."""

import json
import math
import random
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from safeckpt.distributed.ranks import Ranks
from safeckpt.format.manifest import RNG

STAGES, EXPERT_RANKS, REST = 16, 32, 8
WIDE = EXPERT_RANKS * REST
RANKS = STAGES * WIDE
WIDTH, INNER, EXPERTS, LAYERS = 512, 128, 64, 625
DENSE = dict.fromkeys("qkvo", (WIDTH, WIDTH)) | {"norm1": (WIDTH,), "norm2": (WIDTH,), "router": (WIDTH, EXPERTS)}
SPARSE = {"gate": (EXPERTS, INNER, WIDTH), "up": (EXPERTS, INNER, WIDTH), "down": (EXPERTS, WIDTH, INNER)}
SHAPES = DENSE | {f"experts.{name}": shape for name, shape in SPARSE.items()}
TITLE = (
    f"{STAGES * LAYERS * len(SHAPES):,} weights on {RANKS:,} ranks, in {STAGES} stages, with FSDP2 over {WIDE} ranks, "
    f"and experts over {EXPERT_RANKS} with FSDP2 over {REST}"
)


class Replay(Ranks):
    """It records what `answer` says that all ranks reply. Once `rewound`, it only parses that, as a real rank would."""

    def __init__(self, count: int, answer: Callable[[Any], list[Any]]) -> None:
        super().__init__(timedelta(seconds=1), alone=True)
        self.count, self.node_ranks, self._group = count, list(range(count)), object()
        self._answer, self._recorded, self._round = answer, [], 0

    def rewound(self) -> "Replay":
        self._round = 0
        return self

    def _all_gather(self, call: str, value: Any) -> list[Any]:
        own = json.dumps(value)
        if self._round == len(self._recorded):
            self._recorded.append([each and json.dumps(each) for each in self._answer(json.loads(own))])
        self._round += 1
        return [(call, each and json.loads(each)) for each in self._recorded[self._round - 1]]


def _with(shapes: dict[str, tuple[int, ...]]) -> nn.Module:
    module = nn.Module()
    for name, shape in shapes.items():
        module.register_parameter(name, nn.Parameter(torch.empty(shape, device="meta")))
    return module


def _box(shape: list[int], place: int) -> list[list[int]]:
    """What the rank at this place in its stage holds."""
    cuts = [(WIDE, place)] if len(shape) < 3 else [(EXPERT_RANKS, place % EXPERT_RANKS), (REST, place // EXPERT_RANKS)]
    cuts += [(1, 0)] * (len(shape) - len(cuts))
    sizes = [size // count for size, (count, _) in zip(shape, cuts, strict=True)]
    return [[size * at for size, (_, at) in zip(sizes, cuts, strict=True)], sizes]


def _in_stage(value: Any, stage: int) -> Any:
    text = re.sub(r"layers\.(\d+)", lambda found: f"layers.{int(found[1]) + stage * LAYERS}", json.dumps(value))
    return json.loads(re.sub(r'"[0-9a-f]{16,32}"', lambda _: f'"{random.getrandbits(128):032x}"', text))  # the samples


def _by_stage(said: Callable[[int], Any], *, only_first: bool = False) -> list[Any]:
    return [each if not (place and only_first) else None for each in map(said, range(STAGES)) for place in range(WIDE)]


class Job:
    def __init__(self, state: dict[str, Any]) -> None:
        self.state, self._entries = state, []

    def answers(self, own: Any) -> list[Any]:
        """What every rank says where rank 0 says `own`."""
        match own:
            case {"result": [[0], []]}:
                return _by_stage(lambda stage: {"result": [[stage], []]})
            case ["[0]", places, _, _]:
                return _by_stage(lambda stage: [str([stage]), places, str(stage), f"{stage:08}" if stage else own[3]])
            case {"models": _}:
                return _by_stage(lambda stage: self._description(own, stage), only_first=True)
            case {"result": {"model": _} as digests}:
                return [{"result": digests | {RNG: [str(rank)]}} for rank in range(RANKS)]
            case [{"cuts": _}, *_]:
                self._entries = ["model", "optimizer"][: len(own)]
                return [[self._report(report, rank) for report in own] for rank in range(RANKS)]
            case [[int(), *_], *_]:
                patterns = self._patterns(self._entries.pop(0))
                assert patterns[0] == own
                return _by_stage(patterns.__getitem__, only_first=True)
            case str():
                return _by_stage(lambda stage: f"{own}{stage or ''}")
            case {"model": _}:
                return _by_stage(lambda stage: _in_stage(own, stage), only_first=True)
        return [own] * RANKS

    @staticmethod
    def _description(own: dict[str, Any], stage: int) -> dict[str, Any]:
        told = _in_stage(own, stage) if stage else own
        told["models"]["model"][0]["index"] = stage
        for optimizer in told["optimizers"].get("optimizer", ()):
            for row in optimizer["groups"][0]["rows"]:
                row[0] = stage
        return told

    @staticmethod
    def _report(own: dict[str, Any], rank: int) -> dict[str, Any]:
        stage, place = divmod(rank, WIDE)
        shapes = {tuple(_box(shape, 0)[1]): shape for shape in SHAPES.values()}
        cuts = [[[_box(shapes[tuple(sizes)], place)], str([place])] for ((_, sizes),), _ in own["cuts"]]
        return own | {"pattern": str(stage), "cuts": cuts}

    @staticmethod
    def _patterns(entry: str) -> list[list[list[int]]]:
        weights = [(layer, *each) for layer in range(STAGES * LAYERS) for each in SHAPES.items()]
        named = [
            (label, layer // LAYERS, shape)
            for n, (layer, name, shape) in enumerate(weights)
            for label in ([f"{layer}.{name}"] if entry == "model" else [f"{n}.exp_avg", f"{n}.exp_avg_sq"])
        ]
        patterns = [{} for _ in range(STAGES)]
        for position, (_, stage, shape) in enumerate(sorted(named)):
            patterns[stage].setdefault(shape, []).append(position)
        return [list(each.values()) for each in patterns]


@contextmanager
def first_rank(*, with_optimizer: bool) -> Iterator[Job]:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.pipelining import PipelineStage
    from torch.distributed.tensor import Shard, distribute_tensor
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=RANKS)
    dense = init_device_mesh("cpu", (STAGES, WIDE), mesh_dim_names=("stages", "data"))
    sparse = init_device_mesh("cpu", (STAGES, REST, EXPERT_RANKS), mesh_dim_names=("stages", "rest", "experts"))
    model = nn.Module()
    model.layers = nn.ModuleDict({str(number): _with(DENSE) for number in range(LAYERS)})
    for layer in model.layers.values():
        layer.experts = experts = _with(SPARSE)
        for name, weight in list(experts.named_parameters()):
            setattr(experts, name, nn.Parameter(distribute_tensor(weight, sparse["experts"], [Shard(0)])))
        fully_shard(experts, mesh=sparse["rest"], shard_placement_fn=lambda _: Shard(1))
        fully_shard(layer, mesh=dense["data"])
    for parameter in model.to_empty(device="cpu").parameters():
        parameter.to_local().detach().normal_(std=1 / math.sqrt(WIDTH))
    state = {"model": PipelineStage(model, 0, STAGES, torch.device("cpu"), group=dense["stages"].get_group())}
    if with_optimizer:
        state["optimizer"] = optimizer = torch.optim.AdamW(model.parameters(), foreach=False)
        for parameter in model.parameters():
            parameter.grad = parameter.detach()
        optimizer.step()
        optimizer.zero_grad()
    try:
        yield Job(state)
    finally:
        dist.destroy_process_group()

"""Real ranks with pipeline stages and experts, beside torch.distributed.checkpoint. It launches itself on them."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

from benchmarks import sharded

WIDTH, INNER, EXPERTS, LAYERS, VOCABULARY = 768, 768, 8, 4, 24_000  # 1.2 GB with AdamW's state
# Stages, and the ranks of each, over which its experts and its dense layers are sharded.
LAYOUTS = ((2, 1), (1, 2), (2, 2))


def on_ranks(folder: Path, rounds: int, device: str) -> None:
    for stages, width in LAYOUTS:
        sharded.launch(__name__, folder, rounds, torch.device(device).type, stages, ranks=stages * width)


def block() -> nn.Module:
    shapes = {"gate": (EXPERTS, INNER, WIDTH), "up": (EXPERTS, INNER, WIDTH), "down": (EXPERTS, WIDTH, INNER)}
    layer = nn.Module()
    layer.attention, layer.norm = nn.MultiheadAttention(WIDTH, 12), nn.LayerNorm(WIDTH)
    layer.router, layer.experts = nn.Linear(WIDTH, EXPERTS), nn.Module()
    for name, shape in shapes.items():
        layer.experts.register_parameter(name, nn.Parameter(torch.randn(shape)))
    return layer


def main(folder: Path, rounds: int, device_type: str, stages: int) -> None:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.pipelining import PipelineStage
    from torch.distributed.tensor import Shard, distribute_tensor

    sharded.join(device_type)
    width = dist.get_world_size() // stages
    mesh = init_device_mesh(device_type, (stages, 1, width), mesh_dim_names=("stages", "rest", "data"))
    index, model = mesh["stages"].get_local_rank(), nn.Module()
    torch.manual_seed(index)
    model.embed = nn.Embedding(VOCABULARY, WIDTH) if index == 0 else None
    model.layers = nn.ModuleDict({str(n): block() for n in range(LAYERS) if n * stages // LAYERS == index})
    model.head = nn.Linear(WIDTH, VOCABULARY, bias=False) if index == stages - 1 else None
    model.to(device_type)
    if width > 1:
        for experts in (layer.experts for layer in model.layers.values()):
            for name, weight in list(experts.named_parameters()):
                setattr(experts, name, nn.Parameter(distribute_tensor(weight, mesh["data"], [Shard(0)])))
            fully_shard(experts, mesh=mesh["rest"])
        fully_shard(model, mesh=mesh["data"])
    print(f"Stages: {stages}. Ranks for the experts and for FSDP2: {width}")
    state = {"model": model, "optimizer": sharded.stepped_adamw(model)}
    if stages > 1:
        group = mesh["stages"].get_group()
        state["model"] = PipelineStage(model, index, stages, torch.device(device_type), group=group)
    sharded.speed(folder, state, rounds, model)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3], int(sys.argv[4]))

"""One model with experts and a tie, in stages and shards as torchtitan has them, and trained by real schedules."""

import functools

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import pipelining
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

from tests.support.sharded import MOMENTS, adamw, gathered
from tests.support.versions import is_older

CPU = torch.device("cpu")
NO_SCHEDULES = "this torch's 1F1B schedule hangs over gloo" * is_older("torch", "2.7")
LAYERS, WORDS, WIDTH, BATCH, MICROBATCHES = 6, 11, 8, 24, 4


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(6, WIDTH, WIDTH) / WIDTH)

    def forward(self, hidden, scores):
        weight = self.weight
        if isinstance(weight, DTensor):  # each rank of the experts' mesh has tokens of its own
            share = 1 / weight.device_mesh.size()
            weight = weight.full_tensor(grad_placements=[Partial()])
            weight = weight * share + weight.detach() * (1 - share)
        return torch.einsum("bi,eio,be->bo", hidden, weight, scores).clone()  # FSDP2 warns of views


class Block(nn.Module):
    def __init__(self, noisy):
        super().__init__()
        self.norm = nn.BatchNorm1d(WIDTH) if noisy else nn.LayerNorm(WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 12), nn.GELU(), nn.Linear(12, WIDTH), nn.Dropout(0.1 * noisy))
        self.router = nn.Linear(WIDTH, 6, bias=False)
        self.experts = Experts()
        self.scale = nn.Parameter(torch.ones(WIDTH), requires_grad=False)
        self.register_buffer("offset", torch.randn(WIDTH))

    def forward(self, hidden):
        hidden = hidden + self.mlp(self.norm(hidden)) * self.scale + self.offset
        return hidden + self.experts(hidden, self.router(hidden).softmax(-1))


class Model(nn.Module):
    """A `noisy` one has dropout and batch statistics, so that only a run on the same layout computes the same."""

    def __init__(self, noisy=False):
        super().__init__()
        self.embed = nn.Embedding(WORDS, WIDTH, padding_idx=0)
        self.layers = nn.ModuleDict({str(number): Block(noisy) for number in range(LAYERS)})
        self.head = nn.Linear(WIDTH, WORDS, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, hidden):
        for layer in filter(None, (self.embed, *self.layers.values(), self.head)):
            hidden = layer(hidden)
        return hidden


def cut_down(model, index, count):
    model.embed, model.head = model.embed if index == 0 else None, model.head if index == count - 1 else None
    for number in range(LAYERS):
        if number * count // LAYERS != index:
            del model.layers[str(number)]
    return model


def with_experts(model, mesh, *, along=None):
    """`mesh` has the dimensions "experts" and, for FSDP2 over those, "rest"."""
    for block in model.layers.values():
        block.experts.weight = nn.Parameter(distribute_tensor(block.experts.weight, mesh["experts"], [Shard(0)]))
        if along is not None:
            fully_shard(block.experts, mesh=mesh["rest"], shard_placement_fn=lambda _: Shard(along))
    return model


def with_fsdp2(model, mesh):
    for part in (*model.layers.values(), model):
        fully_shard(part, mesh=mesh)
    return model


def with_tensor_parallel(model, mesh):
    for block in model.layers.values():
        parallelize_module(block, mesh, {"mlp.0": ColwiseParallel(), "mlp.2": RowwiseParallel()})
    return model


@functools.cache
def mesh_of(**sizes):
    return init_device_mesh("cpu", tuple(sizes.values()), mesh_dim_names=tuple(sizes))


class Job:
    """`layout` joins words with "+": a number of stages such as "pp2", a schedule, and what shards each stage."""

    def __init__(self, layout, seed=0, noisy=False, optimizer=adamw):
        self.words = words = layout.split("+")
        count = int(words[0][2:]) if words[0].startswith("pp") else 0
        depth = count // 2 if {"interleaved", "v"} & {*words} else count or 1
        self.width = 1 if layout == "plain" else dist.get_world_size() // depth
        if layout != "plain":
            self.mesh = mesh_of(stages=depth, data=self.width)
            self.sparse = mesh_of(stages=depth, rest=max(1, self.width // 2), experts=min(2, self.width))
        place, self.replica = (0, 0) if layout == "plain" else self.mesh.get_coordinate()
        indices = [place, count - 1 - place] if "v" in words else range(place, count or 1, depth)
        torch.manual_seed(seed)
        model, self.modules = Model(noisy), []
        for index in indices:
            torch.manual_seed(seed)
            part = cut_down(Model(noisy), index, count) if count else model
            if "v" in words:  # the first and the last stage are on one rank, and hold one Parameter
                part.embed, part.head = part.embed and model.embed, part.head and model.head
            self.modules.append(self._sharded(part))
        self.stages = [
            pipelining.PipelineStage(module, index, count, CPU, group=self.mesh["stages"].get_group())
            for module, index in zip(self.modules, indices, strict=True)
            if count
        ]
        self.schedule = self._schedule() if count else None
        are_apart = len(indices) > 1 and "one" not in words and "v" not in words
        self.optimizers = list(map(optimizer, self.modules if are_apart else [nn.ModuleList(self.modules)]))
        self.schedulers = [torch.optim.lr_scheduler.ExponentialLR(each, 0.9) for each in self.optimizers]
        parts = {"model": self.stages or self.modules, "optimizer": self.optimizers, "scheduler": self.schedulers}
        self.state = {key: each if len(each) > 1 else each[0] for key, each in parts.items()}
        torch.manual_seed(seed + (0 if layout == "plain" or "tp" in words else dist.get_rank()))

    def _sharded(self, model):
        for word in self.words:
            if word in ("ep", "ep0", "ep1"):
                with_experts(model, self.sparse, along=int(word[2]) if word[2:] else None)
            elif word in ("fsdp2", "tp"):
                (with_fsdp2 if word == "fsdp2" else with_tensor_parallel)(model, self.mesh["data"])
            elif word == "ddp":
                model = DistributedDataParallel(model, process_group=self.mesh["data"].get_group())
        return model

    def _schedule(self):
        options = {"loss_fn": nn.functional.cross_entropy}
        if hasattr(self.stages[0], "scale_grads"):  # which would scale a weight of two stages twice
            options["scale_grads"] = False
        if len(self.stages) == 1:
            kind = pipelining.ScheduleGPipe if "gpipe" in self.words else pipelining.Schedule1F1B
            return kind(self.stages[0], MICROBATCHES, **options)
        kind = pipelining.ScheduleZBVZeroBubble if "v" in self.words else pipelining.ScheduleInterleaved1F1B
        return kind(self.stages, MICROBATCHES, **options)

    def named_parameters(self):
        pairs = (pair for module in self.modules for pair in module.named_parameters())
        return {name.removeprefix("module."): each for name, each in pairs}

    def train(self, *steps):
        for step in steps:
            tokens, labels = torch.randint(1, WORDS, (2, BATCH), generator=torch.Generator().manual_seed(step))
            if "tp" not in self.words:
                tokens, labels = tokens.chunk(self.width)[self.replica], labels.chunk(self.width)[self.replica]
            if self.schedule is None:
                nn.functional.cross_entropy(self.modules[0](tokens), labels).backward()
            else:
                inputs = [tokens] * any(stage.is_first for stage in self.stages)
                self.schedule.step(*inputs, target=labels if any(stage.is_last for stage in self.stages) else None)
            self._reduce()
            if step == 1:  # torch has inferred the shapes with a forward pass over uninitialized memory
                for norm in (each for each in nn.ModuleList(self.modules).modules() if type(each) is nn.BatchNorm1d):
                    norm.reset_running_stats()
            for optimizer, scheduler in zip(self.optimizers, self.schedulers, strict=True):
                optimizer.step()
                optimizer.zero_grad()
                scheduler.step()
        return self

    def _reduce(self):
        """What no engine does for the gradients."""
        named = {name: each.grad for name, each in self.named_parameters().items() if each.grad is not None}
        for gradient, name in {gradient: name for name, gradient in named.items()}.items():
            if self.schedule is not None:
                gradient /= MICROBATCHES
            if "ep" in self.words and "experts" not in name:
                dist.all_reduce(gradient.div_(self.width), group=self.mesh["data"].get_group())
        if self.schedule is not None and "v" not in self.words:
            tied = named.get("embed.weight", named.get("head.weight", torch.zeros(WORDS, WIDTH)))
            dist.all_reduce(
                tied.to_local() if isinstance(tied, DTensor) else tied, group=self.mesh["stages"].get_group()
            )

    def whole(self):
        """Collective. By torch's own accessors. A buffer is listed for each replica."""
        own = {}
        for name, parameter in self.named_parameters().items():
            state = next((each.state[parameter] for each in self.optimizers if each.state.get(parameter)), {})
            group = next(
                g for each in self.optimizers for g in each.param_groups if any(p is parameter for p in g["params"])
            )
            own[name] = {"weight": parameter, "lr": group["lr"], "decay": group["weight_decay"]}
            own[name] |= {key: state[key] for key in ("step", *MOMENTS) if key in state}
        for module in self.modules:
            own |= {
                f"{name.removeprefix('module.')}@{self.replica}": {"weight": b} for name, b in module.named_buffers()
            }
        own = {name: {key: gathered(value) for key, value in each.items()} for name, each in own.items()}
        every = [own] * (1 if self.words == ["plain"] else dist.get_world_size())
        if len(every) > 1:
            dist.all_gather_object(every, own)
        whole = {name: each for theirs in every for name, each in theirs.items()}
        whole.setdefault("head.weight", whole["embed.weight"])
        return dict(sorted(whole.items()))


def without_replicas(whole):
    return {name.removesuffix("@0"): each for name, each in whole.items() if "@" not in name or name.endswith("@0")}

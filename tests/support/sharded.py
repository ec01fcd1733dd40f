"""One awkward model under every way of sharding it, and its whole state by each engine's own accessors."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import (
    FullOptimStateDictConfig,
    FullStateDictConfig,
    FullyShardedDataParallel,
    ShardingStrategy,
    StateDictType,
    fully_shard,
)
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import safeckpt
from tests.support.compare import assert_same
from tests.support.models import WithExtraState
from tests.support.old_torch import let_fsdp2_step_on_a_cpu

let_fsdp2_step_on_a_cpu()

ZEROS = [f"zero{stage}-{dtype}" for stage in (1, 2, 3) for dtype in ("fp32", "bf16")]
MOMENTS = ("exp_avg", "exp_avg_sq")


class Net(nn.Module):
    """A tie, a frozen layer, buffers, extra state, sizes that no number of ranks divides, and a single row."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(11, 7)
        self.frozen = nn.Linear(7, 7).requires_grad_(False)
        self.mlp = nn.Sequential(nn.Linear(7, 12), nn.GELU(), nn.Linear(12, 7))
        self.conv = nn.Conv2d(7, 7, (1, 3), padding=(0, 1))
        self.norm = nn.BatchNorm1d(7)
        self.notes = WithExtraState({"steps": 0})
        self.gate = nn.Linear(7, 1)
        self.head = nn.Linear(7, 11, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        hidden = self.mlp(self.frozen(self.embed(tokens)))
        hidden = self.norm(self.conv(hidden.t()[None, :, None])[0, :, 0].t())
        self.notes.notes = {"steps": self.notes.notes["steps"] + self.training}
        hidden = nn.functional.dropout(hidden, 0.1, self.training) * self.gate(hidden)
        return self.head(hidden).float().square().mean() + self.notes(hidden[:, :2]).float().square().mean()


def adamw(model):
    named = list(model.named_parameters())
    groups = [
        {"params": [p for name, p in named if not name.endswith("bias")]},
        {"params": [p for name, p in named if name.endswith("bias")], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW([group for group in groups if group["params"]], lr=0.01)


def fsdp2(model, mesh=None):
    mesh = mesh or init_device_mesh("cpu", (dist.get_world_size(),))
    for part in (model.mlp, model.frozen, model):
        fully_shard(part, mesh=mesh)
    return model


def tensor_parallel(model, mesh=None):
    mesh = mesh or init_device_mesh("cpu", (dist.get_world_size(),))
    return parallelize_module(model, mesh, {"mlp.0": ColwiseParallel(), "mlp.2": RowwiseParallel()})


def two_dimensions(model):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
    return fsdp2(tensor_parallel(model, mesh["tensor"]), mesh["data"])


def fsdp1(model, memory_format=torch.channels_last, **options):
    options |= {"device_id": torch.device("cpu")}
    model.conv.to(memory_format=memory_format)
    model.mlp, model.frozen = (FullyShardedDataParallel(part, **options) for part in (model.mlp, model.frozen))
    return FullyShardedDataParallel(model, **options)


def mesh_of_replicas():
    return init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicas", "shards"))


WRAPPERS = {
    "plain": lambda model: model,
    "fsdp2": fsdp2,
    "tp": tensor_parallel,
    "fsdp1": lambda model: fsdp1(model, use_orig_params=True),
    "fsdp1-flat": fsdp1,
    "fsdp1_contiguous": lambda model: fsdp1(model, torch.contiguous_format, use_orig_params=True),
    "fsdp1-grads": lambda model: fsdp1(model, use_orig_params=True, sharding_strategy=ShardingStrategy.SHARD_GRAD_OP),
    "fsdp1-whole": lambda model: fsdp1(model, use_orig_params=True, sharding_strategy=ShardingStrategy.NO_SHARD),
    "hsdp": lambda model: fsdp2(model, mesh_of_replicas()),
    "fsdp2+tp": two_dimensions,
}


def engine_for(model, stage, dtype="fp32", optimizer=None, scheduler=None, zero=None, **config):
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # spares a long C++ build
    deepspeed.get_accelerator().is_fp16_supported = lambda: True  # torch does it on any CPU, if slowly
    usual = {
        "train_micro_batch_size_per_gpu": 1,
        "zero_optimization": {"stage": stage, "stage3_param_persistence_threshold": 0} | (zero or {}),
        "bf16": {"enabled": dtype == "bf16"},
    }
    optimizer = optimizer or adamw(model)
    engine = deepspeed.initialize(model=model, optimizer=optimizer, lr_scheduler=scheduler, config=usual | config)[0]
    assert engine.zero_optimization_stage() == stage
    return engine


def state_under(kind, seed=0, **config):
    torch.manual_seed(seed)
    model = Net()
    # Ranks of one tensor-parallel group take the same batch and the same dropout.
    rank = dist.get_rank() if dist.is_initialized() else 0
    torch.manual_seed(seed + {"tp": 0, "fsdp2+tp": rank // 2}.get(kind, rank))
    if kind.startswith("zero"):
        model.norm.to(torch.bfloat16 if kind.endswith("bf16") else torch.float32)  # DeepSpeed leaves buffers alone
        optimizer = adamw(model)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        return {"model": engine_for(model, int(kind[4]), kind[6:], optimizer, scheduler, **config)}
    optimizer = adamw(model := WRAPPERS[kind](model))
    return {"model": model, "optimizer": optimizer, "scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)}


def is_engine(model):
    return type(model).__name__ == "DeepSpeedEngine"


def take_steps(state, count):
    model = state["model"]
    for _ in range(count):
        loss = model(torch.randint(11, (6,)))
        if is_engine(model):
            model.backward(loss)
            model.step()
            if model.global_steps == 1 and hasattr(model.optimizer, "_hp_optimizer_states_linked"):
                # DeepSpeed links its accessors when only the first parameter group has any state.
                model.optimizer._hp_optimizer_states_linked = False
                model.optimizer._lazy_init_hp_params_optimizer_state()
        else:
            loss.backward()
            state["optimizer"].step()
            state["optimizer"].zero_grad()
            state["scheduler"].step()
    return state


def save_run(root, state, step, **options):
    with safeckpt.Checkpointer(root, state, **options) as ckpt:
        ckpt.resume()
        ckpt.save(step)


def resume_run(root, state, **options):
    with safeckpt.Checkpointer(root, state, **options) as ckpt:
        return ckpt.resume()


def gathered(value):
    if isinstance(value, torch.Tensor):
        return (value.full_tensor() if isinstance(value, DTensor) else value).detach().clone().contiguous()
    return value


def weights_of(model):
    """Collective."""
    if is_engine(model):
        import deepspeed

        with deepspeed.zero.GatheredParameters(list(model.parameters())):
            state = {name: gathered(value) for name, value in model.module.state_dict().items()}
    elif isinstance(model, FullyShardedDataParallel):
        with _whole_state_dicts(model):
            state = model.state_dict()
    else:
        state = model.state_dict()
    return {name: gathered(state[name]) for name in sorted(state)}


def _whole_state_dicts(model):
    configs = FullStateDictConfig(offload_to_cpu=False), FullOptimStateDictConfig(offload_to_cpu=False)
    return FullyShardedDataParallel.state_dict_type(model, StateDictType.FULL_STATE_DICT, *configs)


def whole(state):
    """Collective. `masters` are the parameters as the optimizer has them."""
    model, weights = state["model"], weights_of(state["model"])
    if is_engine(model):
        from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state

        trained = {name: p for name, p in model.module.named_parameters() if p.requires_grad}
        moments = {name: {key: safe_get_full_optimizer_state(p, key) for key in MOMENTS} for name, p in trained.items()}
        masters = {name: gathered(safe_get_full_fp32_param(p)) for name, p in trained.items()}
        optimizer, scheduler = model.optimizer.optimizer, model.lr_scheduler
    else:
        optimizer, scheduler = state["optimizer"], state["scheduler"]
        if isinstance(model, FullyShardedDataParallel):
            with _whole_state_dicts(model):
                moments = FullyShardedDataParallel.optim_state_dict(model, optimizer)["state"]
        else:
            moments = {name: optimizer.state[p] for name, p in model.named_parameters() if optimizer.state.get(p)}
        masters = {name: weights[name] for name in moments}
    return {
        "weights": weights,
        "masters": dict(sorted(masters.items())),
        "moments": {name: [gathered(moments[name][key]) for key in MOMENTS] for name in sorted(moments)},
        "steps": sorted({int(each["step"]) for each in optimizer.state.values() if each}),
        "rates": [optimizer.param_groups[0]["lr"], scheduler.last_epoch],
    }


def assert_carried_over(found, expected):
    """Into another layout or another precision. Each rank has its own batch statistics, so they are left out."""
    for key in ("masters", "moments", "steps", "rates"):
        assert_same(found[key], expected[key])
    assert found["weights"].keys() == expected["weights"].keys()
    for name, value in found["weights"].items():
        source = expected["masters"].get(name.replace("head", "embed"), expected["weights"][name])
        if "running" not in name:
            assert_same(value, source.to(value.dtype) if isinstance(value, torch.Tensor) else source)

"""Run on two ranks, and then on three and on four: every way of sharding, saved and resumed in every other."""

import math

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, ShardedStateDictConfig, StateDictType, fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

import safeckpt
from tests.support.cases import case, count, folder, logged, rank, run_cases
from tests.support.compare import assert_same
from tests.support.files import stock_tensors
from tests.support.models import snapshot
from tests.support.runs import steps_in
from tests.support.sharded import (
    ZEROS,
    Net,
    adamw,
    assert_carried_over,
    engine_for,
    fsdp2,
    gathered,
    is_engine,
    resume_run,
    save_run,
    state_under,
    take_steps,
    weights_of,
    whole,
)

TORCHS = ["fsdp2", "tp", "fsdp1", "fsdp1-flat"]
RARER = ["fsdp1-grads", "fsdp1-whole"]


def evaluate(model):
    """It leaves some engines with gathered parameters."""
    model.eval()
    with torch.no_grad():
        loss = model(torch.arange(6))
    model.train()
    return loss


@case(*TORCHS, *ZEROS, thorough=RARER)
@case("fsdp2+tp", thorough=["hsdp"], ranks=4)
def resumes_bit_for_bit(kind):
    root = folder / kind
    state = take_steps(state_under(kind), 2)
    at_the_save = whole(state)
    evaluate(state["model"])
    with safeckpt.Checkpointer(root, state) as ckpt:
        ckpt.save(2)
        unbroken = whole(take_steps(state, 2))  # while the save is in flight
    if rank == 0:
        torch.save(at_the_save, folder / f"{kind}.expected")
    for other in (state_under(kind, seed=1), state):
        evaluate(other["model"])
        assert resume_run(root, other) == 2
        assert_same(whole(take_steps(other, 2)), unbroken)
        if is_engine(engine := other["model"]):
            assert (engine.global_steps, engine.global_samples, engine.micro_steps) == (4, 4 * count, 4)
    assert not logged, logged
    saves_whole_weights(folder / f"{kind}.whole", state)


def saves_whole_weights(root, state):
    model, expected = state["model"], whole(state)
    root.mkdir(exist_ok=True)
    if rank == 0 or not is_engine(model) or model.zero_optimization_stage() == 3:
        safeckpt.save(model, root / "weights", max_shard_size=600)
    loss = evaluate(model)
    with_optimizer = state | (
        {"optimizer": model.optimizer, "scheduler": model.lr_scheduler} if is_engine(model) else {}
    )
    safeckpt.save(with_optimizer, root / "all")
    saving = safeckpt.save_async(with_optimizer, root / "later")
    take_steps(state, 1)
    saving.result()
    dist.barrier()
    assert (root / "later").read_bytes() == (root / "all").read_bytes()
    if rank == 0:
        loaded = safeckpt.load(root / "weights")
        assert_same({name: gathered(loaded[name]) for name in sorted(loaded)}, expected["weights"])
        assert loaded["head.weight"] is loaded["embed.weight"]
        Net().load_state_dict(loaded)
    evaluate(model)
    safeckpt.load_into(with_optimizer, root / "all")
    assert evaluate(model) == loss or rank  # whose batch statistics are now rank 0's
    assert_carried_over(whole(state), expected)


@case(
    *((kind, kind) for kind in (*TORCHS, *ZEROS[1::2])),
    *[("fsdp2", "fsdp1"), ("fsdp1", "tp"), ("tp", "fsdp2")],
    *[("zero3-bf16", "fsdp2"), ("zero3-fp32", "fsdp1"), ("zero3-bf16", "zero2-bf16")],
    *[("fsdp2", "zero3-bf16"), ("fsdp1", "zero1-fp32"), ("zero1-bf16", "zero3-fp32")],
    thorough=[(kind, kind) for kind in (*RARER, *ZEROS[::2])],
    ranks=3,
)
@case(("fsdp2", "fsdp2+tp"), thorough=[("fsdp2", "hsdp")], ranks=4)
def resumes_from(saved, kind):
    state = state_under(kind, seed=2)
    assert resume_run(folder / saved, state) == 2
    assert_carried_over(whole(state), torch.load(folder / f"{saved}.expected"))
    assert not is_engine(state["model"]) or state["model"].global_steps == 2
    assert whole(take_steps(state, 1))["steps"] == [3]
    assert rank or "random numbers and batches will differ" in logged.pop()


@case(*TORCHS, *ZEROS, thorough=RARER)
def plain_weights_load_into(kind):
    plain, state = Net(), state_under(kind, seed=3)
    if rank == 0:
        safeckpt.save_model(plain, folder / "plain")  # with one name for the tie
    dist.barrier()
    take_steps(state, 1)
    safeckpt.load_model(state["model"], folder / "plain")
    plain.load_state_dict(safeckpt.load(folder / "plain"))
    found = whole(state)
    for name, master in found["masters"].items():
        assert_same(master, plain.state_dict()[name])
    for name, tensor in plain.named_parameters():
        assert_same(found["weights"][name], tensor.detach().to(found["weights"][name].dtype))


@case()
def each_piece_is_written_once(root):
    mesh = init_device_mesh("cpu", (count,))
    torch.manual_seed(0)
    state = {
        "replicas": {str(n): distribute_tensor(torch.rand(50, 50), mesh, [Replicate()]) for n in range(4)},
        "mixed": {
            "part": distribute_tensor(torch.rand(3, 5), mesh, [Shard(1)]),
            "plain": list(torch.rand(4, 5000).unbind()),
        },
        "large": {str(n): torch.rand(3 << 20) for n in range(4)},
        "model": DistributedDataParallel(nn.Linear(3000, 3000)),
    }
    save_run(root, state, 1)
    for key, share in (("replicas", 2 * 2500), ("large", 2 * (3 << 20)), ("mixed", 2 * 5000 + (9, 6)[rank])):
        held = stock_tensors(root / f"checkpoint-1/state/{key}.pieces-{rank}.safetensors")
        assert sum(tensor.numel() for tensor in held.values()) == share
    assert sorted(stock_tensors(root / "checkpoint-1/model.safetensors")) == ["bias", "weight"]
    assert_same(safeckpt.load(root / "checkpoint-1", keys="large")["large"], state["large"])
    expected = {name: tensor.clone() for name, tensor in state["large"].items()}
    state["large"]["2"].zero_()
    resume_run(root, state)
    assert_same(state["large"], expected)


@case()
def tensors_of_many_blocks(root):
    torch.manual_seed(0)
    mesh, tensors = (
        init_device_mesh("cpu", (count,)),
        {"a": torch.rand(2051, 1301), "b": torch.rand(7, 901, 777).half()},
    )
    tensors |= {"scalar": torch.tensor(2.5), "empty": torch.empty(0, 3), "flags": torch.rand(5, 3) > 0.5}

    def cut(dim, fill=torch.clone):
        placements = {
            name: Shard(min(dim, t.dim() - 1)) if t.numel() > 1 else Replicate() for name, t in tensors.items()
        }
        return {name: distribute_tensor(fill(tensor), mesh, [placements[name]]) for name, tensor in tensors.items()}

    for dim in (0, 1, 2):
        safeckpt.save_file(cut(dim), root / "whole")
        assert_same({name: stock_tensors(root / "whole")[name] for name in tensors}, tensors)
        save_run(root / str(dim), {"tensors": cut(dim)}, 1)
        for source, entry in ((root / "whole", None), (root / f"{dim}/checkpoint-1", "tensors")):
            safeckpt.load_into(target := cut((dim + 1) % 3, torch.zeros_like), source, entry=entry)
            assert_same({name: tensor.full_tensor() for name, tensor in target.items()}, tensors)
        dist.barrier()
        if rank == 0:
            safeckpt.convert(root / f"{dim}/checkpoint-1", root / "converted", entry="tensors")
            assert safeckpt.diff(root / "converted", root / "whole").equal


@case()
def strided_shards(root):
    from torch.distributed.tensor.placement_types import _StridedShard

    mesh, packed = init_device_mesh("cpu", (count,)), torch.arange(24.0).view(8, 3)
    own = packed.view(2, count, -1, 3)[:, rank].reshape(-1, 3)  # half of a gate's rows, and half of an up projection's
    save_run(root, state := {"packed": DTensor.from_local(own.clone(), mesh, [_StridedShard(0, split_factor=2)])}, 1)
    assert_same(safeckpt.load(root / "checkpoint-1")["packed"], packed)
    state["packed"].to_local().zero_()
    resume_run(root, state)
    assert_same(state["packed"].to_local(), own)


class Average:
    """As a user's own object that holds sharded state."""

    def __init__(self, model):
        self.values = {name: p.detach().clone() for name, p in model.named_parameters()}
        self.seen = rank

    def state_dict(self):
        return {"values": self.values, "seen": self.seen}

    def load_state_dict(self, state):
        self.values, self.seen = state["values"], state["seen"]


@case()
def an_objects_own_dtensors_and_each_ranks_values(root):
    average, other = (Average(state_under("fsdp2", seed)["model"]) for seed in (0, 1))
    other.seen = -1
    save_run(root, {"average": average}, 1)
    resume_run(root, {"average": other})
    assert other.seen == rank
    safeckpt.save(average, root / "whole")
    for name, value in average.values.items():
        assert_same(other.values[name].to_local(), value.to_local())
        assert_same(safeckpt.load(root / "whole")["values"][name], value.full_tensor())


class ByRows(torch.optim.Optimizer):
    """As Adafactor, which cannot step DTensors."""

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            state = self.state[parameter]
            state["rows"] = state.get("rows", 1) * 0.5 + parameter.grad.square().sum(1, keepdim=True)
            parameter -= parameter.grad / state["rows"]


@case()
def state_that_is_not_shaped_like_its_parameter(root):
    def trained(seed, resume):
        torch.manual_seed(seed)
        model = fully_shard(nn.Linear(6, 4, bias=False), mesh=init_device_mesh("cpu", (count,)))
        state = {"model": model, "optimizer": ByRows(model.parameters(), {})}
        for step in range(resume_run(root, state) if resume else 0, 3):
            model(torch.full((2, 6), step + rank + 1.0)).square().sum().backward()
            state["optimizer"].step()
            state["optimizer"].zero_grad()
            if step == 0 and not resume:
                save_run(root, state, 1)
        return weights_of(model)

    assert_same(trained(0, resume=False), trained(1, resume=True))


@case("fsdp", "zero3")
def weights_for_other_tools(root, engine):
    torch.manual_seed(0)
    expected = snapshot(nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5)))
    expected["1.weight"] = expected["0.weight"]

    def model():
        made = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5))
        made[1].weight = made[0].weight
        made.load_state_dict(expected)
        return made

    older = FullyShardedDataParallel(model(), device_id=torch.device("cpu"))
    newer = fully_shard(model(), mesh=init_device_mesh("cpu", (count,)))
    for sharded in (newer, older) if engine == "fsdp" else [engine_for(model(), 3)]:
        normalized = safeckpt.normalize(sharded)
        assert normalized.aliases == {"1.weight": "0.weight"}
        assert_same(normalized.tensors, {name: expected[name] for name in ("0.weight", "1.bias")})
        safeckpt.save_model(sharded, root / "model")
        assert sorted(stock_tensors(root / "model")) == ["0.weight", "1.bias"]
        dist.barrier()
    with FullyShardedDataParallel.state_dict_type(
        older, StateDictType.SHARDED_STATE_DICT, ShardedStateDictConfig(False)
    ):
        dicts = [newer.state_dict(), older.state_dict()]
    for state in dicts:
        assert_same(
            dict(sorted(safeckpt.normalize(state, dedupe=False).tensors.items())), dict(sorted(expected.items()))
        )


@case()
def nan_in_one_ranks_piece_is_passed_over(root):
    state = take_steps(state_under("fsdp2"), 1)
    save_run(root, state, 1)
    with safeckpt.Checkpointer(root, state, keep_last=1) as ckpt:
        ckpt.resume()
        state["model"].mlp[0].weight.to_local().detach()[0, 0] = math.nan if rank == 1 else 0
        ckpt.save(2)
    assert steps_in(root) == [1, 2] and resume_run(root, state) == 1
    assert rank or "'model.mlp.0.weight'" in logged.pop()
    logged.clear()


@case("fsdp2", "zero2-bf16", thorough=["tp", "fsdp1", "fsdp1-flat", "zero3-fp32"])
def moments_that_diverge_in_one_ranks_shard_count(root, kind):
    take_steps(state := state_under(kind), 1)
    optimizer = state["model"].optimizer.optimizer if is_engine(state["model"]) else state["optimizer"]
    with safeckpt.Checkpointer(root, state, keep_last=1) as ckpt:
        ckpt.save(1)
        for moments in optimizer.state.values() if rank == 1 else ():
            (local.to_local() if isinstance(local := moments["exp_avg_sq"], DTensor) else local).fill_(math.inf)
        ckpt.save(2)
        assert ckpt.resume() == 1
    logged.clear()


def steps_on(engine, batches):
    for batch in batches:
        engine.backward(engine(batch.to(next(engine.parameters()).dtype)).float().square().mean())
        engine.step()
    return weights_of(engine), engine.skipped_steps, getattr(engine.optimizer, "loss_scale", None)


@case(deepspeed=True)
def other_deepspeed_settings(root):
    """Each is resumed from a state that names the optimizer which DeepSpeed was given."""
    scaled = {"enabled": True, "initial_scale_power": 22, "loss_scale_window": 2, "hysteresis": 2}
    settings = {
        "a loss scale": {"stage": 2, "fp16": scaled},
        "a loss scale at stage 3": {"stage": 3, "fp16": scaled},
        "fp32 gradients": {"stage": 1, "dtype": "bf16", "data_types": {"grad_accum_dtype": "fp32"}},
        "accumulation": {"stage": 2, "gradient_accumulation_steps": 2, "zero": {"round_robin_gradients": True}},
        "persistent parameters": {"stage": 3, "zero": {"stage3_param_persistence_threshold": 10, "sub_group_size": 9}},
        "offload": {"stage": 3, "zero": {"offload_optimizer": {"device": "cpu"}}, "zero_force_ds_cpu_optimizer": False},
        "no ZeRO": {"stage": 0},
    }
    batches = torch.rand(16, 3, 5, generator=torch.Generator().manual_seed(rank))
    for name, config in settings.items():
        outcomes = []
        for seed in (0, 1):
            torch.manual_seed(seed)
            model = nn.Sequential(nn.Linear(5, 9), nn.Tanh(), nn.Linear(9, 3))
            engine = engine_for(model, optimizer=(optimizer := adamw(model)), **config)
            with safeckpt.Checkpointer(root / name, {"engine": engine, "given": optimizer}) as ckpt:
                if not ckpt.resume():
                    _, skipped, _ = steps_on(engine, batches[:10])
                    assert "loss scale" not in name or 0 < skipped < 10
                    ckpt.save(1)
            outcomes.append([*steps_on(engine, batches[10:]), engine.global_steps])
        assert_same(*outcomes)


@case("fsdp2", "fsdp1", *ZEROS[1::2], *((kind, "offloaded") for kind in ZEROS[2::2]))
def a_rollback_drops_what_a_backward_pass_left(root, kind, offloaded=False):
    offload = {"zero": {"offload_optimizer": {"device": "cpu"}}, "zero_force_ds_cpu_optimizer": False}
    config = offload if offloaded else {}
    state = take_steps(state_under(kind, **config), 1)
    with safeckpt.Checkpointer(root, state) as ckpt:
        ckpt.save(1)
        unbroken, model = whole(take_steps(state, 2)), state["model"]
        sync = getattr(model, "set_requires_gradient_sync", bool)
        sync(False)
        (model.backward if is_engine(model) else torch.Tensor.backward)(model(torch.arange(6)) * 1e4)
        sync(True)
        ckpt.resume()
    assert_same(whole(take_steps(state, 2)), unbroken)


class Learner:
    def __init__(self, state):
        self.model, self.optimizer, self.scheduler = state.values()

    def state_dict(self):
        return {name: part.state_dict() for name, part in vars(self).items()}

    def load_state_dict(self, state):
        for name, part in vars(self).items():
            part.load_state_dict(state[name])


@case()
def an_objects_own_optimizer_gets_dtensors_before_its_first_step(root):
    state, fresh = take_steps(state_under("fsdp2"), 1), state_under("fsdp2", seed=1)
    save_run(root, {"learner": Learner(state)}, 1)
    unbroken = whole(take_steps(state, 1))
    resume_run(root, {"learner": Learner(fresh)})
    assert_same(whole(take_steps(fresh, 1)), unbroken)


@case(deepspeed=True)
def a_model_from_the_meta_device(root):
    from accelerate import init_empty_weights

    def build():
        model = nn.Sequential(nn.Linear(3, 4))
        model.register_buffer("frequencies", torch.arange(4.0), persistent=False)
        return model

    torch.manual_seed(0)
    save_run(root, {"model": (saved := build())}, 1)
    with init_empty_weights():
        model = build()
    buffers = dict(fully_shard(model, mesh=init_device_mesh("cpu", (count,))).named_buffers())
    for name, buffer in model.to_empty(device=safeckpt.local_device()).named_buffers():
        buffer.copy_(buffers[name])
    resume_run(root, {"model": model})
    assert_same([weights_of(model), model.frequencies], [weights_of(saved), saved.frequencies])


@case(ranks=4)
def replicas_of_a_smaller_mesh(root):
    pairs = init_device_mesh("cpu", (2, 2), mesh_dim_names=("outer", "inner"))["inner"]
    torch.manual_seed(0)
    model = fsdp2(Net(), pairs)
    save_run(root, {"model": model}, 1)
    assert len(list((root / "checkpoint-1/state").glob("model.pieces-*"))) == 4
    assert_same(dict(sorted(safeckpt.load(root / "checkpoint-1")["model"].items())), weights_of(model))
    model.mlp[0].weight.to_local().detach().add_(rank // 2)  # as if each pair had its own expert
    with pytest.raises(safeckpt.UnsupportedValueError, match=r"'model.mlp.0.weight': ranks 0 and 2.*expert parallel"):
        save_run(root / "experts", {"model": model}, 1)


if __name__ == "__main__":
    run_cases()

"""Stock sharded checkpoints: written on two or three ranks, and resumed on the other number, under other engines."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import FullyShardedDataParallel, StateDictType
from torch.distributed.tensor import DTensor, Partial, Shard
from torch.distributed.tensor.placement_types import _StridedShard

import safeckpt
from tests.support import stock
from tests.support.cases import case, count, folder, run_cases
from tests.support.compare import assert_same
from tests.support.sharded import (
    ZEROS,
    assert_carried_over,
    engine_for,
    state_under,
    take_steps,
    weights_of,
    whole,
)
from tests.support.versions import is_older

ZERO_OPTIONS = {
    "zero1-fp32-aligned": {"zero": {"parameter_alignment": True}},
    "zero2-bf16-elastic": {"zero": {"elastic_checkpoint": True}},
    "zero3-bf16-subgroups": {"zero": {"sub_group_size": 40}},
    "zero3-fp32-persistent": {"zero": {"stage3_param_persistence_threshold": 50}},
    "zero1-bf16-accumulation": {"data_types": {"grad_accum_dtype": "fp32"}},
}
FORMS = ["fsdp2-dcp", "fsdp2-files"]
FSDP1 = "fsdp1_contiguous-dcp"
NO_FSDP1 = "its get_state_dict fails where a rank has no part of a tensor" * is_older("torch", "2.9")


def trained(name, steps=3, seed=0):
    kind = "-".join(name.split("-")[: 1 + name.startswith("zero")])
    return take_steps(state_under(kind, seed, **ZERO_OPTIONS.get(name, {})), steps)


def in_full(state):
    engine = state["model"]
    return state if "optimizer" in state else state | {"optimizer": engine.optimizer, "scheduler": engine.lr_scheduler}


@case(FSDP1, ranks=(2, 3), skip=NO_FSDP1)
@case(*ZEROS, *ZERO_OPTIONS, *FORMS, "tp-dcp", "tp-files", ranks=(2, 3))
def written(name):
    """Each at two steps, for the tests that mix them."""
    state, form = trained(name, 2), name.rpartition("-")[2]
    stock.write(state, folder / f"{name}-on-{count}-earlier", form)
    stock.write(take_steps(state, 1), folder / f"{name}-on-{count}", form)


@case("hsdp-dcp", "hsdp-files", "fsdp2+tp-dcp", "fsdp2+tp-files", ranks=4)
def written_on_a_mesh(name):
    stock.write(trained(name), folder / f"{name}-on-4", name.rpartition("-")[2])


@case(ranks=(2, 3), skip="needs torch 2.9" * is_older("torch", "2.9"))
def written_with_no_collectives():
    stock.write(trained("fsdp2"), folder / f"apart-on-{count}", use_collectives=False)


@case(1, 2, ranks=(2, 3), deepspeed=True)
def round_robin_is_undone(stage):
    """DeepSpeed's own accessors are wrong here, so the oracle is the same run without the option."""
    usual = take_steps(state_under(f"zero{stage}-fp32"), 2)
    dealt = take_steps(state_under(f"zero{stage}-fp32", zero={"round_robin_gradients": True}), 2)
    dealt["model"].save_checkpoint(root := folder / f"dealt-{stage}-on-{count}")
    dist.barrier()
    resumed, alone = state_under("plain"), state_under("plain")
    safeckpt.load_into(resumed, root)
    found, expected = whole(resumed), whole(usual)
    for key in ("masters", "moments"):
        torch.testing.assert_close(found[key], expected[key], rtol=1e-3, atol=1e-6 if key == "moments" else 0.03)
    assert_same(found["masters"], {name: whole(dealt)["weights"][name] for name in found["masters"]})
    trainable = [[each for each in group["params"] if each.requires_grad] for group in alone["optimizer"].param_groups]
    alone["optimizer"] = torch.optim.AdamW([{"params": each} for each in trainable])
    safeckpt.load_into(alone["optimizer"], root)
    assert_same(whole(alone)["moments"], found["moments"])


@case("zero0-fp32", "zero0-bf16")
def stage_0_is_read(name):
    (state := trained(name))["model"].save_checkpoint(root := folder / name, client_state={"epoch": 4, "model": "m"})
    dist.barrier()
    engine, loaded = state["model"], safeckpt.load(root)
    inner = getattr(engine.optimizer, "optimizer", engine.optimizer)
    assert_same(loaded["optimizer"]["state"], inner.state_dict()["state"])
    assert_same(loaded["model"]["mlp.0.weight"], engine.module.mlp[0].weight.detach())
    assert (loaded["epoch"], loaded["client_model"], loaded["global_steps"]) == (4, "m", 3)
    assert safeckpt.load(root / "global_step3")["module"].keys() == loaded["model"].keys()
    resumed = stock.plain_resumed(root)
    assert_same(*([each["exp_avg"] for each in one.state.values()] for one in (resumed["optimizer"], inner)))


@case(thorough=[FSDP1], skip=NO_FSDP1)
@case("zero1-fp32", "zero2-bf16", "zero3-bf16", *FORMS, thorough=["zero3-fp32"])
def a_run_goes_on_exactly(name):
    unbroken, resumed = trained(name), trained(name, 1, seed=1)
    safeckpt.load_into(in_full(resumed), folder / f"{name}-on-2")
    found = []
    for state in (unbroken, resumed):
        torch.manual_seed(dist.get_rank())
        found.append(whole(take_steps(state, 2)))
    assert_carried_over(*found)
    assert getattr(resumed["model"], "global_steps", 5) == 5


@case((FSDP1, "fsdp2"), ranks=3, skip=NO_FSDP1)
@case(
    ("zero2-bf16", "zero3-bf16"),
    ("zero3-bf16", "fsdp2"),
    ("zero3-fp32", "zero1-fp32"),
    ("fsdp2-dcp", "zero3-fp32"),
    ("fsdp2-dcp", "fsdp1"),
    ("fsdp2-files", "fsdp2"),
    ("fsdp2-files", "zero2-fp32"),
    ranks=3,
)
def a_run_goes_on_elsewhere(source, target):
    state, root = state_under(target, seed=1), folder / f"{source}-on-2"
    safeckpt.load_into(in_full(state), root)
    if target.startswith("zero") and target[4] != "3":
        state["model"].optimizer._lazy_init_hp_params_optimizer_state()
    assert_carried_over(whole(state), stock.live_state(root))
    take_steps(state, 1)


@case(1, 3, deepspeed=True)
def a_loss_scale_comes_back(stage):
    def engine():
        scale = {"enabled": True, "initial_scale_power": 4, "loss_scale_window": 1}
        return engine_for(torch.nn.Linear(3, 3), stage, fp16=scale)

    saved, resumed = engine(), engine()
    for _ in range(3):
        saved.backward(saved(torch.rand(2, 3).half()).mean())
        saved.step()
    saved.save_checkpoint(root := folder / f"scale-{stage}")
    dist.barrier()
    with safeckpt.Checkpointer(root, {"model": resumed}) as ckpt:
        assert ckpt.resume() == 3
    assert resumed.optimizer.loss_scaler.cur_scale == saved.optimizer.loss_scaler.cur_scale > 16


@case(deepspeed=True)
def a_module_that_one_parent_holds_twice(root):
    shared, other = torch.nn.Linear(3, 3), torch.nn.Linear(3, 3)
    engine = engine_for(torch.nn.Sequential(shared, other, shared), 3)
    engine.save_checkpoint(root)
    expected = weights_of(engine)
    assert_same(dict(sorted(safeckpt.load(root)["model"].items())), expected)


def assert_file_is_refused(root, state, words):
    root.mkdir(parents=True, exist_ok=True)
    torch.save(state, root / f"model_rank{dist.get_rank()}.pt")
    dist.barrier()
    with pytest.raises(safeckpt.CheckpointError, match=f"model_rank0.pt.*{words}.*does not read"):
        safeckpt.load(root)


@case()
def a_placement_is_never_guessed(root):
    mesh = dist.init_device_mesh("cpu", (count,))
    for words, placement in (("Partial", Partial()), ("_StridedShard", _StridedShard(0, split_factor=2))):
        assert_file_is_refused(root / words, {"x": DTensor.from_local(torch.ones(4), mesh, [placement])}, words)


@case(skip="needs torch 2.10" * is_older("torch", "2.10"))
def a_shard_order_is_never_guessed(root):
    tensor = DTensor.from_local(torch.ones(4), dist.init_device_mesh("cpu", (1, count)), [Shard(0), Shard(0)])
    tensor._spec.shard_order = (tensor._spec.shard_order[0]._replace(mesh_dims=(1, 0)),)
    assert_file_is_refused(root, {"x": tensor}, "shard_order")


@case("SHARDED_STATE_DICT", "LOCAL_STATE_DICT")
def parts_from_fsdp1_are_refused(kind):
    model = state_under("fsdp1_contiguous")["model"]
    with FullyShardedDataParallel.state_dict_type(model, StateDictType[kind]):
        assert_file_is_refused(folder / kind, model.state_dict(), "FSDP1")


if __name__ == "__main__":
    run_cases()

"""Run on two ranks and on three: each option that moves ZeRO's flat buffers, and the optimizers beside ZeRO."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

import safeckpt
from tests.fixtures import contents
from tests.support.cases import case, count, logged, rank, run_cases
from tests.support.compare import assert_same
from tests.support.sharded import Net, engine_for, fsdp2, resume_run, save_run, weights_of
from tests.support.stacks import assert_close_to_plain, plain, stack, train_plainly

ROUND_ROBIN, ALIGNED = {"round_robin_gradients": True}, {"parameter_alignment": True}
OFFLOAD = {"offload_optimizer": {"device": "cpu", "pin_memory": False}}
BELOW_3 = {
    "usual": {},
    "round robin": ROUND_ROBIN,
    "aligned": ALIGNED,
    "round robin, aligned": ROUND_ROBIN | ALIGNED,
    "offload": OFFLOAD,
    "round robin, offload": ROUND_ROBIN | OFFLOAD,
    "small buckets": {"reduce_bucket_size": 16, "allgather_bucket_size": 16, "contiguous_gradients": False},
    "elastic": {"elastic_checkpoint": True, "reduce_scatter": False},
}
AT_3 = {
    "usual": {},
    "sub-groups": {"sub_group_size": 20},
    "persistent": {"stage3_param_persistence_threshold": 20},
    "offload": OFFLOAD,
    "offload, sub-groups": OFFLOAD | {"sub_group_size": 20, "offload_param": {"device": "cpu", "pin_memory": False}},
    "round robin": ROUND_ROBIN,
    "secondary partitions": {"zero_hpz_partition_size": count},
}
OPTIONS = {
    f"{stage}, {dtype}, {name}": (stage, dtype, options, {})
    for stage in (1, 2, 3)
    for dtype in ("fp32", "bf16")
    for name, options in (AT_3 if stage == 3 else BELOW_3).items()
}
OPTIONS["1, bf16, fp32 gradients"] = (1, "bf16", ROUND_ROBIN, {"data_types": {"grad_accum_dtype": "fp32"}})
OPTIONS["2, fp16, round robin"] = (2, "fp16", ROUND_ROBIN, {"fp16": {"enabled": True, "initial_scale_power": 4}})
SAMPLE = ["2, bf16, round robin", "1, fp32, round robin, aligned", "3, bf16, sub-groups"]


def engine_under(name, seed):
    stage, dtype, options, config = OPTIONS[name]
    return engine_for(
        stack(seed), stage, dtype, zero=options, zero_force_ds_cpu_optimizer=False, gradient_clipping=0.0, **config
    )


def train(engine, steps):
    for number in steps:
        engine.backward(engine(number))
        engine.step()
    return engine


@case(*SAMPLE, thorough=[name for name in OPTIONS if name not in SAMPLE], ranks=(2, 3), deepspeed=True)
def resumes_exactly(root, name):
    engine = train(engine_under(name, 0), range(3))
    save_run(root, {"model": engine}, 3)
    at_the_save, unbroken = weights_of(engine), weights_of(train(engine, range(3, 6)))
    resumed = engine_under(name, 1)
    assert resume_run(root, {"model": resumed}) == 3
    assert_same(weights_of(train(resumed, range(3, 6))), unbroken)
    assert_close_to_plain(root / "checkpoint-3", at_the_save, OPTIONS[name][1])
    # The masters follow the weights, also where the engine is not at hand.
    safeckpt.load_into((other := engine_under(name, 2)).module, root / "checkpoint-3")
    for group in other.optimizer.param_groups:
        group["lr"] = 0.0
    assert_same(weights_of(train(other, [0])), at_the_save)
    assert not [each for each in logged if "masters" in each or "loading code" in each], logged


@case(ranks=(2, 3), deepspeed=True)
def an_unknown_layout_is_refused_and_an_edit_is_not(root):
    engine = train(engine_under("2, bf16, round robin", 0), range(1))
    with (
        mock.patch.object(engine.optimizer, "round_robin_bit16_groups", engine.optimizer.bit16_groups),
        pytest.raises(safeckpt.UnsupportedValueError, match=r"masters of .*weight.* are not their weights"),
    ):
        save_run(root, {"model": engine}, 1)
    torch.manual_seed(5)
    engine.module[1].reset_parameters()
    for parameter in engine.parameters():
        parameter.data.clamp_(-0.2, 0.2)
    save_run(root, {"model": engine}, 1)
    assert "masters differ from the weights" in " ".join(logged)
    resume_run(root, {"model": (resumed := engine_under("2, bf16, round robin", 1))})
    assert_same(weights_of(train(resumed, [1])), weights_of(train(engine, [1])))
    logged.clear()


@case(ranks=(2, 3), deepspeed=True)
def the_first_releases_round_robin_is_recovered(root):
    """Its fixtures were saved on two ranks."""
    saved = contents.ROUND_ROBIN
    expected = safeckpt.load(saved / "weights-after-6.safetensors")
    engine = engine_under("2, bf16, round robin", 1)
    safeckpt.load_into({"model": engine, "optimizer": engine.optimizer}, saved / "checkpoint-3")
    apart = engine_under("2, bf16, round robin", 1)
    with pytest.raises(safeckpt.MismatchError, match="under the wrong names"):
        safeckpt.load_into(apart.optimizer, saved / "optimizer.safetensors")
    safeckpt.load_into(apart, saved / "checkpoint-3")
    safeckpt.load_into(apart.optimizer, saved / "optimizer.safetensors")
    for each in (engine, apart):
        torch.testing.assert_close(weights_of(train(each, range(3, 6))), expected, rtol=0, atol=0.005)
    logged.clear()


@case(ranks=(2, 3), deepspeed=True)
def quantized_state_is_refused_before_the_first_step(root):
    import bitsandbytes
    import torchao.optim

    def model():
        return nn.Linear(128, 96 * count, bias=False)

    engine = engine_for(
        inner := model(),
        2,
        optimizer=bitsandbytes.optim.AdamW8bit(inner.parameters()),
        zero_allow_untested_optimizer=True,
    )
    sharded = torch.distributed.fsdp.fully_shard(model(), mesh=torch.distributed.init_device_mesh("cpu", (count,)))
    for state in ({"model": engine}, {"model": sharded, "optimizer": torchao.optim.AdamW8bit(sharded.parameters())}):
        with pytest.raises(safeckpt.UnsupportedValueError, match=r"AdamW8bit keeps its state in blocks"):
            resume_run(root, state)


def redundant(seed, cls):
    model = DistributedDataParallel(stack(seed))
    optimizer = ZeroRedundancyOptimizer(model.parameters(), cls, lr=0.01)
    return {"model": model, "optimizer": optimizer}


@case(ranks=(2, 3))
def zero_redundancy_optimizer_resumes(root):
    for cls in (torch.optim.AdamW, torch.optim.Adafactor):
        state = train_plainly(redundant(0, cls), range(3))
        save_run(root / cls.__name__, state, 3)
        safeckpt.save(state, root / "file")
        state["optimizer"].consolidate_state_dict()
        if rank == 0:
            assert_same(safeckpt.load(root / "file")["optimizer"], state["optimizer"].state_dict())
            safeckpt.save(state, root / "alone")  # which must not wait for the others
        dist.barrier()
        unbroken = weights_of(train_plainly(state, range(3, 6))["model"])
        resumed = [redundant(1, cls) for _ in range(3)]
        resume_run(root / cls.__name__, resumed[0])
        safeckpt.load_into(resumed[1], root / "file")
        safeckpt.load_into(resumed[2], root / "alone")
        safeckpt.load_into(whole := {"model": (model := stack(1)), "optimizer": cls(model.parameters())}, root / "file")
        for each in resumed:
            torch.testing.assert_close(
                weights_of(train_plainly(each, range(3, 6))["model"]), unbroken, rtol=0, atol=0 if count == 2 else 1e-6
            )
        torch.testing.assert_close(
            list(weights_of(train_plainly(whole, range(3, 6))["model"]).values()), list(unbroken.values())
        )
        dist.barrier()


@case(ranks=(2, 3))
def a_parameter_outside_a_sharded_model_is_saved(root):
    def build(seed):
        torch.manual_seed(seed)
        model, scale = fsdp2(Net()), nn.Parameter(torch.rand(3))
        return {"model": model, "optimizer": torch.optim.AdamW([*model.parameters(), scale], foreach=False)}, scale

    (saved, scale), (resumed, restored) = build(0), build(1)
    scale.data += rank  # nothing keeps it the same on all ranks
    save_run(root, saved, 1)
    resume_run(root, resumed)
    assert torch.equal(restored, scale)


@case(ranks=(2, 3))
def paged_state_is_written_once(root):
    state = train_plainly(plain(0), range(1))
    for moments in state["optimizer"].state.values():  # as bitsandbytes marks it on a GPU
        moments["exp_avg"].is_paged, moments["exp_avg"].page_deviceid = True, rank
    save_run(root, state, 1)
    assert [path.name for path in (root / "checkpoint-1/state").glob("optimizer*")] == ["optimizer.safetensors"]
    resume_run(root, resumed := plain(1))
    assert not any(vars(moments["exp_avg"]) for moments in resumed["optimizer"].state.values())


@case(ranks=(2, 3))
def a_value_that_one_rank_loses_is_raised_on_all(root):
    class Average:
        def __init__(self, value):
            self.value = torch.full((2,), value)

        def state_dict(self):
            return {"value": self.value}

        def load_state_dict(self, state):
            self.value = self.value if rank == 1 else state["value"]

    save_run(root, {"average": Average(1.0)}, 1)
    with pytest.raises(
        safeckpt.MismatchError, match=f"(?s){'' if rank == 1 else 'On rank 1.*'}'average.value' did not"
    ):
        resume_run(root, {"average": Average(0.0)})


if __name__ == "__main__":
    run_cases()

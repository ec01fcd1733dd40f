"""Run on two ranks: what goes wrong in a sharded run, and the layouts that are refused."""

import os
import time
import warnings
from collections import OrderedDict
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, StateDictType, fully_shard
from torch.distributed.tensor import DTensor, Partial, Shard
from torch.distributed.tensor.parallel.ddp import _pre_dp_module_transform

import safeckpt
from safeckpt.core.tensors import transfer
from safeckpt.distributed import rendezvous
from tests.support.cases import case, logged, rank, run_cases
from tests.support.compare import assert_same
from tests.support.files import flip, full_disk
from tests.support.models import Tied, snapshot
from tests.support.runs import steps_in
from tests.support.sharded import (
    Net,
    engine_for,
    resume_run,
    save_run,
    state_under,
    take_steps,
    tensor_parallel,
    whole,
)


def on_rank(chosen, patch):
    return patch if rank == chosen else mock.patch.dict({})


def assert_only_step_1(root):
    dist.barrier()
    assert os.listdir(root) == ["checkpoint-1"] and safeckpt.verify(root / "checkpoint-1").ok


def assert_refused(root, value, pattern):
    for attempt in (
        lambda: safeckpt.save(value, root / "file"),
        lambda: safeckpt.Checkpointer(root / "run", {"model": value}, every=100).maybe_save(1),
    ):
        with pytest.raises(safeckpt.UnsupportedValueError, match=pattern):
            attempt()
    assert not (root / "file").exists()


@case()
def one_rank_fills_its_disk(root):
    save_run(root, state := take_steps(state_under("fsdp2"), 1), 1)
    for background in (False, True):
        with (
            pytest.raises(OSError, match="No space" if rank else r"On rank 1: No space.*checkpoint-2/state/"),
            on_rank(1, mock.patch("os.pwrite", full_disk)),
        ):
            save_run(root, state, 2, keep_last=1, background=background)
        assert_only_step_1(root)


@case()
def one_rank_raises(root):
    save_run(root, state := take_steps(state_under("fsdp1"), 1), 1)
    state["model"].notes.notes = (lambda: 0) if rank else None

    def save_a_step():
        with safeckpt.Checkpointer(root, state, keep_last=1) as ckpt:
            ckpt.save(2)

    for attempt in (save_a_step, lambda: safeckpt.save(state, root / "file")):
        with pytest.raises(safeckpt.UnsupportedValueError, match="it is code" if rank else "On rank 1: .*it is code"):
            attempt()
    assert_only_step_1(root)


@case()
def a_gathered_save_fails_on_either_side(root):
    model, path = state_under("fsdp2")["model"], root / "weights"
    safeckpt.save(model, path)
    before, model = path.read_bytes(), state_under("fsdp2", seed=1)["model"]
    for save in (safeckpt.save, lambda *arguments: safeckpt.save_async(*arguments).result()):
        with (
            pytest.raises(OSError, match="On rank 0: No space" if rank else "No space"),
            on_rank(0, mock.patch("os.pwrite", full_disk)),
        ):
            save(model, path)
    with (
        pytest.raises(RuntimeError, match="device lost" if rank else "Rank 1 did not join"),
        on_rank(1, mock.patch.object(transfer, "gather", side_effect=RuntimeError("device lost"))),
    ):
        safeckpt.save(model, path)
    dist.barrier()
    assert os.listdir(root) == ["weights"] and path.read_bytes() == before


@case()
def a_call_on_rank_0_alone_is_explained(root):
    model = state_under("fsdp2")["model"]
    calls = (
        lambda: safeckpt.save(model, root / "weights", timeout=0.5),
        lambda: safeckpt.save_async(model.state_dict(), root / "weights", timeout=0.5),
        lambda: safeckpt.load_into(model, root / "weights", timeout=0.5),
        lambda: safeckpt.normalize(model, timeout=0.5),
    )
    for call in calls if rank == 0 else ():
        started = time.monotonic()
        with (
            pytest.raises(safeckpt.CheckpointError, match=r"Rank 1 did not join .* sharded .*`if rank == 0`"),
            mock.patch.object(rendezvous, "_MENTION_AFTER_SECONDS", 0.1),
        ):
            call()
        assert time.monotonic() - started < 60 and "Rank 1 has yet to join" in logged.pop()
    dist.barrier()
    assert not os.listdir(root)
    safeckpt.save(model, root / "weights", timeout=60)  # the job can go on
    with pytest.raises(safeckpt.CheckpointError, match="Give every rank the same path"):
        safeckpt.save(model, root / f"weights-{rank}")


@case()
def ranks_that_share_no_folder_are_found_out(root):
    with pytest.raises(safeckpt.CheckpointError, match="file system that they share"):
        save_run(root / str(rank), state_under("fsdp2"), 1, timeout=4)
    assert not list(root.glob("*/checkpoint-*"))


@case("fsdp2", "fsdp1", "zero3-bf16", "zero2-bf16")
def saves_leave_the_training_group_alone(root, kind):
    state = take_steps(state_under(kind), 1)
    groups = list(dist.distributed_c10d._world.pg_map)
    before = [group._get_sequence_number_for_group() for group in groups]
    save_run(root / kind, state, 1)
    safeckpt.save_async(state, root / f"{kind}.file").result()
    assert [group._get_sequence_number_for_group() for group in groups] == before
    assert list(dist.distributed_c10d._world.pg_map) == groups
    take_steps(state, 1)
    assert [group._get_sequence_number_for_group() for group in groups] != before


@case()
def damage_to_one_piece_sends_all_back(root):
    state = take_steps(state_under("fsdp2"), 1)
    expected = whole(state)
    save_run(root, state, 1)
    with safeckpt.Checkpointer(root, state) as ckpt:
        ckpt.resume()
        for step in (2, 3, 4):
            take_steps(state, 1)
            ckpt.save(step)
    if rank == 0:
        flip(root / "checkpoint-2/state/optimizer.pieces-1.safetensors", -1)
        flip(root / "checkpoint-3/state/model.pieces.json", 20)
        (root / "checkpoint-4/state/model.pieces-1.safetensors").unlink()
    dist.barrier()
    with pytest.raises(safeckpt.CorruptCheckpointError, match=r"pieces-1.safetensors: tensor .* fails its checksum"):
        safeckpt.load_into(state, root / "checkpoint-2")
    assert resume_run(root, state) == 1 and steps_in(root) == [1]
    assert_same(whole(state), expected)


@case()
def a_misfit_changes_nothing(root):
    mesh = init_device_mesh("cpu", (2,))
    safeckpt.save(fully_shard(nn.Linear(4, 6), mesh=mesh), root / "weights")
    model = fully_shard(nn.Linear(4, 8), mesh=mesh)
    before = model.weight.to_local().clone()
    with pytest.raises(safeckpt.MismatchError, match=r"'weight' has shape \[6, 4\] in the checkpoint and \[8, 4\]"):
        safeckpt.load_into(model, root / "weights")
    assert torch.equal(model.weight.to_local(), before)
    with pytest.raises(safeckpt.UnsupportedValueError, match="to_empty"):
        safeckpt.load_into(fully_shard(nn.Linear(4, 6, device="meta"), mesh=mesh), root / "weights")


@case()
def torch_layouts_that_are_refused(root):
    mesh = init_device_mesh("cpu", (2,))
    own = init_device_mesh("cpu", (2, 1), mesh_dim_names=("stage", "data"))["data"]
    stage = nn.Sequential(OrderedDict({f"layer{rank}": nn.Linear(2, 2)}))
    with pytest.raises(safeckpt.UnsupportedValueError, match=r"'layer0.bias'.*PipelineStage"):
        save_run(root / "plain", {"model": stage}, 1)
    assert_refused(root, fully_shard(stage, mesh=own), r"layer0.bias.*PipelineStage")

    experts = nn.Sequential(fully_shard(nn.Linear(2, 2), mesh=mesh), nn.Linear(2, 2))
    nn.init.constant_(experts[1].bias, 0)
    nn.init.constant_(experts[1].weight, rank)
    assert_refused(root, experts, r"1.weight': ranks 0 and 1.*expert parallelism")
    safeckpt.save(experts.state_dict(), root / "dict")
    assert rank or "the ranks differ in '1.weight'" in logged.pop()

    assert_refused(root, {"sum": DTensor.from_local(torch.ones(2), mesh, [Partial()])}, "Partial")
    uneven = DTensor.from_local(torch.ones(1 + 2 * rank), mesh, [Shard(0)], shape=(4,), stride=(1,))
    assert_refused(root, {"uneven": uneven}, "where its placements imply")
    _pre_dp_module_transform(under_ddp := tensor_parallel(Net()))
    assert_refused(root, under_ddp, "DDP .* tensor parallelism")


@case()
def parts_of_an_older_fsdp_are_refused(root):
    for kind in ("fsdp1", "fsdp1-flat"):
        state = take_steps(state_under(kind), 1)
        FullyShardedDataParallel.set_state_dict_type(state["model"], StateDictType.LOCAL_STATE_DICT)
        safeckpt.save(state, root / "all")
        inner = safeckpt.unwrap(state["model"])
        assert type(inner) is Net
        for value in (inner, {"optimizer": state["optimizer"]}):
            assert_refused(root, value, "outermost FSDP wrapper")
            with pytest.raises(safeckpt.UnsupportedValueError, match=r"Cannot load into .*outermost FSDP wrapper"):
                safeckpt.load_into(value, root / "all")


@case("fsdp1", "fsdp1-flat", "zero2-fp32")
def one_ranks_part_in_plain_tensors_is_pointed_out(root, kind):
    state = take_steps(state_under(kind), 1)
    part = (state.get("optimizer") or state["model"].optimizer.optimizer).state_dict()
    with pytest.warns(UserWarning, match="one rank's part of a sharded optimizer"):
        safeckpt.save(part, root / f"rank-{rank}")
    if "optimizer" in state:
        with pytest.raises(safeckpt.UnsupportedValueError, match="one rank's part of a sharded optimizer"):
            safeckpt.save({"model": state["model"], "optimizer": part}, root / "all")


@case()
def a_load_of_one_ranks_weights_says_so(root):
    torch.manual_seed(rank)
    save_run(root / "halves", {"model": nn.Linear(2, 2)}, 1)
    safeckpt.load(root / "halves/checkpoint-1")
    assert rank or "only rank 0's" in logged.pop()


@case(deepspeed=True)
def zeros_own_traps_get_a_warning(root):
    for kind in ("zero2-bf16", "zero3-bf16"):
        engine = take_steps(state_under(kind), 1)["model"]
        safeckpt.save({"model": engine, "optimizer": engine.optimizer}, root / kind)
        with warnings.catch_warnings():
            warnings.filterwarnings("error", ".*masters")
            safeckpt.load_into({"optimizer": engine.optimizer}, root / kind)
        with pytest.warns(UserWarning, match="will replace them at the next step"):
            safeckpt.load_into({"optimizer": state_under(kind, seed=1)["model"].optimizer}, root / kind)
    engine = engine_for(nn.Linear(2, 2), 2, gradient_accumulation_steps=2)
    engine.backward(engine(torch.ones(2)).sum())
    engine.step()
    save_run(root / "run", {"model": engine}, 1)
    assert rank or "accumulating gradients" in logged.pop()


@case(deepspeed=True)
def zero_3s_placeholders_are_refused(root):
    import deepspeed

    torch.manual_seed(0)
    model, path = Tied(), root / f"rank-{rank}"
    model.token = nn.Parameter(torch.rand(4))
    model.register_buffer("really_empty", torch.empty(0))
    expected, engine = snapshot(model), engine_for(model, 3)
    assert engine.module.embed.weight.shape == (0,)
    for value, pattern in (
        (engine.module.state_dict(), r"'token', 'embed.weight'.*ZeRO-3.*its engine"),
        ({"renamed": engine.module.token.detach()}, r"'renamed'.*ZeRO-3"),
        (dict(engine.named_parameters()), "ZeRO-3"),
    ):
        with pytest.raises(safeckpt.UnsupportedValueError, match=pattern):
            safeckpt.save(value, path)
    safeckpt.save({"really_empty": engine.module.really_empty}, path)
    with deepspeed.zero.GatheredParameters(list(engine.parameters())):
        if rank == 0:  # which must not wait for the other
            safeckpt.save(engine, path)
            assert_same(dict(safeckpt.load(path)), expected)


@case(deepspeed=True)
def deepspeed_layouts_that_are_refused(root):
    from deepspeed.moe.layer import MoE
    from deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer
    from deepspeed.pipe import PipelineModule

    with pytest.raises(safeckpt.UnsupportedValueError, match=r"without ZeRO.*stage to 1"):
        save_run(root / "run", {"model": engine_for(nn.Linear(2, 2), 0, "bf16")}, 1)
    model = MoE(4, nn.Linear(4, 4), num_experts=2, ep_size=2)
    groups = split_params_into_different_moe_groups_for_optimizer({"params": list(model.parameters()), "name": "all"})
    assert_refused(root, engine_for(model, 1, optimizer=torch.optim.AdamW(groups)), "expert parallelism")
    assert_refused(root, engine_for(PipelineModule([nn.Linear(2, 2), nn.Linear(2, 2)], 2), 0), "pipeline parallelism")


if __name__ == "__main__":
    run_cases()

"""The Trainer callback on three real ranks."""

import logging
import os
import shutil
import signal
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import safeckpt
from tests.support.cases import case, folder, rank, run_cases
from tests.support.compare import assert_same
from tests.support.depth import if_thorough
from tests.support.files import flip, full_disk
from tests.support.runs import steps_in
from tests.support.trainers import IS_VERSION_4, MODELS, Rows, Stream, assert_resumes, gpt2, on, trained, weights

DDP = {"ddp_backend": "gloo", "ddp_find_unused_parameters": False, "per_device_train_batch_size": 2, "timeout": 60}
DDP |= {"num_train_epochs": 2, "save_steps": 3}


@case(*MODELS, ranks=3)
def resumes_bit_for_bit(kind):
    model = MODELS[kind]
    unbroken = assert_resumes(folder / kind, [6, *if_thorough(3)], model, **DDP, background=kind == "peft")
    assert isinstance(unbroken.model_wrapped, DistributedDataParallel)
    if rank == 0:  # which must not wait for the others
        unbroken.save_model(folder / kind / "out")
        assert safeckpt.verify(folder / kind / "out").ok


@case(ranks=3)
def a_stream_resumes():
    assert_resumes(folder / "stream", [6, *if_thorough(3)], gpt2, **DDP, data=Stream(24), max_steps=8)


@case(ranks=3)
def damage_that_one_rank_finds_sends_all_back(root):
    unbroken = weights(trained(root, gpt2, **DDP))
    if rank == 0:
        flip(max(root.glob("checkpoint-8/state/safeckpt_rng*")), -1)
        flip(root / "checkpoint-6/state/optimizer.safetensors", -1)
    dist.barrier()
    began = []
    resumed = trained(root, gpt2, **DDP, seed=1, resumes=True, callbacks=[on("on_train_begin", began.append)])
    assert began == [3]
    assert_same(weights(resumed), unbroken)


@case(ranks=3)
def every_rank_gets_the_best_model():
    best = {"eval_strategy": "steps", "eval_steps": 3, "load_best_model_at_end": True, "greater_is_better": True}
    made = trained(folder / "best", gpt2, **DDP | best, metric_for_best_model="loss", save_total_limit=2)
    assert_same(weights(made), dict(safeckpt.load(folder / "best/checkpoint-3")["model"]))


@case(ranks=3)
def a_run_begun_without_safeckpt_resumes():
    # A run begun without safeckpt has each rank's random state too. DDP's buckets are all that it lacks.
    stock = DDP | {"ddp_find_unused_parameters": True, "data": Rows(noisy=False)}
    unbroken = trained(folder / "stock", gpt2, safe=False, **stock)
    dist.barrier()
    assert_same(
        weights(trained(folder / "stock", gpt2, resume=folder / "stock/checkpoint-6", **stock)), weights(unbroken)
    )


@case(ranks=3)
def each_node_saves_to_its_own_disk():
    # Ranks 0 and 1 share a disk, and rank 2 has its own, on which the last save did not finish.
    with mock.patch.dict(os.environ, LOCAL_RANK=str(rank % 2)):
        root, settings = folder / f"node-{rank // 2}", DDP | {"save_on_each_node": True, "save_total_limit": 2}
        unbroken = trained(root, gpt2, **settings)
        assert steps_in(root) == [6, 8] and safeckpt.verify(root / "checkpoint-8").ok
        dist.barrier()
        if rank == 2:
            shutil.rmtree(root / "checkpoint-8")
        with pytest.raises(safeckpt.CheckpointError, match="different checkpoints"):
            trained(root, gpt2, resume=safeckpt.latest(root), **settings)
        assert_same(weights(trained(root, gpt2, resume=True, seed=1, **settings)), weights(unbroken))
        assert_same(weights(trained(folder / "shared", gpt2, **settings)), weights(unbroken))


@case(ranks=3)
def another_ranks_finding_is_logged_by_rank_0():
    def awkward_elsewhere():
        model = gpt2()
        model.register_buffer("turned", torch.zeros(3, 3).t() if rank else torch.zeros(3, 3))
        return model

    with mock.patch.object(logging.getLogger("safeckpt"), "warning") as warning:
        trained(folder / "finding", awkward_elsewhere, **DDP, max_steps=1)
    assert [call.args[1][:14] for call in warning.call_args_list] == ["non-contiguous"] * (rank == 0), (
        warning.call_args_list
    )


@case(ranks=3)
def one_ranks_disk_is_full():
    full = mock.patch("os.pwrite", full_disk)
    with pytest.raises(OSError, match="No space"):
        fill = on("on_step_end", lambda step: step == 6 and rank == 1 and full.start())
        trained(folder / "full", gpt2, callbacks=[fill], save_total_limit=1, **DDP)
    full.stop()
    assert steps_in(folder / "full") == [3]


@case(ranks=3, skip="needs transformers 5" * IS_VERSION_4)
def a_signal_on_one_rank_stops_all():
    stop = on("on_step_begin", lambda step: step == 4 and rank == 2 and signal.raise_signal(signal.SIGTERM))
    assert trained(folder / "jit", gpt2, callbacks=[stop], enable_jit_checkpoint=True, **DDP).state.global_step == 5
    assert_same(weights(trained(folder / "jit", gpt2, resume=True, **DDP)), weights(trained(folder / "a", gpt2, **DDP)))


if __name__ == "__main__":
    run_cases()

"""The Accelerate plugin on three real ranks."""

import logging
import os
import time
from unittest import mock

import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import safeckpt
from tests.support.accelerators import Job, accelerate, automatic
from tests.support.cases import case, folder, rank, run_cases
from tests.support.compare import assert_same
from tests.support.runs import Noisy

USUAL = {"data": Noisy(50), "plugin": {"timeout": 60}}

DISPATCHED = {"dataloader_config": accelerate.DataLoaderConfiguration(dispatch_batches=True)}


@case("usual", "dispatched", ranks=3)
def resumes_bit_for_bit(name):
    settings = USUAL if name == "usual" else USUAL | DISPATCHED
    unbroken = Job(**settings).train(folder / name)
    assert isinstance(unbroken.models[0], DistributedDataParallel)
    for step in (1, 4, 5, 7):
        assert_same(Job(9, **settings).resumed(folder / name / f"step_{step}").train().outcome(), unbroken.outcome())


@case(ranks=3)
def background_saves_with_automatic_names():
    settings = USUAL | {"plugin": {"background": True}}
    unbroken = Job(**settings, **automatic(folder, total_limit=2)).train(folder)
    assert_same(Job(9, **USUAL, **automatic(folder)).resumed().train().outcome(), unbroken.outcome())


def hooked(job):
    """As diffusers' examples do it."""

    def save(models, weights, output_dir):
        if job.accelerator.is_main_process:
            safeckpt.save(models, f"{output_dir}/all.safetensors")
            weights.clear()

    def load(models, input_dir):
        safeckpt.load_into({"0": models[0], "1": models[1]}, f"{input_dir}/all.safetensors")
        models.clear()

    job.accelerator.register_save_state_pre_hook(save)
    job.accelerator.register_load_state_pre_hook(load)
    return job


@case(ranks=3)
def hooks_that_take_the_weights():
    unbroken = hooked(Job(**USUAL, tied=False)).train(folder / "hooked")
    assert_same(
        hooked(Job(9, **USUAL, tied=False)).resumed(folder / "hooked/step_3").train().outcome(), unbroken.outcome()
    )


@case(ranks=3)
def each_node_saves_to_its_own_disk():
    # Ranks 0 and 1 share a disk, and rank 2 has its own.
    with mock.patch.dict(os.environ, LOCAL_RANK=str(rank % 2)):
        node = folder / f"node-{rank // 2}"
        unbroken = Job(**USUAL, **automatic(node, save_on_each_node=True)).train(node)
        resumed = Job(9, **USUAL, **automatic(node, save_on_each_node=True)).resumed(node / "checkpoints/checkpoint_2")
        assert_same(resumed.train().outcome(), unbroken.outcome())


@case(ranks=3)
def another_ranks_finding_is_logged_by_rank_0():
    with mock.patch.object(logging.getLogger("safeckpt"), "warning") as warning:
        job = Job(**USUAL)
        job.models[0].train(rank == 0)
        job.train(epochs=1)
    assert [call.args[1][:17] for call in warning.call_args_list] == ["eval-mode-dropout"] * (rank == 0)


@case(ranks=3)
def the_main_process_alone():
    job = Job(**USUAL, tied=False).train(epochs=1)
    with (
        mock.patch.multiple(
            "safeckpt.integrations.accelerate.participation", _SECONDS_TO_SAVE=0.3, _SECONDS_TO_LOAD=0.3
        ),
        mock.patch.object(logging.Logger, "warning") as warning,
    ):
        if rank == 0:
            job.accelerator.save_model(job.models[0], folder / "weights")
            for _ in range(2):
                job.accelerator.save_state(folder / "alone")
            assert warning.call_count == 1 and "Only the main process" in warning.call_args[0][0]
            job.resumed(folder / "alone")
    dist.barrier()
    assert_same(Job(9, **USUAL, tied=False).resumed(folder / "alone").outcome(), job.outcome())
    if rank == 0:  # which no longer waits for the others, unless they are there first
        time.sleep(1)
    job.accelerator.save_state(folder / "all")
    assert safeckpt.inspect(folder / "all").ranks == 3


if __name__ == "__main__":
    run_cases()

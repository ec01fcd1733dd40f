"""DDP and FSDP over NCCL, which also runs with one rank. On the CPU they go over gloo."""

import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh

import safeckpt
from tests.gpu.harness import check, skip_unless
from tests.gpu.loops import assert_resumes
from tests.support.old_torch import let_fsdp2_step_on_a_cpu


def resume_under(engines, folder, device, rank=0, count=1):
    torch.cuda.set_device(device) if device.type == "cuda" else let_fsdp2_step_on_a_cpu()
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, init_method=f"file://{folder}/group", rank=rank, world_size=count)
    try:
        mesh = init_device_mesh(device.type, (count,))
        wrappers = {
            "DDP": nn.parallel.DistributedDataParallel,
            "FSDP1": lambda model: fsdp.FullyShardedDataParallel(model, device_id=device, use_orig_params=True),
            "FSDP2": lambda model: fsdp.fully_shard(model, mesh=mesh) or model,
            "FSDP2 with offloading": lambda model: (
                fsdp.fully_shard(model, mesh=mesh, offload_policy=fsdp.CPUOffloadPolicy()) or model
            ),
        }
        for engine in engines:
            assert_resumes(folder / engine, device, wrap=wrappers[engine], seed=rank)
    finally:
        dist.destroy_process_group()


@check("DDP", "FSDP1", "FSDP2", "FSDP2 with offloading")
def one_rank_resumes_exactly(folder, device, engine):
    skip_unless(device.type == "cuda" or "offloading" not in engine, "needs a GPU")
    resume_under([engine], folder, device)


def as_rank(rank, folder, kind):
    resume_under(["DDP", "FSDP2"], folder, torch.device(kind, rank if kind == "cuda" else None), rank, 2)


@check()
def two_ranks_resume_exactly_under_ddp_and_fsdp2(folder, device):
    skip_unless(device.type == "cpu" or torch.cuda.device_count() > 1, "needs a second GPU")
    torch.multiprocessing.spawn(as_rank, (folder, device.type), nprocs=2)


def without_set_device(_, folder):
    """A script that has not made its own device the current one."""
    os.environ |= {"LOCAL_RANK": "1", "WORLD_SIZE": "2"}
    state = safeckpt.load(folder / "file")
    assert state["tensor"].device == torch.device("cuda:1")
    for background in (False, True):
        with safeckpt.Checkpointer(folder / str(background), state, background=background) as ckpt:
            ckpt.save(1)
            ckpt.resume()
    assert not torch._C._cuda_hasPrimaryContext(0)


@check(only_on_gpu=True)
def no_context_on_another_ranks_device(folder, device):
    skip_unless(torch.cuda.device_count() > 1, "needs a second GPU")
    safeckpt.save({"tensor": torch.ones(20_000_000, device=device)}, folder / "file")
    torch.multiprocessing.spawn(without_set_device, (folder,))

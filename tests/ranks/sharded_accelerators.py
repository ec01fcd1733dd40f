"""The Accelerate plugin under DeepSpeed and FSDP, on two ranks."""

import shutil

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.utils.data import DataLoader

import safeckpt
from safeckpt.core.parallel.optimizers import bare
from tests.support.accelerators import SafeCheckpointPlugin, accelerate
from tests.support.cases import case, folder, rank, run_cases
from tests.support.compare import assert_same
from tests.support.engines_on_cpu import assert_runs_under, deepspeed_config, engine_on_cpu
from tests.support.runs import Noisy, seed_all
from tests.support.sharded import weights_of


class Job:
    def __init__(self, kind, seed, safe=True, **options):
        if kind.startswith("zero"):
            engine = {"deepspeed_plugin": accelerate.DeepSpeedPlugin(hf_ds_config=deepspeed_config(kind))}
        else:
            engine = {"fsdp_plugin": accelerate.FullyShardedDataParallelPlugin(fsdp_version=int(kind[-1]))}
        self.accelerator = accelerate.Accelerator(**engine)
        self.plugin = SafeCheckpointPlugin(**{"timeout": 60} | options).attach(self.accelerator) if safe else None
        seed_all(seed)
        model = nn.Sequential(nn.Linear(4, 9), nn.LayerNorm(9), nn.Dropout(0.3), nn.Linear(9, 1))
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
        things = model, optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9), DataLoader(Noisy(), 2, True)
        self.model, self.optimizer, self.scheduler, self.loader = self.accelerator.prepare(*things)
        assert_runs_under(kind, self.model)
        seed_all(seed + rank)

    def train(self, root=None):
        for _ in range(self.loader.iteration, 2):
            for number, batch in enumerate(self.loader):
                self.accelerator.backward(self.model(batch).square().mean())
                self.optimizer.step()
                self.scheduler.step()
                self.optimizer.zero_grad()
                if root and number == 2:
                    root = self.accelerator.save_state(root) and None
        self.plugin.wait()
        return weights_of(self.model), self.scheduler.get_last_lr()


@case("zero3-fp32", "fsdp2", thorough=["zero1-fp32", "fsdp1"])
def saves_resumes_and_exports(root, kind):
    seen = []
    with engine_on_cpu(kind):
        job = Job(kind, 0, background=kind == "fsdp2")
        job.accelerator.register_save_state_pre_hook(lambda models, weights, _: seen.append(weights))
        unbroken = job.train(root / "state")
        job.accelerator.save_model(job.model, root / "out")
        job.accelerator.save({"model": job.model}, root / "file")
        dist.barrier()
        for state in (safeckpt.load(root / "out"), safeckpt.load(root / "file")["model"]):
            assert_same(dict(sorted(state.items())), unbroken[0])
    with engine_on_cpu(kind):
        job = Job(kind, 1)
        job.accelerator.register_load_state_pre_hook(lambda models, _: seen.append(models))
        job.accelerator.load_state(root / "state")
        assert_same(job.train(), unbroken)
    assert seen == [[], []]  # as without the plugin


@case(("zero3-fp32", "zero3-fp32"), ("fsdp2", "fsdp2"), ("zero1-fp32", "fsdp2"), ("fsdp2-files", "zero2-fp32"))
def a_stock_checkpoint_resumes(root, saved, kind):
    def steps(job):
        seed_all(rank)
        for _ in range(3):
            job.accelerator.backward(job.model(torch.rand(2, 4)).square().mean())
            job.optimizer.step()
            job.scheduler.step()
            job.optimizer.zero_grad()
        return weights_of(job.model), job.scheduler.get_last_lr()

    with engine_on_cpu(engine := saved.removesuffix("-files")):
        at_save = steps(job := Job(engine, 0, safe=False))
        job.accelerator.save_state(root)
        if saved != engine:
            write_each_ranks_files(job, root)
        unbroken = steps(job)
    dist.barrier()
    with engine_on_cpu(kind):
        (job := Job(kind, 1)).accelerator.load_state(root)
        assert_same((weights_of(job.model), job.scheduler.get_last_lr()), at_save)
        found = steps(job)
    if kind == saved:  # the engines clip gradients and step a scheduler each in its own way
        assert_same(found, unbroken)
    assert {int(each["step"]) for each in bare(job.optimizer).state.values()} == {6}


def write_each_ranks_files(job, root):
    """As `use_dcp=False` does, in the releases that have it."""
    dist.barrier()
    for name in ("pytorch_model_fsdp_0", "optimizer_0") * (rank == 0):
        shutil.rmtree(root / name)
    model, optimizer = get_state_dict(job.model, job.optimizer.optimizer)
    torch.save(model, root / f"pytorch_model_fsdp_0_rank{rank}.bin")
    torch.save(optimizer, root / f"optimizer_0_rank{rank}.bin")


@case()
def a_save_on_rank_0_alone_is_explained():
    with engine_on_cpu("fsdp2"):
        job = Job("fsdp2", 0, timeout=3)
        if rank == 0:
            with pytest.raises(safeckpt.CheckpointError, match="Rank 1 did not join"):
                job.accelerator.save_state(folder / "alone")
            assert not (folder / "alone").exists()


if __name__ == "__main__":
    run_cases()

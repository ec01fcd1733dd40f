"""The Accelerate plugin under DeepSpeed and FSDP, on two ranks."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

import safeckpt
from tests.support.accelerators import SafeCheckpointPlugin, accelerate
from tests.support.cases import case, folder, rank, run_cases
from tests.support.compare import assert_same
from tests.support.engines_on_cpu import assert_runs_under, deepspeed_config, engine_on_cpu
from tests.support.runs import Noisy, seed_all
from tests.support.sharded import weights_of


class Job:
    def __init__(self, kind, seed, **options):
        if kind.startswith("zero"):
            engine = {"deepspeed_plugin": accelerate.DeepSpeedPlugin(hf_ds_config=deepspeed_config(kind))}
        else:
            engine = {"fsdp_plugin": accelerate.FullyShardedDataParallelPlugin(fsdp_version=int(kind[-1]))}
        self.accelerator = accelerate.Accelerator(**engine)
        self.plugin = SafeCheckpointPlugin(**{"timeout": 60} | options).attach(self.accelerator)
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

"""A small Accelerate run with two of everything, and every source of randomness."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import safeckpt
from tests.support.models import Tied
from tests.support.runs import Noisy, seed_all

accelerate = pytest.importorskip("accelerate")

from safeckpt.integrations.accelerate import SafeCheckpointPlugin  # noqa: E402


class Progress:
    step = 0

    def state_dict(self):
        return {"step": self.step}

    def load_state_dict(self, state):
        self.step = state["step"]


class Job:
    def __init__(self, seed=0, *, safe=True, data=None, loader=None, plugin=None, tied=True, **settings):
        self.accelerator = accelerate.Accelerator(**{"cpu": True} | settings)
        seed_all(seed + self.accelerator.process_index)
        self.plugin = SafeCheckpointPlugin(**plugin or {}).attach(self.accelerator) if safe else None
        models = [
            nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8), nn.Dropout(0.3), nn.Linear(8, 1)),
            Tied() if tied else nn.Embedding(10, 3),
        ]
        optimizers = [torch.optim.AdamW(model.parameters(), lr=0.01) for model in models]
        schedulers = [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95) for optimizer in optimizers]
        data = Noisy() if data is None else data
        loaders = [DataLoader(data, 4, **{"shuffle": True} if loader is None else loader), DataLoader(Noisy(12), 2)]
        self.models, self.optimizers, self.schedulers, (self.loader, self.checks) = (
            self.accelerator.prepare(*things) for things in (models, optimizers, schedulers, loaders)
        )
        self.progress = Progress()
        self.accelerator.register_for_checkpointing(self.progress)

    def step(self, batch):
        with self.accelerator.accumulate(*self.models):
            tokens = torch.cat([batch[:, 0].long() % 10, torch.randint(10, (2,)).to(batch.device)])
            self.accelerator.backward(self.models[0](batch).square().mean() + self.models[1](tokens).square().mean())
            for optimizer, scheduler in zip(self.optimizers, self.schedulers, strict=True):
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
        self.progress.step += 1

    def train(self, root=None, epochs=2):
        """The loop of the docs. With a root, it saves after every optimizer step."""
        for _ in range(self.loader.iteration, epochs):
            for batch in self.loader:
                self.step(batch)
                if root is not None and self.accelerator.sync_gradients:
                    self.accelerator.save_state(root / f"step_{self.progress.step}")
            for number, batch in enumerate(self.checks):  # an evaluation that is left early
                next(self.models[0].parameters()).data += self.accelerator.reduce(batch.mean()) / 100
                if number == 1:
                    break
        return self

    def resumed(self, path=None):
        self.accelerator.load_state(path)
        return self

    def outcome(self):
        weights = [{k: v.clone() for k, v in safeckpt.unwrap(model).state_dict().items()} for model in self.models]
        return [weights, [scheduler.get_last_lr() for scheduler in self.schedulers], self.progress.step]


def automatic(root, **settings):
    configuration = accelerate.utils.ProjectConfiguration(str(root), automatic_checkpoint_naming=True, **settings)
    return {"project_config": configuration}

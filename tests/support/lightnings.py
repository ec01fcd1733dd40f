"""Small Lightning runs with every source of randomness, and with what a stock restart leaves out."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from tests.support.runs import Noisy, seed_all

lightning = pytest.importorskip("lightning")

from lightning.pytorch.callbacks import ModelCheckpoint  # noqa: E402

from safeckpt.integrations.lightning import SafeCheckpointCallback, SafeCheckpointIO  # noqa: E402

QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}


class Stream(IterableDataset):
    def __iter__(self):
        return (Noisy()[index] for index in range(18))


class Net(lightning.LightningModule):
    def __init__(self, plateau=None):
        super().__init__()
        self.save_hyperparameters(logger=False)
        self.layers = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.3), nn.Linear(8, 1))
        self.register_buffer("average", torch.zeros(()))
        self.register_buffer("events", torch.zeros(3))

    def loss(self, batch):
        rows = torch.cat(batch) if isinstance(batch, list) else batch
        return self.layers(rows.to(self.layers[0].weight.dtype)).square().mean()

    def training_step(self, batch):
        self.log("train", loss := self.loss(batch), on_step=True, on_epoch=True, batch_size=4)
        return loss

    def validation_step(self, batch):
        self.log("valid", self.loss(batch) + torch.rand(()), batch_size=4)

    def on_train_batch_end(self, outputs, batch, index):
        self.average.lerp_(outputs["loss"].to(self.average.dtype), 0.1)

    def on_train_epoch_start(self):
        self.events[0] += torch.rand(())

    def on_validation_epoch_end(self):
        self.events[1] += 1

    def on_train_epoch_end(self):
        self.events[2] += self.trainer.callback_metrics["train_epoch"]

    def configure_optimizers(self):
        optimizer, schedules = torch.optim.AdamW(self.parameters(), 0.01), torch.optim.lr_scheduler
        if self.hparams.plateau is None:
            return [optimizer], [schedules.ExponentialLR(optimizer, 0.8)]
        scheduler = schedules.ReduceLROnPlateau(optimizer, patience=0, threshold=0.9, factor=0.7)
        return [optimizer], [{"scheduler": scheduler, "monitor": self.hparams.plateau}]


def shuffled(size=18, **options):
    return DataLoader(Noisy(size), 4, shuffle=True, **options)


def fit(root, *, seed=0, safe=True, resume=None, data=shuffled, checks=None, saving=None, model=Net, **settings):
    """It keeps every checkpoint that `saving` asks for: by default, one after each step."""
    seed_all(seed)
    saving = {"every_n_train_steps": 1} if saving is None else saving
    callbacks = [
        ModelCheckpoint(root, **{"filename": "{step}", "save_top_k": -1} | saving),
        *settings.pop("callbacks", ()),
    ]
    ours = {"plugins": [SafeCheckpointIO()], "callbacks": [*callbacks, SafeCheckpointCallback(resume=resume is True)]}
    settings = QUIET | {"max_epochs": 3} | (ours if safe else {"callbacks": callbacks}) | settings
    trainer = lightning.Trainer(**settings)
    trainer.fit(model(), data(), (checks or shuffled)(8), ckpt_path=None if resume is True else resume)
    return trainer


def outcome(trainer):
    weights = {name: value.clone() for name, value in trainer.lightning_module.state_dict().items()}
    return [weights, trainer.global_step, trainer.current_epoch, trainer.optimizers[0].param_groups[0]["lr"]]

"""Train with Lightning, resume from its checkpoint, and build the module again from the file."""

import tempfile

import corpus
import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader

from safeckpt.integrations.lightning import SafeCheckpointCallback, SafeCheckpointIO


class Tuner(lightning.LightningModule):
    def __init__(self, rate: float = 1e-4) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.model = corpus.model()

    def on_train_batch_start(self, *_: object) -> None:
        torch.manual_seed(self.global_step)  # Lightning saves no random state

    def training_step(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        return self.model(**batch).loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=self.hparams.rate)


def fit(folder: str, resume: str | None = None) -> Tuner:
    saving = ModelCheckpoint(folder, "{epoch}", save_top_k=-1, enable_version_counter=False)
    safe = {"callbacks": [saving, SafeCheckpointCallback()], "plugins": [SafeCheckpointIO()]}
    trainer = lightning.Trainer(max_epochs=2, devices=1, logger=False, **safe)
    trainer.fit(module := Tuner(), DataLoader(corpus.rows(4), 2), ckpt_path=resume)
    return module


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        unbroken = fit(folder)
        fit(folder, resume=f"{folder}/epoch=0.ckpt")
        resumed = Tuner.load_from_checkpoint(f"{folder}/epoch=1.ckpt")
        corpus.report(unbroken, resumed)

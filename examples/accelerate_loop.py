"""An Accelerate loop that is stopped in mid-epoch, and resumes to the weights of an unbroken run."""

import tempfile
from pathlib import Path

import corpus
import torch
from accelerate import Accelerator
from accelerate.utils import ProjectConfiguration, set_seed
from torch.utils.data import DataLoader

from safeckpt.integrations.accelerate import SafeCheckpointPlugin


def train(folder: str, *, stop: bool = False) -> torch.nn.Module:
    set_seed(0, deterministic=True)
    accelerator = Accelerator(
        project_config=ProjectConfiguration(folder, automatic_checkpoint_naming=True, total_limit=1)
    )
    SafeCheckpointPlugin().attach(accelerator)
    model = corpus.model()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    model, optimizer, loader = accelerator.prepare(model, optimizer, DataLoader(corpus.rows(), 2, shuffle=True))

    if any(Path(folder).glob("checkpoints/checkpoint_*")):
        accelerator.load_state()
    for _ in range(loader.iteration, 1):
        for batch in loader:
            accelerator.backward(loss := model(**batch).loss)
            optimizer.step()
            optimizer.zero_grad()
            accelerator.print(f"loss {loss.item():.3f}")
            if stop:
                accelerator.print(f"Stopping, with {accelerator.save_state()} saved")
                return model
    return model


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        unbroken = train(folder)
        train(folder, stop=True)
        corpus.report(unbroken, train(folder))

"""Train with the Trainer, lose the end of the run to a cut file, and resume to the same weights."""

import os
import tempfile

import corpus
from transformers import Trainer, TrainingArguments

from safeckpt.integrations.transformers import SafeCheckpointCallback


def train(folder: str) -> Trainer:
    args = TrainingArguments(
        folder, per_device_train_batch_size=2, num_train_epochs=1, save_steps=2, report_to=[], full_determinism=True
    )
    callback = SafeCheckpointCallback(resume=True)
    trainer = Trainer(corpus.model(), args, train_dataset=corpus.rows(), callbacks=[callback])
    trainer.train()
    return trainer


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        unbroken = train(folder)
        os.truncate(f"{folder}/checkpoint-4/state/optimizer.safetensors", 1000)
        corpus.report(unbroken.model, train(folder).model)

"""Small Trainer runs with every source of randomness: shuffling, dropout, and masking in the dataset."""

import os
import random
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import Dataset, IterableDataset

import safeckpt
from tests.support.compare import assert_same
from tests.support.models import tiny
from tests.support.runs import seed_all

transformers = pytest.importorskip("transformers")

from safeckpt.integrations.transformers import SafeCheckpointCallback  # noqa: E402

IS_VERSION_4 = transformers.__version__.startswith("4.")


class Rows(Dataset):
    def __init__(self, size=22, noisy=True):
        self.size, self.noisy = size, noisy

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        tokens = (torch.arange(6) * (index + 1) + index) % 29 + 3
        if self.noisy:
            tokens[:3] = torch.tensor([random.randrange(3, 32), np.random.randint(3, 32), torch.randint(3, 32, ())])
        return {"input_ids": tokens, "labels": tokens.clone()}


class Stream(IterableDataset):
    def __init__(self, size=20):
        self.rows, self.epoch = Rows(size), 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return (self.rows[index + self.epoch] for index in range(self.rows.size))


class Plain(nn.Module):
    """Stock saving fails on it twice: a tie, and a buffer that training makes a column slice."""

    def __init__(self, awkward=True):
        super().__init__()
        self.embed, self.norm, self.head = nn.Embedding(32, 8), nn.BatchNorm1d(6), nn.Linear(8, 32)
        self.awkward = awkward
        if awkward:
            self.head.weight = self.embed.weight
            self.register_buffer("recent", torch.zeros(4, 2))

    def forward(self, input_ids, labels):
        hidden = nn.functional.dropout(self.norm(self.embed(input_ids)), 0.2, self.training)
        if self.awkward and self.training:
            hidden = hidden + self.recent.amax() / 10
            self.register_buffer("recent", torch.rand(4, 5)[:, :2])
        logits = self.head(hidden)
        return {"loss": nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten()), "logits": logits}


def gpt2():
    return tiny("GPT2LMHeadModel")


def mostly_frozen_gpt2():
    config = transformers.GPT2Config(vocab_size=32, n_positions=8, n_embd=64, n_layer=2, n_head=2)
    model = transformers.GPT2LMHeadModel(config).requires_grad_(False)
    model.transformer.h[1].attn.c_proj.requires_grad_()
    return model


def lora(base_seed=7, unfreeze=True, name="default"):
    peft = pytest.importorskip("peft")
    with torch.random.fork_rng():
        torch.manual_seed(base_seed)
        base = gpt2()
    model = peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True), name)
    for key, parameter in model.named_parameters():
        parameter.requires_grad |= unfreeze and ".ln_" in key
    return model


MODELS = {"plain": Plain, "pretrained": gpt2, "peft": lora}


def arguments(root, cls=transformers.TrainingArguments, **settings):
    usual = {"per_device_train_batch_size": 4, "num_train_epochs": 3, "save_steps": 4, "learning_rate": 0.02}
    quiet = {"report_to": [], "disable_tqdm": True, "use_cpu": True, "logging_strategy": "no"}
    return cls(os.fspath(root), **usual | quiet | settings)


def trainer(root, model=Plain, *, seed=0, safe=True, data=None, cls=transformers.Trainer, callbacks=(), **settings):
    seed_all(seed)
    options = {
        key: settings.pop(key)
        for key in ("background", "timeout", "mirror", "storage_options", "on_commit", "state", "incremental")
        if key in settings
    } | {"resume": settings.pop("resumes", False)}
    extra = {
        key: settings.pop(key) for key in ("data_collator", "compute_metrics", "processing_class") if key in settings
    }
    made = cls(
        **{"model_init": model} if settings.pop("model_init", False) else {"model": model()},
        args=settings.pop("args", None) or arguments(root, **settings),
        train_dataset=Rows() if data is None else data,
        eval_dataset=Rows(8, noisy=False),
        callbacks=[*callbacks, *[SafeCheckpointCallback(**options)] * safe],
        **extra,
    )
    made.remove_callback(transformers.PrinterCallback)
    return made


def weights(thing):
    return {
        key: value.clone()
        for key, value in safeckpt.unwrap(thing if isinstance(thing, nn.Module) else thing.model).state_dict().items()
    }


def trained(root, *args, resume=None, **settings):
    made = trainer(root, *args, **settings)
    made.train(resume_from_checkpoint=resume)
    return made


def assert_resumes(root, steps, *args, **settings):
    """From each of `steps`, into a model that starts with other weights."""
    unbroken = trained(root / "unbroken", *args, **settings)
    for step in steps:
        path = root / "unbroken" / f"checkpoint-{step}"
        resumed = trained(root / str(step), *args, resume=path, **settings | {"seed": 1})
        assert resumed.state.global_step == unbroken.state.global_step
        assert_same(weights(resumed), weights(unbroken))
    return unbroken


def on(event, action):
    """A callback that calls `action(step)`."""

    def method(self, args, state, control, **_):
        action(state.global_step)

    return type("On", (transformers.TrainerCallback,), {event: method})()


def pickles_in(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file() and path.suffix != ".safetensors")
    return [path.name for path in files if zipfile.is_zipfile(path) or path.read_bytes()[:1] == b"\x80"]

import pytest
import torch
from torch import nn


class Tied(nn.Module):
    def __init__(self, width=4):
        super().__init__()
        self.embed = nn.Embedding(10, width)
        self.body = nn.Sequential(nn.Linear(width, width), nn.BatchNorm1d(width))
        self.head = nn.Linear(width, 10, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        return self.head(self.body(self.embed(tokens)))


class HasChildCalledModule(nn.Module):
    def __init__(self):
        super().__init__()
        self.module = nn.Linear(2, 2)


class WithExtraState(nn.Linear):
    def __init__(self, notes=None):
        super().__init__(2, 2)
        self.notes = notes

    def get_extra_state(self):
        return self.notes

    def set_extra_state(self, state):
        self.notes = state


def train(model, optimizer, batches):
    for batch in batches:
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()


def tokens(count=3):
    return list(torch.randint(10, (count, 6), generator=torch.Generator().manual_seed(1)))


def snapshot(model):
    return {name: value.clone() for name, value in model.state_dict().items()}


def tiny(name, **settings):
    """A small transformers model, by the name of its class."""
    transformers = pytest.importorskip("transformers")
    cls = getattr(transformers, name)
    sizes = {"vocab_size": 32, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    if name.startswith("T5"):
        sizes = {"vocab_size": 32, "d_model": 16, "num_layers": 1, "d_ff": 16, "d_kv": 4}
    elif not name.startswith("GPT2"):
        sizes |= {"intermediate_size": 24, "num_key_value_heads": 2}
    return cls(cls.config_class(**sizes | settings)).eval()

"""A model that trains under ZeRO as it does in one process, so that one process is the oracle."""

import torch
from torch import nn

import safeckpt
from tests.support.sharded import adamw


class Stack(nn.Sequential):
    """It has no buffers and draws nothing, so that with one batch for all ranks it trains as in one process."""

    def __init__(self):
        super().__init__(nn.Linear(5, 7), nn.LayerNorm(7), nn.Linear(7, 7), nn.Linear(7, 7), nn.Tanh(), nn.Linear(7, 3))
        self[2].requires_grad_(False)

    def forward(self, number):
        batch = torch.randn(4, 5, generator=torch.Generator().manual_seed(number))
        return (super().forward(batch.to(self[0].weight.dtype)).float() - 1).square().mean()


def stack(seed):
    torch.manual_seed(seed)
    return Stack()


def train_plainly(state, steps):
    for number in steps:
        state["model"](number).backward()
        state["optimizer"].step()
        state["optimizer"].zero_grad()
    return state


def plain(seed):
    return {"model": (model := stack(seed)), "optimizer": adamw(model)}


def assert_close_to_plain(path, weights, dtype):
    """By name, against a run that DeepSpeed had no part in. Its own accessors are wrong under round robin."""
    safeckpt.load_into(found := plain(5), path)
    expected = train_plainly(plain(0), range(3))
    for (name, ours), theirs in zip(found["model"].named_parameters(), expected["model"].parameters(), strict=True):
        assert torch.equal(ours.to(weights[name].dtype), weights[name]), name
        for key in ("exp_avg", "exp_avg_sq") if ours.requires_grad else ():
            first, second = found["optimizer"].state[ours][key], expected["optimizer"].state[theirs][key]
            assert (first - second).norm() <= (1e-4 if dtype == "fp32" else 0.1) * second.norm(), (name, key)

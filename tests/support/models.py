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

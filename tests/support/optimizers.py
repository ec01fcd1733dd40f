import inspect

import pytest
import torch
from torch import nn


def subclasses(module, base):
    found = (cls for name, cls in vars(module).items() if inspect.isclass(cls) and not name.startswith("_"))
    return [cls for cls in found if issubclass(cls, base) and cls is not base]


def step(model, optimizer):
    def closure():
        optimizer.zero_grad()
        loss = model(torch.tensor([0, 2, 2])).cos().sum()
        loss.backward()
        return loss

    optimizer.step(closure)


def with_embedding(cls):
    """A model and an optimizer of any of torch's classes."""
    model = nn.Embedding(4, 3, sparse=cls is torch.optim.SparseAdam)
    return model, cls(model.parameters(), lr=0.1, **({"momentum": 0.9} if cls is torch.optim.SGD else {}))


every_optimizer = pytest.mark.parametrize(
    "cls", subclasses(torch.optim, torch.optim.Optimizer), ids=lambda cls: cls.__name__
)

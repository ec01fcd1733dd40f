import inspect

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler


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

SCHEDULER_ARGUMENTS = {
    "LambdaLR": lambda _: [lambda epoch: 0.9**epoch],
    "MultiplicativeLR": lambda _: [lambda epoch: 0.9],
    "StepLR": lambda _: [2],
    "MultiStepLR": lambda _: [[4, 6]],
    "ExponentialLR": lambda _: [0.9],
    "CosineAnnealingLR": lambda _: [10],
    "CosineAnnealingWarmRestarts": lambda _: [4],
    "CyclicLR": lambda _: [0.01, 0.1],
    "OneCycleLR": lambda _: [0.1, 20],
    "SWALR": lambda _: [0.01],
    "SequentialLR": lambda o: [[lr_scheduler.LinearLR(o), lr_scheduler.MultiStepLR(o, [2])], [4]],
    "ChainedScheduler": lambda o: [[lr_scheduler.LinearLR(o), lr_scheduler.MultiStepLR(o, [5])]],
}

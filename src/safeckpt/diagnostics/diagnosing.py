"""`diagnose`."""

from typing import Any

from torch import nn

from safeckpt.core.parallel.modules import is_sharded
from safeckpt.core.parallel.optimizers import is_optimizer
from safeckpt.core.tensors.devices import local_device
from safeckpt.diagnostics import memory, mistakes
from safeckpt.diagnostics.activations import measure
from safeckpt.diagnostics.findings import Finding
from safeckpt.runtime.log import logger


def diagnose(model: nn.Module, batch: Any = None, optimizer: Any = None) -> list[Finding]:
    """Look for the usual reasons why training runs out of memory or goes wrong. A healthy set-up gives none.

    The model, its buffers, gradients and modes, and the random generators are left as they were.

    Args:
        model: As it is trained, with any wrapper such as DataParallel.
        batch: What it is called with: a tensor, a tuple of arguments or a dict of keyword arguments. A few of
            its samples are run, to estimate activations and outputs. Call this under your `autocast`, if any.
        optimizer: Without one, the estimate assumes AdamW.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"diagnose takes a torch.nn.Module, not a {type(model).__name__}.")
    if optimizer is not None and not is_optimizer(optimizer):
        raise TypeError(f"optimizer takes an optimizer, not a {type(optimizer).__name__}.")
    if batch is not None and is_sharded(model):
        logger.warning("A sharded model's forward pass involves every rank, so its activations are not measured.")
        batch = None
    measured = None if batch is None else measure(model, batch)
    replicas = max(1, len(model.device_ids)) if isinstance(model, nn.DataParallel) else 1
    setup = memory.Setup(model, optimizer, local_device(), replicas)
    return [
        *memory.gathering(setup, measured),
        *memory.budgets(setup, measured),
        *mistakes.dropout(model, optimizer, measured, batch),
        *mistakes.layout(model),
        *mistakes.placement(model),
    ]

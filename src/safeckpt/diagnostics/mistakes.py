"""The findings that need no batch: `eval-mode-dropout`, `non-contiguous` and `wrong-device`."""

import os
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel

from safeckpt.core import internals
from safeckpt.core.parallel.optimizers import parameters_of
from safeckpt.core.parallel.wrappers import unwrap
from safeckpt.core.tensors.devices import local_device, local_rank, rank_and_count
from safeckpt.diagnostics.activations import Measurement, measure
from safeckpt.diagnostics.findings import Finding, size
from safeckpt.diagnostics.static_memory import local_values
from safeckpt.errors import some_of


def _named_tensors(model: nn.Module) -> dict[str, Tensor]:
    plain = unwrap(model)
    named = dict(plain.named_parameters()) | dict(plain.named_buffers())
    return {name: each for name, each in named.items() if not nn.parameter.is_lazy(each)}


def _has_dropout(module: nn.Module) -> bool:
    """Attention and recurrent layers keep only a rate."""
    is_layer = "dropout" in type(module).__name__.lower()
    rates = (
        value
        for name, value in vars(module).items()
        if "dropout" in name or name == "drop_prob" or (is_layer and name == "p")
    )
    return any(type(rate) is float and 0 < rate <= 1 for rate in rates)


def _idle_dropouts(module: nn.Module, stepped: set[nn.Parameter], path: str = "") -> Iterator[str]:
    """A frozen part, such as a backbone or a teacher, is in eval mode on purpose."""
    trains = [each.requires_grad and (not stepped or each in stepped) for each in module.parameters()]
    if (trains and not any(trains)) or isinstance(module, AveragedModel):
        return
    if not module.training and _has_dropout(module):
        yield path or type(module).__name__
    for name, child in module.named_children():
        yield from _idle_dropouts(child, stepped, f"{path}.{name}".lstrip("."))


def dropout(model: nn.Module, optimizer: Any, measured: Measurement | None, batch: Any = None) -> Iterator[Finding]:
    # A sharded optimizer steps other tensors than the model's own.
    stepped = set(model.parameters()).intersection(parameters_of(optimizer) if optimizer is not None else ())
    if not (names := list(_idle_dropouts(unwrap(model), stepped))):
        return
    numbers: dict[str, Any] = {"modules": names}
    cause = (
        f"Dropout is off, since these are in eval mode: {some_of(names, 3)}. from_pretrained returns "
        "a model in that mode, and one built from its config is in training mode."
    )
    if measured is not None:
        now, then = (
            each.all_activations(measured.samples) for each in (measured, measure(model, batch, training=True))
        )
        numbers |= {"activations": now, "activations_in_training": then}
        cause += (
            f" This batch saves an estimated {size(now)} of activations as it is, and {size(then)} with dropout on."
        )
    yield Finding("eval-mode-dropout", cause, "To train with dropout, call model.train() first.", numbers)


def _is_usual(tensor: Tensor) -> bool:
    """channels_last is a choice, and collectives take it."""
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_contiguous():
        return True
    formats = {4: torch.channels_last, 5: torch.channels_last_3d}
    return tensor.dim() in formats and tensor.is_contiguous(memory_format=formats[tensor.dim()])


def layout(model: nn.Module) -> Iterator[Finding]:
    local = {name: local_values(tensor) for name, tensor in _named_tensors(model).items()}
    if odd := {name: each for name, each in local.items() if not _is_usual(each) and not internals.is_fsdp_piece(each)}:
        first = next(iter(odd.values()))
        yield Finding(
            "non-contiguous",
            f"Not contiguous: {some_of(odd, 3)}, the first with shape {list(first.shape)} and strides "
            f"{list(first.stride())}. When DeepSpeed or DDP broadcasts such a tensor, NCCL raises, and gloo may "
            "deliver wrong values.",
            "Call safeckpt.make_contiguous(model) before you wrap the model.",
            {"strides": {name: tensor.stride() for name, tensor in odd.items()}},
        )


def placement(model: nn.Module) -> Iterator[Finding]:
    own, rank = local_device(), local_rank()
    if rank is None or own.type == "cpu":
        return
    local = {name: local_values(tensor) for name, tensor in _named_tensors(model).items()}
    used = {tensor.device.index for tensor in local.values() if tensor.device.type == own.type}
    visible, hosted = getattr(torch, own.type).device_count(), os.environ.get("LOCAL_WORLD_SIZE", "")
    ranks = min(visible, int(hosted) if hosted.isdigit() else max(rank + 1, rank_and_count()[1]))
    # A rank may have several devices to itself, in a row or a stride apart.
    share = visible // ranks
    if used <= {own.index} or all(n // share == rank for n in used) or all(n % ranks == rank for n in used):
        return
    taken = {index for index in used if index != own.index and index < ranks}
    if astray := {name: t for name, t in local.items() if t.device.type == own.type and t.device.index in taken}:
        nbytes, other = sum(t.numel() * t.element_size() for t in astray.values()), next(iter(astray.values())).device
        yield Finding(
            "wrong-device",
            f"The process with local rank {rank} has {size(nbytes)} of its model on {other}, which is another rank's: "
            f"{some_of(astray, 3)}. Its own is {own}. With every rank's copy there, {other} runs out of memory.",
            "Use model.to(safeckpt.local_device()) in place of 'cuda' or 'cuda:0', and safeckpt.load in place of "
            "torch.load, which puts tensors where the saving rank had them.",
            {"device": str(other), "own_device": str(own), "bytes": nbytes},
        )

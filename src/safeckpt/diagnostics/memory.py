"""The findings about memory: `memory-budget` and `data-parallel-gather`."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from safeckpt.core.kinds.torch_values import name_of
from safeckpt.core.parallel.wrappers import innermost
from safeckpt.diagnostics.activations import Line, Measurement, Output, tensors_in
from safeckpt.diagnostics.findings import Finding, size
from safeckpt.diagnostics.static_memory import held_by_device
from safeckpt.runtime.free_memory import free_memory

# The rest goes to the runtime's context, the kernels' workspaces and fragmentation.
_USABLE = 0.9
# Gathered outputs are worth a word from this share of a device on, or this size where its own is unknown.
_NOTABLE_SHARE = 0.05
_NOTABLE_BYTES = 512 << 20


@dataclass(frozen=True)
class Setup:
    model: nn.Module
    optimizer: Any
    device: torch.device
    """Where a model that is still on the CPU or the meta device is to train."""
    replicas: int = 1
    """Of DataParallel."""


def capacity_of(device: torch.device, held: int) -> int | None:
    if device.type == "cpu":
        return None if (free := free_memory()) is None else free + held
    properties = getattr(getattr(torch, device.type, None), "get_device_properties", None)
    return None if properties is None else int(properties(device).total_memory)


def _homes(setup: Setup) -> dict[torch.device, torch.device]:
    """Where each device's part will be. Beside parts on an accelerator, those on the CPU are offloaded."""
    devices = {tensor.device for tensor in setup.model.parameters()}
    is_placed = any(device.type not in ("cpu", "meta") for device in devices)
    return {} if is_placed else dict.fromkeys(devices, setup.device)


def budgets(setup: Setup, measured: Measurement | None, *, even_if_it_fits: bool = False) -> Iterator[Finding]:
    homes, parts, lines = _homes(setup), defaultdict[torch.device, Counter[str]](Counter), dict[torch.device, Line]()
    for device, held in held_by_device(setup.model, setup.optimizer).items():
        parts[homes.get(device, device)].update(held)
    for device, line in measured.activations.items() if measured else ():
        lines[homes.get(device, device)] = line
    has_accelerator = any(device.type not in ("cpu", "meta") for device in parts)
    for device, held in parts.items():
        if not has_accelerator or device.type not in ("cpu", "meta"):
            finding, fits = _budget(setup, device, held, lines.get(device, Line()), measured)
            yield from [finding] * (even_if_it_fits or not fits)


def _budget(
    setup: Setup, device: torch.device, held: Counter[str], line: Line, measured: Measurement | None
) -> tuple[Finding, bool]:
    capacity, fixed = capacity_of(device, held["weights"]), held.total()
    numbers: dict[str, Any] = {part: held[part] for part in ("weights", "gradients", "optimizer")}
    samples = math.ceil(measured.samples / setup.replicas) if measured else 0
    gathered = (
        sum(output.each for output in measured.outputs) * setup.replicas if measured and setup.replicas > 1 else 0
    )
    if measured:
        numbers |= {"activations": line.at(samples)} | ({"gathered outputs": gathered * samples} if gathered else {})
    total, listed = sum(numbers.values()), ", ".join(f"{part} {size(nbytes)}" for part, nbytes in numbers.items())
    cause = f"{device} needs an estimated {size(total)}{f' of its {size(capacity)}' if capacity else ''}"
    cause += f" for a batch of {samples}: {listed}." if measured else f" before any activations: {listed}."
    cause += " No optimizer was given, so AdamW is assumed." * (setup.optimizer is None)
    cause += " GPUs do not pool their memory: under data parallelism each holds a whole copy." * (device.type != "cpu")
    fits = capacity is None or total <= capacity * _USABLE
    room, each = (capacity or 0) * _USABLE - fixed - line.fixed, line.each + gathered
    largest = max(0, int(room // each)) if capacity and each else None
    numbers = {part.replace(" ", "_"): nbytes for part, nbytes in numbers.items()}
    numbers |= {
        "device": str(device),
        "total": total,
        "capacity": capacity,
        "batch_size": samples or None,
        "batch_size_that_fits": largest,
    }
    smaller = "Gradient checkpointing, shorter sequences and mixed precision shrink the activations."
    if fits:
        fix = (
            "The estimate leaves out temporary tensors, fragmentation, longer batches and other processes on the "
            f"device. Try a smaller batch with gradient accumulation. {smaller}"
        )
    elif largest:
        fix = f"A batch of about {largest} per device would fit, with gradient accumulation for the rest. {smaller}"
    elif room > 0:
        fix = f"Not even one sample fits. {smaller}"
    else:
        fix = "No batch size helps. Shard the state with FSDP or ZeRO, or train fewer parameters."
    return Finding("memory-budget", cause, fix, numbers), fits


def gathering(setup: Setup, measured: Measurement | None, batch: Any = None) -> Iterator[Finding]:
    """Without a measurement, a language model's logits follow from the shape of the batch."""
    samples, outputs = (measured.samples, measured.outputs) if measured else _logits(innermost(setup.model), batch)
    if setup.replicas < 2 or not samples or not outputs:
        return
    device = next((_homes(setup).get(each.device, each.device) for each in setup.model.parameters()), setup.device)
    capacity = None if device.type == "cpu" else capacity_of(device, 0)
    nbytes, largest = sum(output.each for output in outputs) * samples, outputs[0]
    if nbytes < (capacity * _NOTABLE_SHARE if capacity else _NOTABLE_BYTES):
        return
    shape = (samples, *largest.shape)
    yield Finding(
        "data-parallel-gather",
        f"With {setup.replicas} GPUs and no launcher, DataParallel gathers every replica's outputs on GPU "
        f"{device.index or 0}: {' x '.join(f'{n:,}' for n in shape)} {largest.dtype} {largest.name}"
        f"{' and others' * (len(outputs) > 1)}, an estimated {size(nbytes)}. "
        "So that GPU runs out of memory first.",
        f"Give each GPU a process of its own, which gathers nothing: torchrun --nproc-per-node {setup.replicas} "
        "train.py. A Trainer needs no other change; a loop of your own needs DistributedDataParallel.",
        {"replicas": setup.replicas, "shape": shape, "dtype": largest.dtype, "gathered_outputs": nbytes},
    )


def _logits(model: Any, batch: Any) -> tuple[int, list[Output]]:
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
    named = dict(tensors_in(batch))
    tokens = next((named[key] for key in ("decoder_input_ids", "labels", "input_ids") if key in named), None)
    if not isinstance(head, nn.Linear) or tokens is None or tokens.dim() != 2:
        return 0, []
    shape = tokens.shape[1], head.out_features
    return len(tokens), [
        Output("logits", name_of(head.weight.dtype), shape, math.prod(shape) * head.weight.element_size())
    ]

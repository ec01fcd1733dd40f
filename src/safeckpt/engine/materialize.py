"""Reading a checkpoint's entries into tensors."""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from safeckpt.core import transfer
from safeckpt.core.devices import CPU, Placement, local_rank
from safeckpt.core.kinds.base import Refusal
from safeckpt.core.kinds.torch_values import constant
from safeckpt.engine.blocks import BUFFER
from safeckpt.engine.checkpoint import Checkpoint
from safeckpt.engine.reader import Target
from safeckpt.errors import UnsupportedValueError
from safeckpt.format.entries import HOST, Entry
from safeckpt.format.strides import row_major
from safeckpt.storage.syscalls import prefer_huge_pages


def dtype_of(checkpoint: Checkpoint, entry: Entry) -> torch.dtype:
    try:
        dtype: torch.dtype = constant(entry.dtype)
    except Refusal as refusal:
        raise UnsupportedValueError(f"{checkpoint.name}: cannot load {entry.name!r}: {refusal}.") from None
    return dtype


def read_values(checkpoint: Checkpoint, wanted: Iterable[int], placement: Placement) -> dict[int, Any]:
    """A new tensor for each wanted entry, or for a blob an array of its bytes."""
    values: dict[int, Any] = {}
    targets: dict[int, Target] = {}
    devices = set()
    for index in wanted:
        entry = checkpoint.entries[index]
        if entry.device == HOST:
            values[index] = np.empty(entry.nbytes, np.uint8)
            targets[index] = values[index].data
            continue
        device = CPU if placement.function else placement.device(entry.device)
        dtype = dtype_of(checkpoint, entry)
        values[index] = torch.empty_strided(
            entry.shape, entry.strides or row_major(entry.shape), dtype=dtype, device=device
        )
        if entry.nbytes and device.type != "meta":
            devices.add(device)
            targets[index] = target_for(values[index], dtype)
            if isinstance(memory := targets[index], memoryview):
                prefer_huge_pages(memory)
    read_targets(checkpoint, targets, devices)
    if placement.function:
        for index, value in values.items():
            if isinstance(value, Tensor):
                values[index] = transfer.placed_by_function(value, checkpoint.entries[index].device, placement)
    return values


def target_for(tensor: Tensor, stored: torch.dtype) -> Target:
    memory = transfer.host_bytes(tensor) if tensor.dtype == stored else None
    return partial(transfer.scatter, tensor, stored) if memory is None else memory


def read_targets(checkpoint: Checkpoint, targets: Mapping[int, Target], devices: Iterable[torch.device]) -> None:
    with transfer.staging(devices, BUFFER) as allocate:
        checkpoint.read(targets, allocate, shared=local_rank() is not None)

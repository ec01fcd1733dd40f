"""Reading a checkpoint's entries into tensors, and its nodes into values."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from safeckpt.core.kinds.base import Refusal
from safeckpt.core.kinds.torch_values import constant
from safeckpt.core.rebuild import Rebuilder
from safeckpt.core.tensors import transfer
from safeckpt.core.tensors.devices import CPU, Placement, local_rank
from safeckpt.format.entries import HOST, Entry
from safeckpt.format.strides import row_major
from safeckpt.format.tree import Node
from safeckpt.runtime import collector
from safeckpt.storage.common.syscalls import address_of, prefer_huge_pages
from safeckpt.tensorio.blocks import FINE_BELOW
from safeckpt.tensorio.read.checkpoint import Checkpoint
from safeckpt.tensorio.read.reader import Target
from safeckpt.tensorio.read.regions import all_into
from safeckpt.tensorio.ring import ring_for

_HUGE_PAGES_FROM = 1 << 20
_BRIEF_BYTES = 512 << 20


def dtype_of(checkpoint: Checkpoint, entry: Entry) -> torch.dtype:
    try:
        dtype: torch.dtype = constant(entry.dtype)
    except Refusal as refusal:
        raise refusal.in_file(checkpoint.name, entry.name) from None
    return dtype


def build(
    checkpoint: Checkpoint,
    nodes: Mapping[str, Node],
    placement: Placement | None = None,
    given: Mapping[int, Tensor] | None = None,
) -> dict[str, Any]:
    """The value of each node, by its path, reading only what they need and is not `given`. On the CPU by default."""
    rebuilder = rebuilder_for(checkpoint, nodes.values(), placement, given)
    return {path: rebuilder.build(node, path) for path, node in nodes.items()}


def rebuilder_for(
    checkpoint: Checkpoint,
    nodes: Iterable[Node],
    placement: Placement | None = None,
    given: Mapping[int, Tensor] | None = None,
    objects: Mapping[int, Any] | None = None,
) -> Rebuilder:
    """With all read that `nodes` need. `objects` are as for `Rebuilder`."""
    structure, given = checkpoint.structure, given or {}
    wanted = structure.entries_under(nodes, objects or ()) - set(given)
    lent = {index: checkpoint.lent[index] for index in wanted if index in checkpoint.lent}
    values = read_values(checkpoint, wanted - set(lent), placement or Placement(CPU))
    return Rebuilder(checkpoint.name, structure.tree, checkpoint.entries, {**values, **lent, **given}, objects)


def read_values(
    checkpoint: Checkpoint, wanted: Iterable[int], placement: Placement, *, mmap: bool = False, verify: bool = True
) -> dict[int, Any]:
    """A new tensor for each wanted entry, or for a blob an array of its bytes.

    With `mmap`, tensors stay in the file where they can, and are read only if they are to be verified.
    """
    entries, wanted = checkpoint.entries, list(wanted)
    is_brief = sum(entries[index].nbytes for index in wanted) < min(len(wanted) * FINE_BELOW, _BRIEF_BYTES)
    with collector.paused(len(wanted) * is_brief):
        values, targets, devices = _room_for(checkpoint, wanted, placement, mmap=mmap, verify=verify)
        read_targets(checkpoint, targets, devices, cached=mmap)
        checkpoint.built.update(targets)
        del targets
    if placement.function:
        for index, value in values.items():
            if isinstance(value, Tensor):
                values[index] = transfer.placed_by_function(value, checkpoint.entries[index].device, placement)
    return values


def _room_for(
    checkpoint: Checkpoint, wanted: list[int], placement: Placement, *, mmap: bool, verify: bool
) -> tuple[dict[int, Any], dict[int, Target], set[torch.device]]:
    values: dict[int, Any] = {}
    targets: dict[int, Target] = {}
    devices = set()
    patterns: dict[tuple[Any, ...], Tensor] = {}
    for index in wanted:
        entry = checkpoint.entries[index]
        if (pattern := patterns.get(traits := (entry.dtype, entry.shape, entry.strides, entry.device))) is not None:
            values[index], targets[index] = transfer.new_like(pattern, entry.nbytes)
            continue
        if entry.device == HOST:
            values[index] = np.empty(entry.nbytes, np.uint8)
            targets[index] = values[index].data
            continue
        dtype = dtype_of(checkpoint, entry)
        device = CPU if placement.function else placement.device(entry.device, dtype)
        if mmap and device == CPU and (mapped := _mapped(checkpoint, index, dtype)) is not None:
            values[index] = mapped
            if verify and checkpoint.has_checksums:
                targets[index] = None
            continue
        values[index] = new_tensor(entry.shape, entry.strides, dtype, device)
        if entry.nbytes and device.type != "meta":
            devices.add(device)
            targets[index] = all_into(values[index], dtype)
            if isinstance(targets[index], memoryview) and entry.nbytes < _HUGE_PAGES_FROM and not mmap:
                patterns[traits] = values[index]
    return values, targets, devices


def new_tensor(shape: Sequence[int], strides: Sequence[int] | None, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A tensor that is about to be filled."""
    tensor = torch.empty_strided(shape, strides or row_major(tuple(shape)), dtype=dtype, device=device)
    if (
        tensor.is_cpu
        and tensor.nbytes >= _HUGE_PAGES_FROM
        and (memory := transfer.host_bytes(tensor.as_strided([tensor.numel()], [1])))
    ):
        prefer_huge_pages(memory)
    return tensor


def _mapped(checkpoint: Checkpoint, index: int, dtype: torch.dtype) -> Tensor | None:
    entry = checkpoint.entries[index]
    memory = checkpoint.mapped(index) if entry.nbytes and entry.strides is None else None
    if isinstance(memory, Tensor):
        return memory if not memory.storage_offset() else None
    if memory is None or address_of(memory) % max(dtype.itemsize, checkpoint.widest_views.get(index, 1)):
        return None
    return torch.frombuffer(memory, dtype=torch.uint8).view(dtype).view(entry.shape).detach()


def read_targets(
    checkpoint: Checkpoint, targets: Mapping[int, Target], devices: Iterable[torch.device], *, cached: bool = False
) -> None:
    with ring_for(devices) as ring:
        checkpoint.read(targets, ring, shared=cached or local_rank() is not None)

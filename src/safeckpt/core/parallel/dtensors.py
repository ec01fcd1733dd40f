"""DTensors, as FSDP2 and tensor parallelism make them, and the ShardedTensors of the older FSDP's state dicts."""

import itertools
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from safeckpt.core import internals
from safeckpt.core.kinds.base import Refusal
from safeckpt.core.tensors.devices import rank_and_count
from safeckpt.core.tensors.sharded import Sharded, Shards
from safeckpt.format.boxes import Box

_MOST_CUTS = 1024
_cuts: dict[Hashable, list[tuple[Box, Box]]] = {}


def is_dtensor(value: object) -> bool:
    return internals.is_instance(value, *internals.DTENSOR)


def is_distributed(value: object) -> bool:
    """Whether it is a tensor that knows which part of it this rank holds."""
    return isinstance(value, Sharded) or is_dtensor(value) or internals.is_instance(value, *internals.SHARDED_TENSOR)


def local_of(dtensor: Any) -> Tensor:
    with torch.no_grad():
        local: Tensor = dtensor.to_local()
    return local


def key_of(dtensor: Tensor) -> Hashable:
    return _key(dtensor, local_of(dtensor))


def _key(dtensor: Tensor, local: Tensor) -> Hashable:
    """Unlike its address, the storage itself also tells empty shards apart."""
    return local.untyped_storage(), local.storage_offset(), local.stride(), dtensor.shape, dtensor.dtype


def stand_in(tensor: Any) -> Sharded:
    """For a tensor that `is_distributed`. The key is the same for those that share their memory."""
    if isinstance(tensor, Sharded):
        return tensor
    if not is_dtensor(tensor):
        return _of_sharded_tensor(tensor)
    _check(tensor, local := local_of(tensor))
    mesh, place = tensor.device_mesh, tensor.device_mesh.get_coordinate()
    seat = None if mesh.size() == rank_and_count()[1] else str(place and list(place))
    shards = [] if place is None else _shards(tensor, local, place)
    return Sharded(tensor.shape, local, shards, _key(tensor, local), seat)


def _check(tensor: Any, local: Tensor) -> None:
    for placement in tensor.placements:
        if placement.is_partial():
            raise Refusal("it is a DTensor that awaits a reduction (Partial). Redistribute it to Replicate or Shard")
    if local.is_meta:
        raise Refusal(
            "it is a DTensor on the meta device. Give the model memory first, with to_empty(device=...), and then set "
            "its non-persistent buffers again: no checkpoint holds those"
        )
    if hasattr(local, "__tensor_flatten__") or local.layout is not torch.strided or local.is_quantized:
        raise Refusal(
            f"it is a DTensor whose shards are of the type {type(local).__name__}, and only plain ones can be cut "
            "anew. Use torch.distributed.checkpoint for it"
        )


def _shards(tensor: Any, local: Tensor, place: Sequence[int]) -> Shards:
    if not local.numel():
        return []
    # torch takes long to work out a cut, and a model has few.
    if (key := (tensor.shape, local.shape, tensor.placements, tensor.device_mesh.shape, *place)) not in _cuts:
        if len(_cuts) >= _MOST_CUTS:
            _cuts.clear()
        _cuts[key] = _cut(tensor, local)
    boxes = _cuts[key]
    return [(there, local if len(boxes) == 1 else local.detach()[here.slices]) for here, there in boxes]


def _cut(tensor: Any, local: Tensor) -> list[tuple[Box, Box]]:
    """Each box in the local tensor, and in the whole one."""
    if (indices := internals.strided_indices(tensor)) is None:
        (chunk,) = tensor.__create_chunk_list__()
        runs = [[(0, offset, size)] for offset, size in zip(chunk.offsets, chunk.sizes, strict=True)]
    else:
        runs = [list(_runs(held)) for held in indices]
    if (expected := [sum(size for *_, size in along) for along in runs]) != list(local.shape):
        raise Refusal(
            f"its shard has shape {list(local.shape)}, where its placements imply {expected}. Give "
            "DTensor.from_local the whole shape and stride, and shards as torch.chunk cuts them"
        )
    boxes = []
    for corner in itertools.product(*runs):
        here, there, sizes = zip(*corner, strict=True) if corner else ((), (), ())
        boxes.append((Box(here, sizes), Box(there, sizes)))
    return boxes


def _runs(indices: Tensor) -> Iterator[tuple[int, int, int]]:
    """Of each stretch of consecutive indices: where it starts among them, its first index, and its length."""
    starts = [0, *((indices.diff() != 1).nonzero().flatten() + 1).tolist(), len(indices)]
    return ((start, int(indices[start]), stop - start) for start, stop in itertools.pairwise(starts) if stop > start)


def _of_sharded_tensor(tensor: Any) -> Sharded:
    held = tensor.local_shards()
    shards = [(Box(tuple(s.metadata.shard_offsets), tuple(s.metadata.shard_sizes)), s.tensor) for s in held]
    like = held[0].tensor if held else torch.empty(0, dtype=tensor.dtype, device="cpu")
    return Sharded(tensor.size(), like, shards, id(tensor))


def new_like(parameter: Any, shape: tuple[int, ...], dtype: torch.dtype, present: Any) -> Tensor:
    """A DTensor for an optimizer's state: the `present` one if it fits, else one that is laid out like `parameter`."""
    from torch.distributed.tensor import DTensor, Replicate

    if is_dtensor(present) and (present.shape, present.dtype) == (shape, dtype):
        reusable: Tensor = present
        return reusable
    if shape == parameter.shape:
        return torch.empty_like(parameter, dtype=dtype, requires_grad=False)
    mesh, local = parameter.device_mesh, torch.empty(shape, dtype=dtype, device=parameter.device)
    return DTensor.from_local(local, mesh, [Replicate()] * mesh.ndim, run_check=False)

"""Comparing live states with each other, and with what they were earlier."""

import math
from collections import deque
from collections.abc import Collection, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor, nn

from safeckpt.core import containers, internals, kinds
from safeckpt.core.kinds import standard, tensors
from safeckpt.core.kinds.base import Blob, Refusal
from safeckpt.core.kinds.classes import is_stateful
from safeckpt.core.parallel import dtensors
from safeckpt.core.tensors import transfer
from safeckpt.core.tensors.sharded import Sharded, Shards
from safeckpt.format.boxes import whole
from safeckpt.format.limits import MAX_NESTING

_SAMPLED = 1 << 15

LIVE = object()
"""In a picture: a stateful object, whose state is not looked into."""


@dataclass
class Branch:
    items: dict[Any, Any]
    is_mapping: bool


@dataclass(frozen=True)
class Digest:
    """For an array, or for a sample of a tensor that may be overwritten."""

    shape: tuple[int, ...]
    dtype: Any
    value: int
    places: set[Hashable] = field(default_factory=set, compare=False)
    writes: int = field(default=0, compare=False)


def picture(value: Any, *, digests: bool = False, live: Collection[int] = (), depth: int = 0) -> Any:
    """The state as nested branches, taken apart as a save would. Unlike a save, this refuses nothing.

    It refers to the tensors, unless it is to have their `digests`. Values whose ids are in `live` count as stateful.
    """
    if type(value) in containers.SCALARS:
        return value
    if id(value) in live or (depth and not isinstance(value, Tensor) and is_stateful(value)):
        return LIVE
    if isinstance(value, Tensor) and (dense := _dense(value)) is not None:
        return digest_of(dense) if digests else dense
    if isinstance(value, np.generic) and type(scalar := value.item()) in containers.SCALARS:
        return scalar
    if type(value) in (list, tuple) and len(value) >= standard.PACK_FROM and containers.is_only_scalars(value):
        return tuple(value)
    if type(value) is Blob or (type(value) is np.ndarray and value.dtype != object):
        return _digest_of_array(value.array if isinstance(value, Blob) else value)
    items = None if isinstance(value, Tensor) else containers.items_of(value)
    is_mapping = items is not None and not isinstance(value, (list, tuple, deque, np.ndarray))
    if (items := _parts(value) if items is None else items) is None or depth > MAX_NESTING:
        return type(value)
    inner = {
        _comparable(key, position): picture(item, digests=digests, live=live, depth=depth + 1)
        for position, (key, item) in enumerate(items.items())
    }
    return Branch(inner, is_mapping)


def _comparable(key: Hashable, position: int) -> Hashable:
    return (Tensor, position) if isinstance(key, Tensor) else key


def _dense(tensor: Tensor) -> Tensor | None:
    if nn.parameter.is_lazy(tensor):
        return None
    if dtensors.is_distributed(tensor):
        try:
            return dtensors.stand_in(tensor)
        except Refusal:  # which a save reports
            return None
    if hasattr(tensor, "__tensor_flatten__") or tensor.layout is not torch.strided:
        return None
    return None if tensor.is_quantized or tensor.is_nested or tensor.is_meta else tensor


def _parts(value: Any) -> dict[int, Any] | None:
    try:
        if not isinstance(value, Tensor):
            kind = kinds.kind_of(value)
        elif nn.parameter.is_lazy(value) or value.is_meta or dtensors.is_distributed(value):
            return None
        else:
            kind = tensors.kind_of(value := value.detach())
        return None if kind is None else dict(enumerate(kind.split(value)))
    except Refusal:  # no file holds such a value
        return None


def shards_of(tensor: Tensor) -> Shards:
    return tensor.shards if isinstance(tensor, Sharded) else [(whole(tensor.shape), tensor)]


def _sample(tensor: Tensor) -> Tensor:
    """Rows from all over a large tensor, and all of a small one."""
    while (excess := -(-tensor.numel() // _SAMPLED)) > 1:
        longest = tensor.shape.index(max(tensor.shape))
        tensor = tensor.detach()[(slice(None),) * longest + (slice(None, None, excess),)]
    return tensor


def _hash(parts: list[Tensor], dtype: torch.dtype, *, sampled: bool) -> int:
    digest = xxhash.xxh3_64()
    for part in map(_sample, parts) if sampled else parts:
        for block in transfer.host_blocks(part, dtype):
            digest.update(block)
    return digest.intdigest()


def digest_of(tensor: Tensor) -> Digest:
    value = _hash([shard for _, shard in shards_of(tensor)], tensor.dtype, sampled=True)
    return Digest(tuple(tensor.shape), tensor.dtype, value, places_of(tensor), writes_to(tensor))


def writes_to(tensor: Tensor) -> int:
    return sum(internals.writes_to(shard) for _, shard in shards_of(tensor))


def _digest_of_array(array: np.ndarray[Any, Any]) -> Digest:
    return Digest(array.shape, array.dtype, xxhash.xxh3_64_intdigest(np.ascontiguousarray(array).view(np.uint8).data))


def places_of(tensor: Tensor) -> set[Hashable]:
    return {(each.device, each.data_ptr(), each.shape, each.stride(), each.dtype) for _, each in shards_of(tensor)}


def same(saved: Any, found: Any, *, sampled: bool = False) -> bool:
    """For two pictures. Tensors count as the same if the saved one would be, once it is cast."""
    if isinstance(saved, Branch) and isinstance(found, Branch):
        pairs = ((item, found.items[key]) for key, item in saved.items.items())
        return saved.items.keys() == found.items.keys() and all(same(*pair, sampled=sampled) for pair in pairs)
    if isinstance(saved, Digest) and isinstance(found, Tensor):
        return saved.shape == found.shape and saved == digest_of(found)
    if isinstance(saved, Tensor) and isinstance(found, Tensor) and saved.shape == found.shape:
        return _same_values(saved, found, sampled)
    saved, found = _number(saved), _number(found)
    if isinstance(saved, Tensor) or isinstance(found, Tensor):
        return False
    return bool(saved == found) or all(type(each) is float and math.isnan(each) for each in (saved, found))


def _number(value: Any) -> Any:
    """Loaders turn counts into tensors, and back."""
    return value.item() if type(value) in (Tensor, nn.Parameter) and value.numel() == 1 else value


def _same_values(saved: Tensor, found: Tensor, sampled: bool) -> bool:
    if saved is found or not found.numel() or places_of(found) <= places_of(saved):
        return True
    if saved.is_complex() and not found.is_complex():
        return False
    boxes, parts = [box for box, _ in shards_of(found)], [shard for _, shard in shards_of(found)]
    held = dict(shards_of(saved))
    if isinstance(saved, Sharded) and not held.keys() >= set(boxes):
        return False
    expected = [held[box] if box in held else saved.detach()[box.slices] for box in boxes]
    return _hash(expected, found.dtype, sampled=sampled) == _hash(parts, found.dtype, sampled=sampled)


def leaves_of(state: Any) -> Iterator[Any]:
    """Of a picture."""
    if isinstance(state, Branch):
        for item in state.items.values():
            yield from leaves_of(item)
    else:
        yield state

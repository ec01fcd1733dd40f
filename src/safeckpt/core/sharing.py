"""Finding which tensors are the same memory, or lie inside another's."""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from safeckpt.core.kinds.base import Refusal
from safeckpt.core.tensors.sharded import Sharded
from safeckpt.format.strides import is_dense, span


class Home(NamedTuple):
    """The tensor in which another's values can be found."""

    tensor: int
    offset: int | None
    """In bytes, for a view. None where the two are the same in every respect."""


def storage_key(tensor: Tensor) -> Hashable:
    """Equal for tensors that have one storage; None for an empty tensor, which shares with nothing."""
    if not tensor.numel():
        return None
    if type(tensor) is Sharded:
        return Sharded, tensor.key
    if tensor.is_meta:
        return tensor.untyped_storage()
    try:
        storage = tensor.untyped_storage()
        address, available = storage.data_ptr(), storage.nbytes()
    except RuntimeError:  # the backend hides its memory
        address = available = 0
    if tensor.is_cpu or tensor.is_cuda:
        extent = tensor.numel() if tensor.is_contiguous() else span(tensor.shape, tensor.stride())
        if not address or available < (tensor.storage_offset() + extent) * tensor.element_size():
            raise Refusal(
                "its memory has been freed or is out of reach, as between the steps of a sharded model or "
                "inside vmap. Save a tensor that holds its values"
            )
    return (tensor.device, address) if address else id(tensor)


def view_key(tensor: Tensor) -> Hashable:
    """Equal for tensors that look at one storage in the same way."""
    return tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype, _is_lazy(tensor)


def _is_lazy(tensor: Tensor) -> tuple[bool, bool]:
    return tensor.is_conj(), tensor.is_neg()


def find_homes(tensors: Sequence[Tensor], storages: Sequence[Hashable]) -> dict[int, Home]:
    """For each tensor that needs no bytes of its own, where they are. A home never has a home itself."""
    groups: dict[Hashable, list[int]] = defaultdict(list)
    for index, storage in enumerate(storages):
        if storage is not None:
            groups[storage].append(index)
    homes: dict[int, Home] = {}
    for group in groups.values():
        if len(group) > 1:
            first_alike: dict[Hashable, int] = {}
            firsts = [first_alike.setdefault(view_key(tensors[index]), index) for index in group]
            homes |= _views_among(tensors, list(first_alike.values()))
            for index, first in zip(group, firsts, strict=True):
                if index != first:
                    homes[index] = homes.get(first, Home(first, None))
    return homes


def _views_among(tensors: Sequence[Tensor], group: list[int]) -> dict[int, Home]:
    # Sweep from low addresses to high. Of tensors over the same bytes, a row-major one is stored.
    regions = []
    for index in group:
        tensor = tensors[index]
        if not any(_is_lazy(tensor)):
            start = int(tensor.storage_offset()) * tensor.element_size()
            stop = start + span(tensor.shape, tensor.stride()) * tensor.element_size()
            has_gaps = not is_dense(tensor.shape, tensor.stride())
            regions.append((start, -stop, has_gaps, not tensor.is_contiguous(), index))
    homes = {}
    home, home_start, home_stop = -1, 0, 0
    for start, negative_stop, has_gaps, _, index in sorted(regions):
        if -negative_stop <= home_stop:
            if (start - home_start) % tensors[index].element_size() == 0:
                homes[index] = Home(home, start - home_start)
        elif not has_gaps:
            home, home_start, home_stop = index, start, -negative_stop
    return homes


def view_of(base: Tensor, offset: int, dtype: torch.dtype, shape: Sequence[int], strides: Sequence[int]) -> Tensor:
    """A window on a dense tensor's memory, from `offset` bytes into it."""
    memory = base.as_strided((base.numel(),), (1,)).view(torch.uint8)
    return (
        memory[offset : offset + span(shape, strides) * dtype.itemsize].view(dtype).as_strided(shape, strides).detach()
    )


def homes_by_name(tensors: Mapping[str, Tensor]) -> dict[str, tuple[str, int | None]]:
    """`find_homes` for named plain tensors: the home's name, and the offset of a view."""
    names, values, storages = list(tensors), list(tensors.values()), []
    for name, tensor in tensors.items():
        try:
            storages.append(storage_key(tensor))
        except Refusal as refusal:
            raise refusal.at(name) from None
    homes = find_homes(values, storages)
    return {names[n]: (names[home.tensor], home.offset) for n, home in homes.items()}


def overlap(first: Tensor, second: Tensor) -> bool:
    """Whether two tensors of one storage have a byte in common. Interleaved columns do not."""
    return bool(np.shares_memory(_footprint(first), _footprint(second)))


def first_overlap(values: Sequence[object]) -> tuple[int, int] | None:
    """The positions of two tensors that have a byte in common."""
    groups: dict[Hashable, list[tuple[int, int, Tensor]]] = defaultdict(list)
    for index, value in enumerate(values):
        if isinstance(value, Tensor) and (key := storage_key(value)) is not None:
            groups[key].append((int(value.storage_offset()) * value.element_size(), index, value))
    for group in (sorted(group) for group in groups.values() if len(group) > 1):
        reaching: list[tuple[int, int, Tensor]] = []
        for start, index, tensor in group:
            reaching = [each for each in reaching if each[0] > start]
            for _, earlier, other in reaching:
                if overlap(other, tensor):
                    return earlier, index
            reaching.append((start + span(tensor.shape, tensor.stride()) * tensor.element_size(), index, tensor))
    return None


class _Footprint:
    """An array at made-up addresses, for NumPy's exact overlap test, which reads no element."""

    def __init__(self, tensor: Tensor) -> None:
        size = tensor.element_size()
        self.__array_interface__ = {
            "version": 3,
            "data": (4096 + int(tensor.storage_offset()) * size, True),
            "typestr": f"|V{size}",
            "shape": tuple(tensor.shape),
            "strides": tuple(stride * size for stride in tensor.stride()),
        }


def _footprint(tensor: Tensor) -> NDArray[np.void]:
    return np.asarray(_Footprint(tensor))

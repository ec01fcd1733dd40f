"""Moving values between tensors and host bytes. All traffic between host and device passes through here."""

import ctypes
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from safeckpt.core.tensors.devices import Placement, can_hold
from safeckpt.format.boxes import Box, boxes_between, intersection
from safeckpt.runtime.copying import copy_bytes

Value: TypeAlias = Tensor | NDArray[Any] | Callable[[int, memoryview], None]

# Below this, setting up torch's copy costs more than its threads gain.
_PARALLEL_FROM = 512 << 10

_ELEMENTS_AT_ONCE = 1 << 20

# Copying as integers keeps every bit, and serves dtypes that have no copy kernel of their own.
INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

# Tensor.numpy() would do, but it forbids resizing the tensor's storage from then on.
_view_of_memory = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int)(
    ("PyMemoryView_FromMemory", ctypes.pythonapi)
)
_WRITABLE = 0x200


def host_bytes(tensor: Tensor) -> memoryview | None:
    """The tensor's own memory, if its values lie there in row-major order. The caller keeps it alive."""
    if not tensor.is_cpu or not tensor.is_contiguous() or tensor.is_conj() or tensor.is_neg():
        return None
    address = tensor.data_ptr()
    return _view_of_memory(address, tensor.nbytes, _WRITABLE) if address else None


def new_like(pattern: Tensor, nbytes: int) -> tuple[Tensor, memoryview]:
    """The quickest way to another tensor like one that has `host_bytes`, and to its memory."""
    tensor = torch.empty_like(pattern)
    return tensor, _view_of_memory(tensor.data_ptr(), nbytes, _WRITABLE)


def gather(value: Value, start: int, out: memoryview, *, every_core: bool = False, non_blocking: bool = False) -> None:
    """Fill `out` with the row-major bytes of `value` from `start`, and never copy more than that.

    `every_core` is for a caller that has no threads of its own at work, and `non_blocking` for one in `side_streams`.
    """
    if isinstance(value, np.ndarray):
        first, lead = divmod(start, value.itemsize)
        stop = -(-(start + len(out)) // value.itemsize)
        part = value.reshape(-1)[first:stop] if value.flags.c_contiguous else value.flat[first:stop]
        copy_bytes(out, part.view(np.uint8).data[lead : lead + len(out)])
    elif not isinstance(value, Tensor):
        value(start, out)
    elif not (every_core and len(out) >= _PARALLEL_FROM) and (memory := host_bytes(value)) is not None:
        copy_bytes(out, memory[start : start + len(out)])
    else:
        for box, staged in _matching_parts(value, value.dtype, start, out):
            _copy(staged, box, non_blocking)


def blocks_of(tensor: Tensor) -> Iterator[Tensor]:
    """Views that cover it in row-major order, each small enough to copy."""
    for start in range(0, tensor.numel(), _ELEMENTS_AT_ONCE):
        for box in boxes_between(tensor.shape, start, min(start + _ELEMENTS_AT_ONCE, tensor.numel())):
            yield tensor.detach()[box.slices]


def host_blocks(tensor: Tensor, dtype: torch.dtype) -> Iterator[memoryview]:
    """The row-major bytes of its values as `dtype`."""
    if tensor.dtype == dtype and (memory := host_bytes(tensor)) is not None:
        yield memory
        return
    for block in blocks_of(tensor):
        memory = np.empty(block.numel() * dtype.itemsize, np.uint8).data
        gather(block if block.dtype == dtype else block.to(dtype), 0, memory)
        yield memory


def scatter(target: Tensor, dtype: torch.dtype, start: int, data: memoryview, non_blocking: bool = False) -> None:
    """Copy row-major bytes of `dtype`, from `start`, into a target of any strides, device and dtype."""
    for box, staged in _matching_parts(target, dtype, start, data):
        _copy(box, staged, non_blocking)


def scatter_box(
    target: Tensor,
    box: Box,
    shape: Sequence[int],
    dtype: torch.dtype,
    start: int,
    data: memoryview,
    non_blocking: bool = False,
) -> None:
    """As `scatter`, into a target that stands for one box of a tensor of `shape`."""
    target, seen_as = _as_bits(target, dtype)
    staged, first, at = aligned(data, dtype).view(seen_as), start // dtype.itemsize, 0
    for window in boxes_between(shape, first, first + len(staged)):
        if common := intersection(window, box):
            values = staged[at : at + window.numel].view(window.sizes)
            _copy(target[common.within(box).slices], values[common.within(window).slices], non_blocking)
        at += window.numel


def _copy(target: Tensor, source: Tensor, non_blocking: bool) -> None:
    if source.dtype != target.dtype and not can_hold(target.device, source.dtype):
        source = source.to(target.dtype)
    # torch applies a lazy conjugation or negation in a step of its own, which on the host would not wait for the copy.
    target.copy_(source, non_blocking=non_blocking and not source.is_conj() and not source.is_neg())


def aligned(data: memoryview, dtype: torch.dtype) -> Tensor:
    staged = torch.frombuffer(data, dtype=torch.uint8)
    return staged.clone() if staged.data_ptr() % dtype.itemsize else staged  # other writers do not always align


def _as_bits(tensor: Tensor, dtype: torch.dtype) -> tuple[Tensor, torch.dtype]:
    """The tensor, and the dtype in which to see bytes of `dtype` that go to it or come from it."""
    if tensor.dtype != dtype or tensor.is_conj() or tensor.is_neg():
        return tensor.detach(), dtype
    bits = INTEGERS.get(dtype.itemsize, dtype)
    return tensor.detach().view(bits), bits


def _matching_parts(
    tensor: Tensor, dtype: torch.dtype, start: int, data: memoryview
) -> Iterator[tuple[Tensor, Tensor]]:
    tensor, seen_as = _as_bits(tensor, dtype)
    staged, first = aligned(data, dtype).view(seen_as), start // dtype.itemsize
    if tensor.is_contiguous():
        yield tensor.view(-1)[first : first + len(staged)], staged
        return
    at = 0
    for box in boxes_between(tensor.shape, first, first + len(staged)):
        yield tensor[box.slices], staged[at : at + box.numel].view(box.sizes)
        at += box.numel


def can_sum_bits(tensor: Tensor) -> bool:
    return tensor.element_size() in INTEGERS and not tensor.is_conj() and not tensor.is_neg()


def sums_of_bits(tensors: Sequence[Tensor]) -> list[int]:
    """Each tensor's bits, added up where it lies, with no copy and one wait for the device."""
    sums = []
    for tensor in tensors:
        bits = tensor.detach().view(INTEGERS[tensor.element_size()])
        # A sum wraps around in its own dtype, and one in a wider dtype would copy the tensor.
        if bits.is_contiguous() and not bits.nbytes % 8 and not bits.storage_offset() * bits.element_size() % 8:
            bits = bits.view(-1).view(torch.int64)
        sums.append(bits.sum(dtype=bits.dtype).to(tensors[0].device, torch.int64))
    return torch.stack(sums).cpu().tolist() if sums else []


def placed_by_function(tensor: Tensor, saved: str, placement: Placement) -> Tensor:
    """Let a `map_location` function move a CPU tensor's storage, as `torch.load` would."""
    assert placement.function is not None
    storage: Any = placement.function(tensor.untyped_storage(), saved)
    if storage is None:
        return tensor.to(placement.device(saved, tensor.dtype))
    if not hasattr(storage, "untyped"):
        raise TypeError(f"A map_location function must return a storage or None, not a {type(storage).__name__}.")
    storage = storage.untyped()
    return torch.empty(0, dtype=tensor.dtype, device=storage.device).set_(storage, 0, tensor.shape, tensor.stride())

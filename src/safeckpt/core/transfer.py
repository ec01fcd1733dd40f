"""Moving values between tensors and host bytes. All traffic between host and device passes through here."""

import contextlib
import ctypes
import logging
import math
import queue
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from safeckpt.core.devices import Placement
from safeckpt.format.memory import copy_bytes

logger = logging.getLogger("safeckpt")

Value: TypeAlias = Tensor | NDArray[Any] | Callable[[int, memoryview], None]
_Box: TypeAlias = tuple[int | slice, ...]

# Below this, setting up torch's copy costs more than its threads gain.
_PARALLEL_FROM = 512 << 10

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


def gather(value: Value, start: int, out: memoryview, *, every_core: bool = False) -> None:
    """Fill `out` with the row-major bytes of `value` from `start`, and never copy more than that.

    `every_core` is for a caller that has no threads of its own at work.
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
            staged.copy_(box)


def scatter(target: Tensor, dtype: torch.dtype, start: int, data: memoryview) -> None:
    """Copy row-major bytes of `dtype`, from `start`, into a target of any strides, device and dtype."""
    for box, staged in _matching_parts(target, dtype, start, data):
        box.copy_(staged)


def _matching_parts(
    tensor: Tensor, dtype: torch.dtype, start: int, data: memoryview
) -> Iterator[tuple[Tensor, Tensor]]:
    tensor = tensor.detach()
    staged = torch.frombuffer(data, dtype=torch.uint8)
    if staged.data_ptr() % dtype.itemsize:  # other writers do not always align their tensors
        staged = staged.clone()
    first = start // dtype.itemsize
    if tensor.dtype == dtype and not tensor.is_conj() and not tensor.is_neg():
        dtype = INTEGERS.get(dtype.itemsize, dtype)
        tensor = tensor.view(dtype)
    staged = staged.view(dtype)
    if tensor.is_contiguous():
        tensor = tensor.view(-1)
    at = 0
    for index in _boxes(tensor.shape, first, first + len(staged)):
        box = tensor[index]
        yield box, staged[at : at + box.numel()].view(box.shape)
        at += box.numel()


def _boxes(shape: Sequence[int], start: int, stop: int) -> Iterator[_Box]:
    """Indices of the few rectangular parts that make up elements `start` to `stop`, in row-major order."""
    if not shape:
        yield ()
        return
    row = math.prod(shape[1:])
    while start < stop:
        index, within = divmod(start, row)
        if not within and (rows := (stop - start) // row):
            yield (slice(index, index + rows),)
            start += rows * row
        else:
            count = min(row - within, stop - start)
            yield from ((index, *inner) for inner in _boxes(shape[1:], within, within + count))
            start += count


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
        return tensor.to(placement.device(saved))
    if not hasattr(storage, "untyped"):
        raise TypeError(f"A map_location function must return a storage or None, not a {type(storage).__name__}.")
    storage = storage.untyped()
    return torch.empty(0, dtype=tensor.dtype, device=storage.device).set_(storage, 0, tensor.shape, tensor.stride())


def needing_pinned(devices: Iterable[torch.device]) -> torch.device | None:
    """One of `devices` whose copies are faster with pinned memory, if there is one."""
    return next((device for device in devices if device.type not in ("cpu", "meta", "mps")), None)


_idle_pinned: queue.SimpleQueue[memoryview] = queue.SimpleQueue()


@contextlib.contextmanager
def staging(devices: Iterable[torch.device], size: int) -> Iterator[Callable[[int], memoryview] | None]:
    """An allocator of pinned buffers of `size` bytes, kept from call to call. None if `devices` need none."""
    device = needing_pinned(devices)
    if device is None:
        yield None
        return
    taken: list[memoryview] = []

    def allocate(wanted: int) -> memoryview:
        try:
            taken.append(_idle_pinned.get_nowait())
        except queue.Empty:
            taken.append(pinned(size, device))
        return taken[-1][:wanted]

    try:
        yield allocate
    finally:
        for buffer in taken:
            _idle_pinned.put(buffer)


def pinned(size: int, device: torch.device) -> memoryview:
    # Pinning needs a context on the current device, which on most ranks would still be device 0.
    make_current = getattr(getattr(torch, device.type, None), "device", None)
    try:
        with make_current(device) if make_current else contextlib.nullcontext():
            return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True).numpy().data
    except RuntimeError as error:
        logger.info("Copies to and from %s will be slower, because memory cannot be pinned: %s", device, error)
        return torch.empty(size, dtype=torch.uint8, device="cpu").numpy().data

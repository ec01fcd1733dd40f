"""A backend of numbered devices, `fake:0` to `fake:7`, whose tensors hold real values.

As on a GPU, an operation in place and a non-blocking copy are only queued on the current stream. Here they run as late
as they may: when something waits for them. So a missing wait gives wrong bytes every time.

Installing it changes torch for good, so only a process of its own may do it.
"""

import contextlib
import mmap
import weakref
from collections import deque
from functools import partial

import torch
from torch.overrides import TorchFunctionMode
from torch.utils import backend_registration
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map


class Stream:
    def __init__(self, device):
        self.device, self._queue, self._done = device, deque(), 0
        backend.touched.add(device.index)

    def add(self, work):
        self._queue.append(work)

    def run_until(self, count):
        while self._done < count:
            with _disable_current_modes(), torch.no_grad():
                self._queue.popleft()()
            self._done += 1

    def record_event(self):
        return Event(self, self._done + len(self._queue))

    def synchronize(self):
        backend.called_from.add(backend.current)
        self.run_until(self.record_event().count)


class Event:
    def __init__(self, stream, count):
        self.stream, self.count = stream, count

    def synchronize(self):
        backend.called_from.add(backend.current)
        self.stream.run_until(self.count)


class Backend:
    """What `torch.fake` is."""

    Stream = Stream

    def __init__(self):
        self._streams = {}
        self.reset()

    def reset(self):
        self.count, self.current = 8, 0
        self.touched = set()
        self.called_from = set()
        """The devices that were current during a call that would make a context."""
        self.lacks = ()
        """The dtypes that it refuses, as MPS does."""
        self.random_states = {}
        self.pinned = []
        """The memory of each pinned buffer that was allocated, and the device that was current then."""
        self.cache = []
        """As torch's allocator, it keeps pinned memory that was freed. Each is the memory, and who uses it."""
        self.copies = []
        """Of each copy to or from a device: its address on the host, its stream, and whether it blocked."""

    @property
    def host_addresses(self):
        return [address for address, *_ in self.copies]

    def is_available(self):
        return True

    def is_initialized(self):
        return True

    def device_count(self):
        return self.count

    def current_device(self):
        return self.current

    def manual_seed_all(self, seed):
        pass

    def get_rng_state(self, device):
        self.touched.add(device.index)
        return torch.tensor([self.random_states.get(device.index, 0)], dtype=torch.uint8)

    def set_rng_state(self, state, device):
        self.touched.add(device.index)
        self.random_states[device.index] = state.item()

    def _is_in_bad_fork(self):
        return False

    @contextlib.contextmanager
    def device(self, device):
        before, self.current = self.current, device.index
        try:
            yield
        finally:
            self.current = before

    def current_stream(self, device):
        if device.index not in self._streams:
            self._streams[device.index] = Stream(device)
        return self._streams[device.index]

    @contextlib.contextmanager
    def stream(self, stream):
        self.called_from.add(self.current)  # torch goes back to that device's stream at the end
        before, self._streams[stream.device.index] = self.current_stream(stream.device), stream
        try:
            yield
        finally:
            self._streams[stream.device.index] = before

    def pin(self, size):
        self.called_from.add(self.current)
        slot = next((slot for slot in self.cache if len(slot[0]) == size and slot[1]() is None), None)
        if slot is None:
            self.cache.append(slot := [mmap.mmap(-1, size), None])
            start = torch.frombuffer(slot[0], dtype=torch.uint8).data_ptr()
            self.pinned.append((range(start, start + size), self.current))
        slot[1] = weakref.ref(owner := memoryview(slot[0]))
        return torch.frombuffer(owner, dtype=torch.uint8)

    def empty_host_cache(self):
        self.called_from.add(self.current)
        self.cache = [slot for slot in self.cache if slot[1]() is not None]


backend = Backend()


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, values, device):
        assert device.index < backend.count
        if values.dtype in backend.lacks:
            raise TypeError(f"This device has no {values.dtype}.")
        backend.touched.add(device.index)
        tensor = torch.Tensor._make_wrapper_subclass(
            cls, values.shape, values.stride(), values.storage_offset(), dtype=values.dtype, device=device
        )
        tensor.held = values
        return tensor

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return _dispatch(func, args, kwargs or {})


def _dispatch(func, args, kwargs):
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    source = next((t.device for t in tensors if isinstance(t, OnDevice)), None)
    device = kwargs.get("device") or source
    on_device = device is not None and device.type == "fake"
    if on_device and "device" in kwargs:
        kwargs = {**kwargs, "device": torch.device("cpu")}
    plain_args, plain_kwargs = tree_map(lambda x: x.held if isinstance(x, OnDevice) else x, (args, kwargs))
    work = partial(func, *plain_args, **plain_kwargs)
    stream = source and backend.current_stream(source)
    if stream and func._schema.name.endswith("_") and torch.Tag.inplace_view not in func.tags:
        stream.add(work)
        if func is torch.ops.aten.copy_.default and (hosts := [t for t in tensors if not isinstance(t, OnDevice)]):
            if hosts[0].dtype in backend.lacks:
                raise TypeError(f"This device has no {hosts[0].dtype}.")
            backend.copies.append((hosts[0].data_ptr(), stream, blocks := not any(args[2:])))
            if blocks:
                stream.synchronize()
        return args[0]
    if stream and not func.is_view and "empty" not in func._schema.name:
        stream.run_until(stream.record_event().count)
    result = work()
    if not on_device:
        return result
    return tree_map(lambda x: OnDevice(x, device) if isinstance(x, torch.Tensor) else x, result)


class _Factories(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return _dispatch(func, args, kwargs or {})


class _Pinning(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        return backend.pin(*args) if kwargs.get("pin_memory") else func(*args, **kwargs)


def install():
    backend_registration._setup_privateuseone_for_python_backend("fake", backend_module=backend)
    torch.accelerator.empty_host_cache = backend.empty_host_cache
    _Factories().__enter__()
    _Pinning().__enter__()

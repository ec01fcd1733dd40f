"""A backend of numbered devices, `fake:0` to `fake:7`, whose tensors hold real values.

Installing it changes torch for good, so only a process of its own may do it.
"""

import contextlib

import torch
from torch.overrides import TorchFunctionMode
from torch.utils import backend_registration
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map


class Backend:
    """What `torch.fake` is."""

    def __init__(self):
        self.reset()

    def reset(self):
        self.count, self.current = 8, 0
        self.touched = set()
        self.random_states = {}
        self.pinned = []
        """The memory of each pinned buffer, and the device that was current when it was made."""
        self.host_addresses = []
        """The host end of each copy to or from a device."""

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
        yield
        self.current = before


backend = Backend()


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, values, device):
        assert device.index < backend.count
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
    device = kwargs.get("device") or next((t.device for t in tensors if isinstance(t, OnDevice)), None)
    if func is torch.ops.aten.copy_.default and sum(isinstance(t, OnDevice) for t in tensors) == 1:
        backend.host_addresses += [t.data_ptr() for t in tensors if not isinstance(t, OnDevice)]
    on_device = device is not None and device.type == "fake"
    if on_device and "device" in kwargs:
        kwargs = {**kwargs, "device": torch.device("cpu")}
    plain_args, plain_kwargs = tree_map(lambda x: x.held if isinstance(x, OnDevice) else x, (args, kwargs))
    result = func(*plain_args, **plain_kwargs)
    if func is torch.ops.aten.copy_.default:
        return args[0]
    if not on_device:
        return result
    return tree_map(lambda x: OnDevice(x, device) if isinstance(x, torch.Tensor) else x, result)


class _Factories(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return _dispatch(func, args, kwargs or {})


class _Pinning(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        pinned = kwargs.pop("pin_memory", False)
        result = func(*args, **kwargs)
        if pinned:
            backend.pinned.append((range(result.data_ptr(), result.data_ptr() + result.nbytes), backend.current))
        return result


def install():
    backend_registration._setup_privateuseone_for_python_backend("fake", backend_module=backend)
    _Factories().__enter__()
    _Pinning().__enter__()

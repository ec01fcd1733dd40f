"""Running a model's own code and leaving no trace of it."""

import contextlib
import copy
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from safeckpt.core import generators, internals

# A frozen parameter this small may be a running statistic, which kernels write to without saying so.
_SMALL_BYTES = 1 << 20


@contextlib.contextmanager
def untouched(model: nn.Module) -> Iterator[None]:
    """The block sees copies of buffers and containers. Parameters are too large for that, so writes are undone."""
    attributes = {module: dict(vars(module)) for module in model.modules()}
    parameters = {parameter: (parameter.data, parameter.requires_grad) for parameter in model.parameters()}
    copies: dict[int, Any] = {}
    stand_ins = {
        module: {name: _stand_in(value, copies) for name, value in own.items()} for module, own in attributes.items()
    }
    held = [value for value in copies.values() if isinstance(value, generators.TYPES)]
    modes = {module: module.training for module in attributes}
    devices = {tensor.device for tensor in (*parameters, *model.buffers()) if tensor.device.type not in ("cpu", "meta")}
    modules: dict[torch.device, Any] = {device: getattr(torch, device.type) for device in devices}
    on_host, on_devices = (
        generators.states_of([*generators.GLOBALS, *held]),
        {d: m.get_rng_state(d) for d, m in modules.items()},
    )
    by_storage: dict[object, list[Tensor]] = {}
    for data, _ in parameters.values():
        by_storage.setdefault(_storage_of(data), []).append(data)
    backups = [
        (data, data.clone()) for data, trains in parameters.values() if not trains and data.nbytes <= _SMALL_BYTES
    ]
    # TorchScript keeps its buffers where they cannot be swapped.
    scripted = [module for module in attributes if isinstance(module, torch.jit.ScriptModule)]
    pinned = [(module, name, buffer) for module in scripted for name, buffer in module.named_buffers(recurse=False)]
    backups += [(buffer.data, buffer.clone()) for *_, buffer in pinned]

    def before_write(tensor: Tensor) -> None:
        backups.extend(
            (data, data.to("cpu", copy=True)) for data in by_storage.pop(_storage_of(tensor), ()) if not data.is_meta
        )

    try:
        for module, own in stand_ins.items():
            vars(module).update(own)
        with internals.watching_writes(before_write):
            yield
    finally:
        for module, own in attributes.items():
            vars(module).clear()
            vars(module).update(own)
            if module.training != modes[module]:
                module.training = modes[module]
        for data, values in reversed(backups):
            data.copy_(values)
        for module, name, buffer in pinned:
            setattr(module, name, buffer)
        for parameter, (data, trains) in parameters.items():
            if _storage_of(parameter.data) is not _storage_of(data):
                parameter.data = data
            if parameter.requires_grad != trains:
                parameter.requires_grad = trains
        generators.set_states([*generators.GLOBALS, *held], on_host)
        for device, state in on_devices.items():
            modules[device].set_rng_state(state, device)


def _storage_of(tensor: Tensor) -> object:
    return tensor.untyped_storage() if tensor.layout is torch.strided else None


def _stand_in(value: Any, copies: dict[int, Any]) -> Any:
    if id(value) in copies:
        return copies[id(value)]
    if isinstance(value, Tensor):
        is_state = not isinstance(value, nn.Parameter) and not value.requires_grad
        copies[id(value)] = value.clone() if is_state else value
    elif isinstance(value, (dict, list)) and type(value).__module__ in ("builtins", "collections"):
        duplicate = copies[id(value)] = copy.copy(value)
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            if (new := _stand_in(item, copies)) is not item:
                duplicate[key] = new
    elif type(value) is tuple:
        copies[id(value)] = tuple(_stand_in(item, copies) for item in value)
    elif isinstance(value, generators.TYPES):
        copies[id(value)] = value
    elif isinstance(value, (set, deque, np.ndarray)):
        copies[id(value)] = copy.copy(value)
    return copies.get(id(value), value)

"""Finding the modules and parameters in a run's state."""

import math
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from safeckpt.core import internals
from safeckpt.core.capture import child_path
from safeckpt.core.flat import Flat
from safeckpt.core.kinds.classes import is_stateful
from safeckpt.core.parameter_names import parameters_of
from safeckpt.core.wrappers import unwrap
from safeckpt.format.structure import joined

# Deeper down, and in longer containers, lies data.
_DEEPEST = 4
_LONGEST = 10_000


class Survey:
    def __init__(self, state: Mapping[str, Any]) -> None:
        self.modules: list[tuple[str, nn.Module]] = []
        self.parameters: list[Tensor] = []
        for key, value in state.items():
            self._visit(value, key, 0)

    def _visit(self, value: Any, path: str, depth: int) -> None:
        if isinstance(value, nn.Module):
            self.modules.append((path, value))
            self.parameters += value.parameters()
        elif isinstance(value, torch.optim.Optimizer):
            self.parameters += parameters_of(value)
        elif isinstance(value, Tensor) and (value.requires_grad or isinstance(value, nn.Parameter)):
            self.parameters.append(value)
        elif is_stateful(value):  # such as a trainer of the user's own, whose state holds its model's
            held = getattr(value, "__dict__", {}).values()
            self.parameters += [p for module in held if isinstance(module, nn.Module) for p in module.parameters()]
        elif isinstance(value, (dict, list, tuple)):
            items = value.items() if isinstance(value, dict) else enumerate(value)
            for position, (key, item) in enumerate(items if depth < _DEEPEST and len(value) <= _LONGEST else ()):
                self._visit(item, child_path(path, key, position), depth + 1)

    def buffers(self) -> dict[str, Tensor]:
        """Those that state dicts hold, by path."""
        return {
            joined(joined(path, prefix), name): buffer
            for path, model in self.modules
            for prefix, module in unwrap(model).named_modules()
            for name, buffer in internals.persistent_buffers(module).items()
            if _memory_of(buffer) is not None
        }

    def masks(self) -> list[Tensor]:
        """The parameters that hold -inf right now, as a CRF's forbidden transitions do."""
        plain = (p for p in set(self.parameters) if _memory_of(p) is not None and p.is_floating_point())
        return [p for p in plain if p.element_size() > 1 and p.detach().min() == -math.inf]


def _memory_of(value: Any) -> Hashable:
    """Where a dense tensor's values start. None for anything else."""
    if not isinstance(value, Tensor) or nn.parameter.is_lazy(value) or hasattr(value, "__tensor_flatten__"):
        return None
    if value.layout is not torch.strided or value.is_nested or value.is_meta or not value.numel():
        return None
    return (value.device, value.data_ptr()) if value.data_ptr() else None


def memories_of(tensors: Iterable[Tensor]) -> set[Hashable]:
    return set(map(_memory_of, tensors)) - {None}


def entries_in(flat: Flat, memories: set[Hashable]) -> set[int]:
    return {index for index, value in enumerate(flat.values) if _memory_of(value) in memories} if memories else set()

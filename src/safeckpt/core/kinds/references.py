"""The classes and functions that a config may name. Whoever loads it will call them, so only these are allowed."""

import functools
import sys
from typing import Any

import torch
from torch import nn

from safeckpt.core.kinds.base import Kind, Refusal
from safeckpt.core.kinds.classes import find_imported, importable_name
from safeckpt.core.kinds.registry import is_registered, is_registered_class

_BASES = (nn.Module, torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler)
_FUNCTIONAL = "torch.nn.functional"


@functools.cache
def _functions() -> dict[int, str]:
    """By id. What that module has only imported for its own use, such as `handle_torch_function`, is left out."""
    return {
        id(function): name
        for name, function in vars(sys.modules[_FUNCTIONAL]).items()
        if callable(function) and not isinstance(function, type) and not name.startswith("_")
        if getattr(function, "__module__", None) in (_FUNCTIONAL, "torch", "torch._C._nn")
    }


def _is_allowed(value: object) -> bool:
    if isinstance(value, type):
        return issubclass(value, _BASES) or is_registered_class(value)
    return id(value) in _functions()


def _split(value: Any) -> tuple[str]:
    return (importable_name(value) if isinstance(value, type) else f"{_FUNCTIONAL}:{_functions()[id(value)]}",)


def _join(name: str) -> Any:
    if not _is_allowed(found := find_imported(name)):
        raise Refusal(
            f"it needs {name}. A file can name only a class of module, optimizer or scheduler, a registered class, or "
            f"a function of {_FUNCTIONAL}, and cannot import it. Import or register it before loading"
        )
    return found


def _may_be_partial(function: object) -> bool:
    return _is_allowed(function) or is_registered(function)


def _join_partial(function: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> functools.partial[Any]:
    if not _may_be_partial(function):
        raise ValueError("its function is not one that a file can name")
    return functools.partial(function, *arguments, **keywords)


_REFERENCE = Kind("reference", (), _split, _join, (str,))
_PARTIAL = Kind("partial", (), lambda f: (f.func, f.args, dict(f.keywords)), _join_partial, (object, tuple, dict))
KINDS = (_REFERENCE, _PARTIAL)


def kind_of(value: object) -> Kind | None:
    if type(value) is functools.partial:
        return _PARTIAL if _may_be_partial(value.func) and not vars(value) else None
    return _REFERENCE if _is_allowed(value) else None

"""Seeing through DataParallel, DDP, torch.compile, activation checkpointing, FSDP and DeepSpeed."""

from collections import OrderedDict
from collections.abc import Callable, Collection, Mapping
from typing import Any

from torch import nn

from safeckpt.core import internals
from safeckpt.errors import UnsupportedValueError
from safeckpt.format.keys import WRAPPER_NAMES


def _wrapped_name(module: nn.Module) -> str | None:
    """The name of the child that `module` wraps, if it is a wrapper."""
    children = internals.children(module)
    for (home, cls), name in internals.WRAPPERS.items():
        if name in children and internals.is_instance(module, home, cls):
            return name
    return None


def _child(module: nn.Module, name: str) -> nn.Module:
    child = internals.children(module)[name]
    assert child is not None
    return child


def unwrap(model: nn.Module) -> nn.Module:
    """The model without its wrappers, which are told by type.

    The caller's objects are not changed. So where a wrapper sits below the top, such as around one
    layer, the modules above it are shallow copies: they share the original parameters and buffers.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"unwrap takes a torch.nn.Module, not a {type(model).__name__}.")
    return _unwrap(model, {})


def innermost(module: nn.Module) -> nn.Module:
    """Without the wrappers around it. Those further in stay."""
    while name := _wrapped_name(module):
        module = _child(module, name)
    return module


def _unwrap(module: nn.Module, done: dict[int, nn.Module]) -> nn.Module:
    module = innermost(module)
    if id(module) not in done:
        done[id(module)] = module
        children = internals.children(module)
        plain = {name: child if child is None else _unwrap(child, done) for name, child in children.items()}
        if any(plain[name] is not child for name, child in children.items()):
            done[id(module)] = internals.with_children(module, plain)
    return done[id(module)]


def peel(module: nn.Module) -> nn.Module:
    """Remove outer wrappers that add nothing to the state."""
    while name := _wrapped_name(module):
        if len(internals.children(module)) > 1 or internals.own_tensors(module):
            break
        module = _child(module, name)
    return module


def plain_key(root: nn.Module, key: str) -> str:
    """A key of `root`'s state dict, as the unwrapped model would have it."""
    module: nn.Module | None = root
    kept = []
    for part in key.split("."):
        while module is not None and (name := _wrapped_name(module)):
            if part in internals.children(module) or part in internals.own_tensors(module):
                break
            module = _child(module, name)  # this wrapper leaves its own name out of keys
        if module is None or part != _wrapped_name(module):
            kept.append(part)
        module = None if module is None else internals.children(module).get(part)
    return ".".join(kept)


def plain_state_dict(module: nn.Module) -> Any:
    """The state dict that the unwrapped model would have."""
    module = peel(module)
    if not any(map(_wrapped_name, module.modules())):
        return module.state_dict()
    return renamed(module.state_dict(), lambda key: plain_key(module, key))


def renamed(state: Mapping[str, Any], rename: Callable[[str], str]) -> OrderedDict[str, Any]:
    """A state dict under other keys, with its record of module versions."""
    result: OrderedDict[str, Any] = OrderedDict()
    for key, value in state.items():
        new = rename(key)
        if new in result:
            other_key = next(other for other in state if rename(other) == new)
            raise UnsupportedValueError(
                f"{other_key!r} and {key!r} are both {new!r} once wrappers are removed. Rename or drop one."
            )
        result[new] = value
    if (versions := internals.module_versions(state)) is not None:
        # A wrapper and its child get one name. The child comes later, and its version is the one that counts.
        internals.set_module_versions(result, OrderedDict((rename(k), v) for k, v in versions.items()))
    return result


def prefix_stripper(keys: Collection[str]) -> Callable[[str], str]:
    """Strips wrapper names where there is no live model to ask. `module` goes only if it leads every key."""

    def parts(key: str) -> list[str]:
        return [part for part in key.split(".") if part not in WRAPPER_NAMES]

    def leading(key: str) -> int:
        *path, _ = parts(key) or [""]
        return next((depth for depth, part in enumerate(path) if part != "module"), len(path))

    depth = min(map(leading, keys), default=0)
    return lambda key: ".".join(parts(key)[depth:])

"""Undoing what torch's `Optimizer.load_state_dict` does to state: it casts tensors to their parameter's dtype, which
rounds fp32 moments of bf16 weights and turns masks into floats, and it garbles strings."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from safeckpt.core.comparison import picture, same


def held_back(state: Any, is_held: Callable[[Tensor], bool]) -> Any:
    """One parameter's state, with empty tensors in the place of some, of which torch would make cast copies."""
    if type(state) is not dict:
        return state
    return {
        key: value.new_empty(0) if type(value) is Tensor and key != "step" and is_held(value) else value
        for key, value in state.items()
    }


def put_back(loaded: Any, given: Any, wanted: Callable[[Tensor, Tensor], bool]) -> Any:
    """`loaded`, with the strings of `given`, and with those of its tensors that are `wanted` in the place of a cast."""
    if isinstance(given, str) and isinstance(loaded, str):
        return given if loaded.startswith("<generator object") else loaded
    if isinstance(given, Tensor) and isinstance(loaded, Tensor):
        return given.to(loaded.device) if given.dtype != loaded.dtype and wanted(given, loaded) else loaded
    if isinstance(given, dict) and isinstance(loaded, dict):
        for key in given.keys() & loaded.keys() - {"step"}:
            loaded[key] = put_back(loaded[key], given[key], wanted)
    elif type(given) is type(loaded) in (list, tuple) and len(given) == len(loaded):
        items = [put_back(*pair, wanted) for pair in zip(loaded, given, strict=True)]
        if isinstance(loaded, tuple):
            return tuple(items)
        loaded[:] = items
    return loaded


def is_lossy_cast(given: Tensor, loaded: Tensor) -> bool:
    return same(picture(given), picture(loaded)) and not same(picture(loaded), picture(given))

"""Trying a load on a copy, where the target's own code may rename keys, resize buffers or upgrade old versions."""

import copy
import functools
import inspect
import math
import types
from collections import OrderedDict
from collections.abc import Mapping
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from safeckpt.core import containers, internals, loader_code
from safeckpt.core.comparison import picture, same
from safeckpt.core.parallel import dtensors
from safeckpt.core.tensors.sharded import Sharded
from safeckpt.format.structure import parents
from safeckpt.runtime.log import logger

_SMALL_BYTES = 16 << 20
_SMALL_COUNT = 50_000
_LAZY = (nn.UninitializedParameter, nn.UninitializedBuffer)


def hooked_modules(model: nn.Module) -> tuple[dict[str, nn.Module], dict[str, nn.Module]]:
    """By name: the modules whose code sees a state before it is loaded, and those with any hook at all."""
    before, hooked = {}, {}
    for name, module in model.named_modules(remove_duplicate=False):
        earlier, later = internals.has_load_hooks(module)
        if earlier or (not name and getattr(module.load_state_dict, "__func__", None) is not nn.Module.load_state_dict):
            before[name] = module
        if later or name in before:
            hooked[name] = module
    return before, hooked


def outermost(modules: Mapping[str, nn.Module], key: str) -> str | None:
    """The name of the outermost of `modules` that `key` lies in."""
    return next((prefix for prefix in ("", *parents(key)) if prefix in modules), None) if modules else None


def small_copy(value: Any) -> Any:
    """A deep copy to try a load on. None unless that is cheap, tells the truth, and can touch nothing live."""
    held = list(islice(containers.reachable_from(value), _SMALL_COUNT))
    arrays = [each for each in held if isinstance(each, (Tensor, np.ndarray)) and not isinstance(each, _LAZY)]
    if len(held) == _SMALL_COUNT or sum(math.prod(each.shape) * each.itemsize for each in arrays) > _SMALL_BYTES:
        return None
    if any(map(_spoils_a_copy, held)) or not loader_code.is_self_contained(held):
        return None
    try:
        made = copy.deepcopy(value)
        return made if same(picture(made.state_dict()), picture(value.state_dict())) else None
    except Exception as error:  # as for a lock or an open file
        logger.debug("A %s cannot be copied, so its loading is not tried out: %r", type(value).__name__, error)
        return None


def _spoils_a_copy(value: Any) -> bool:
    is_torchs = str(getattr(value, "__module__", "")).startswith("torch.")
    # A copy shares its callbacks with the original. One of an optimizer has only the attributes that torch's own have.
    if isinstance(value, (types.FunctionType, functools.partial, torch.optim.Optimizer)):
        return not is_torchs
    return isinstance(value, DataLoader) or dtensors.is_distributed(value) or hasattr(type(value), "__del__")


def as_state_dict(values: Mapping[str, Any], versions: Mapping[str, Any] | None) -> OrderedDict[str, Any]:
    state = OrderedDict(values)
    if versions is not None:
        internals.set_module_versions(state, copy.deepcopy(versions))
    return state


def load_leniently(module: nn.Module, state: Mapping[str, Any]) -> tuple[list[str], list[str]]:
    """The missing and the unexpected keys. A model's own `load_state_dict` may report neither."""
    parameters = inspect.signature(module.load_state_dict).parameters.values()
    lenient = any(parameter.name == "strict" or parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
    result = module.load_state_dict(state, strict=False) if lenient else module.load_state_dict(state)
    return list(getattr(result, "missing_keys", ())), list(getattr(result, "unexpected_keys", ()))


def try_on_copy(
    module: nn.Module, name: str, values: Mapping[str, Any], versions: Mapping[str, Any] | None
) -> tuple[list[str], list[str]]:
    """Load into a copy on the CPU, to learn what the module's code makes of keys that do not match.

    All names are relative to the model in which `module` is called `name`.
    """
    prefix = f"{name}." if name else ""
    copies: dict[int, Any] = {}
    for inner in module.modules():
        for value in (*internals.own_tensors(inner).values(), *vars(inner).values()):
            if isinstance(value, Tensor) and not nn.parameter.is_lazy(value):
                is_placeholder = value.is_meta or isinstance(value, Sharded)
                data = (
                    torch.zeros(value.shape, dtype=value.dtype, device="cpu")
                    if is_placeholder
                    else value.detach().to("cpu", copy=True)
                )
                copies[id(value)] = nn.Parameter(data, value.requires_grad) if isinstance(value, nn.Parameter) else data
    if versions is not None:
        versions = {
            (key + ".").removeprefix(prefix)[:-1]: v
            for key, v in versions.items()
            if (key + ".").startswith(prefix) or not name
        }
    state = as_state_dict({key.removeprefix(prefix): value for key, value in values.items()}, versions)
    missing, unexpected = load_leniently(copy.deepcopy(module, copies), state)
    return [prefix + key for key in missing], [prefix + key for key in unexpected]

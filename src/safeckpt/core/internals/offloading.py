"""The weights that Accelerate keeps in host memory or on a disk, while the model has meta tensors in their place."""

import math
import os
import sys
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from safeckpt.core import internals
from safeckpt.core.internals import quantized

PREFIXED = ("accelerate.utils.offload", "PrefixedDataset")
LOADER = ("accelerate.utils.offload", "OffloadedWeightsLoader")
_OPENER = "_safeckpt_writable"


def _offloading_hooks(hook: Any) -> Iterator[Any]:
    for inner in getattr(hook, "hooks", ()):
        yield from _offloading_hooks(inner)
    if getattr(hook, "offload", False) is True and getattr(hook, "weights_map", None) is not None:
        yield hook


def offloaded(root: nn.Module) -> Iterator[tuple[nn.Module, str, Any, str]]:
    """Each offloaded tensor's module and name, and the mapping and the key that its values are under."""
    for module in root.modules() if "accelerate.hooks" in sys.modules else ():
        for hook in _offloading_hooks(vars(module)["_hf_hook"]) if "_hf_hook" in vars(module) else ():
            weights, prefix = hook.weights_map, ""
            while internals.is_instance(weights, *PREFIXED):
                weights, prefix = weights.dataset, weights.prefix + prefix
            for path, owner in module.named_modules() if hook.place_submodules else [("", module)]:
                for name, tensor in internals.own_tensors(owner).items():
                    if tensor.is_meta:
                        yield owner, name, weights, prefix + ".".join(filter(None, (path, name)))


def stored_tensors(root: nn.Module) -> dict[nn.Module, dict[str, Tensor]]:
    """By module and name. Those on a disk are mapped, and not read."""
    found: dict[nn.Module, dict[str, Tensor]] = defaultdict(dict)
    for owner, name, weights, key in offloaded(root):
        meta = internals.own_tensors(owner)[name]
        if quantized.can_be_packed(meta):  # its scales are not with it, so it stays a tensor without values
            continue
        is_on_disk = internals.is_instance(weights, *LOADER) and key not in weights.state_dict
        tensor = _mapped(weights, key, shared=False) if is_on_disk else weights[key].detach()
        found[owner][name] = tensor = (
            nn.Parameter(tensor, meta.requires_grad) if isinstance(meta, nn.Parameter) else tensor
        )
        setattr(tensor, _OPENER, partial(_writable, weights, key) if is_on_disk else None)
    return dict(found)


def is_stored(tensor: Tensor) -> bool:
    return hasattr(tensor, _OPENER)


def open_for_writing(tensor: Tensor) -> None:
    """From now on, what is written to it is what the model will run on."""
    if (writable := getattr(tensor, _OPENER, None)) is not None:
        tensor.data = writable()
        setattr(tensor, _OPENER, None)


def _mapped(loader: Any, key: str, *, shared: bool) -> Tensor:
    info = loader.index[key]
    if info.get("safetensors_file") is not None:
        from safetensors import safe_open

        with safe_open(info["safetensors_file"], framework="pt") as file:
            tensor: Tensor = file.get_tensor(info.get("weight_name", key))
        return tensor.to(getattr(torch, info["dtype"])) if "dtype" in info else tensor
    path, dtype = os.path.join(loader.save_folder, f"{key}.dat"), getattr(torch, info["dtype"])
    return torch.from_file(path, shared, math.prod(info["shape"]), dtype=dtype, device="cpu").view(info["shape"])


def _writable(loader: Any, key: str) -> Tensor:
    if key in loader.state_dict:
        held: Tensor = loader.state_dict[key]
        return held
    # from_pretrained leaves weights in the files that they came from, and those are not ours to change.
    if loader.index[key].get("safetensors_file") is not None:
        tensor = _mapped(loader, key, shared=False)
        if loader.save_folder is None:
            loader.state_dict[key] = tensor = tensor.clone()
            return tensor
        from accelerate.utils import offload_weight

        os.makedirs(loader.save_folder, exist_ok=True)
        offload_weight(tensor, key, loader.save_folder, loader.index)
    return _mapped(loader, key, shared=True)

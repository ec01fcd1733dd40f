"""What bitsandbytes keeps beside a 4-bit or 8-bit weight, and the optimizers whose state is quantized."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from safeckpt.core import internals

FOUR_BIT = ("bitsandbytes.nn.modules", "Params4bit")
EIGHT_BIT = ("bitsandbytes.nn.modules", "Int8Params")
QUANT_STATE = ("bitsandbytes.functional", "QuantState")
BITSANDBYTES_OPTIMIZER = ("bitsandbytes.optim.optimizer", "Optimizer8bit")
TORCHAO_OPTIMIZER = ("torchao.optim.adam", "_AdamBase")

ROW_SCALES, _FORMAT = "SCB", "weight_format"
_SMALLEST_IN_TORCHAO = 4096


def can_be_packed(tensor: object) -> bool:
    if type(tensor) in (Tensor, nn.Parameter):
        return False
    is_eight_bit = internals.is_instance(tensor, *EIGHT_BIT) and not getattr(tensor, "has_fp16_weights", False)
    return is_eight_bit or internals.is_instance(tensor, *FOUR_BIT)


def is_packed(tensor: Any) -> bool:
    """Whether its elements are codes that mean nothing without their scales, whatever its dtype."""
    return can_be_packed(tensor) and (getattr(tensor, "bnb_quantized", False) or tensor.dtype is torch.int8)


def owner_of_scale(key: str) -> tuple[str, str] | None:
    """For the key of a scale in a state dict: that of its weight, and its own name."""
    module, _, last = key.rpartition(".")
    if last in (ROW_SCALES, _FORMAT):
        return f"{module}.weight".removeprefix("."), last
    start, found, rest = f".{key}".rpartition(".weight.")
    return (f"{start}.weight"[1:], rest) if found else None


def packed_among(keys: Sequence[str]) -> set[str]:
    """The keys of packed weights and of their scales, which no cast may touch."""
    scales = {key: owner for key in keys if (owner := owner_of_scale(key)) is not None}
    packed = {weight for weight, name in scales.values() if name in (ROW_SCALES, "absmax")}
    return packed | {key for key, (weight, _) in scales.items() if weight in packed}


def takes(weight: Any, scales: Mapping[str, Any]) -> bool:
    """Whether these are scales of the weight's own kind."""
    return ROW_SCALES in scales if internals.is_instance(weight, *EIGHT_BIT) else "absmax" in scales


def unpacked_shape(weight: Any) -> tuple[int, ...]:
    state = getattr(weight, "quant_state", None)
    return tuple(weight.shape if state is None else state.shape)


def shape_behind(packed_shape: Sequence[int], scales: Mapping[str, Any]) -> tuple[int, ...]:
    """That of the weight which was saved with these scales."""
    if ROW_SCALES in scales:
        if int(scales.get(_FORMAT, 0)) or scales[ROW_SCALES].shape != tuple(packed_shape[:1]):
            raise ValueError("its rows are not laid out as its scales are")
        return tuple(packed_shape)
    return tuple(internals.imported(*QUANT_STATE).from_dict(dict(scales), "cpu").shape)


def adopt(module: Any, weight: Any, scales: Mapping[str, Any]) -> None:
    """Give the weight, which has its packed values, the scales that go with them.

    The 4-bit layers' own loader takes no scales, and the 8-bit layers' takes none after a forward pass.
    """
    if ROW_SCALES in scales:
        weight.CB, weight.SCB = weight.data, scales[ROW_SCALES].to(weight.device)
        if hasattr(module, "state"):  # the next forward pass moves them there
            module.state.CB = module.state.SCB = None
        return
    made = type(weight).from_prequantized(weight.data, dict(scales), device=weight.device, module=weight.module)
    vars(weight).update(vars(made))
    module.quant_state, module.quant_storage = weight.quant_state, weight.dtype


def will_quantize_state(optimizer: Any, parameters: Sequence[Tensor]) -> bool:
    """Both libraries keep plain state for small parameters."""
    if internals.is_instance(optimizer, *BITSANDBYTES_OPTIMIZER):
        settings = optimizer.args
        return settings.optim_bits == 8 and any(each.numel() >= settings.min_8bit_size for each in parameters)
    if internals.is_instance(optimizer, *TORCHAO_OPTIMIZER):
        sizes = (each.numel() for each in parameters)
        return any(size >= _SMALLEST_IN_TORCHAO and not size % optimizer.block_size for size in sizes)
    return False

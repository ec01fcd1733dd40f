"""Telling whether values fit another dtype."""

import functools
import math

import torch
from torch import Tensor


@functools.cache
def _range_of(dtype: torch.dtype) -> tuple[float, float] | None:
    """The bounds, both excluded, of what is rounded to a finite value of its own."""
    if dtype is torch.bool:
        return None
    if not dtype.is_floating_point and not dtype.is_complex:
        return torch.iinfo(dtype).min - 1, torch.iinfo(dtype).max + 1
    info = torch.finfo(dtype)
    limit = info.max + info.eps * 2.0 ** (math.frexp(info.max)[1] - 2)
    return -limit, limit


def may_overflow(source: torch.dtype, target: torch.dtype) -> bool:
    if source == target or (wide := _range_of(source)) is None or (narrow := _range_of(target)) is None:
        return False
    return wide[0] < narrow[0] or wide[1] > narrow[1]


def overflows(values: Tensor, dtype: torch.dtype, had: Tensor | None = None) -> bool:
    """Whether a finite value would become infinite, saturate or wrap around. It may copy `values`.

    Where the target `had` -inf already, a very negative value is a mask, which the model's own cast has made that.
    """
    if not values.numel() or not may_overflow(values.dtype, dtype):
        return False
    if had is not None and had.is_floating_point() and values.is_floating_point():
        is_mask = (had.to(values.device, torch.float32) == -math.inf) & (values.float() < 0)
        values = values.double().masked_fill(is_mask, 0)
    low, high = _range_of(dtype) or (-math.inf, math.inf)
    values = torch.view_as_real(values.resolve_conj()) if values.is_complex() else values
    if not values.dtype.is_signed or (values.is_floating_point() and values.element_size() == 1):
        values = values.double()  # these have few kernels of their own
    least, greatest = (each.item() for each in torch.aminmax(values))
    if not math.isfinite(least) or not math.isfinite(greatest):
        least, greatest = (each.item() for each in torch.aminmax(values.nan_to_num(0, 0, 0)))
    return bool(least <= low or greatest >= high)

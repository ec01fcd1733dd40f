"""Giving memory to tensors on the meta device."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from safeckpt.core import internals
from safeckpt.format.strides import is_dense
from safeckpt.restore.fit import Ties
from safeckpt.tensorio.read.materialize import new_tensor


def materialize(
    tensors: Mapping[str, Tensor], ties: Ties, device_of: Callable[[str], torch.device], initial: Mapping[str, Tensor]
) -> None:
    """The tensors stay the same objects, so that optimizers hold. Those not in `initial` are left unset."""
    homes: dict[str, Tensor] = {}
    for name, tensor in tensors.items():
        if ties.home(name) not in homes:
            home = tensors[ties.home(name)]
            strides = home.stride() if is_dense(home.shape, home.stride()) else None
            homes[ties.home(name)] = new_tensor(home.shape, strides, home.dtype, device_of(name))
        if tensor.is_meta:  # one that has several names is done under the first
            _swap_in(tensor, ties.within(homes[ties.home(name)], name))
        if name in initial:
            tensor.detach().copy_(initial[name])


def _swap_in(tensor: Tensor, data: Tensor) -> None:
    data.requires_grad = tensor.requires_grad
    internals.swap_contents(tensor, data)

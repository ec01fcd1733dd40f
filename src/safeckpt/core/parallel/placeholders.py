"""Refusing state that looks like weights but holds none of them, or only one rank's part."""

import gc
import sys
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from safeckpt.core import internals
from safeckpt.core.kinds.base import Refusal, saving_at
from safeckpt.core.parallel.wrappers import plain_key
from safeckpt.errors import UnsupportedValueError, some_of
from safeckpt.format.keys import WEIGHT
from safeckpt.format.limits import MAX_DIMENSIONS
from safeckpt.format.structure import joined

_ZERO3 = (
    "an empty placeholder, as DeepSpeed ZeRO-3 and the older FSDP leave where other ranks have the values. Pass the "
    "model or its engine in place of its state dict, on every rank"
)


def check_whole(tensor: Tensor) -> None:
    """Refuse a tensor, of any type, that does not hold all of its values in this process."""
    if nn.parameter.is_lazy(tensor):
        raise Refusal("it is a lazy parameter with no values yet. Run one forward pass first")
    if internals.is_zero3_placeholder(tensor):
        raise Refusal(f"it is {_ZERO3}")
    if internals.is_localized_dtensor(tensor):
        raise Refusal(
            "it is one rank's part of a weight, as DDP leaves them around tensor parallelism. Use fully_shard with a "
            "2-D mesh in the place of DDP"
        )
    if internals.is_fsdp_piece(tensor):
        raise Refusal("it is one rank's part of an FSDP model. Pass the outermost FSDP wrapper, on every rank")
    if internals.is_instance(tensor, *internals.FAKE_TENSOR):
        raise Refusal("it is a FakeTensor, which has no values. Save outside FakeTensorMode")
    check_has_values(tensor)


def check_has_values(tensor: Tensor) -> None:
    """The part of `check_whole` that a plain tensor without attributes needs."""
    if tensor.is_meta:
        raise Refusal(
            "it is on the meta device, so it has no values. Load or initialize the weights first; if they "
            "are offloaded, bring them back to a real device"
        )
    if tensor.dim() > MAX_DIMENSIONS:
        raise Refusal(f"it has more than {MAX_DIMENSIONS} dimensions. Reshape it")


def check_module(module: nn.Module, path: str) -> None:
    """Refuse what a module's parameters show and its state dict would hide."""
    for prefix, inner in module.named_modules():
        for name, tensor in internals.own_tensors(inner).items():
            if (
                internals.is_fsdp_piece(tensor)
                or internals.is_localized_dtensor(tensor)
                or nn.parameter.is_lazy(tensor)
            ):
                with saving_at(joined(path, plain_key(module, joined(prefix, name)))):
                    check_whole(tensor)


def may_be_placeholder(tensor: Tensor) -> bool:
    return tensor.shape == (0,) and tensor.is_floating_point()


def check_placeholders(suspects: Sequence[tuple[str, Tensor]]) -> None:
    """Tell ZeRO-3's placeholders from tensors that are really empty, in a dict with no model beside it.

    A state dict drops DeepSpeed's marks but shares storage with the parameters, so the live parameter
    decides where there is one. Otherwise the name does: no layer has a `weight` of shape (0,).
    """
    if "deepspeed" not in sys.modules:
        suspects = [(name, tensor) for name, tensor in suspects if WEIGHT.search(name)]
    if not suspects:
        return
    owners = _empty_parameters()
    refused = []
    for name, tensor in suspects:
        owner = owners.get(tensor.untyped_storage())
        if WEIGHT.search(name) if owner is None else internals.is_zero3_placeholder(owner):
            refused.append(name)
    if refused:
        raise UnsupportedValueError(
            f"Cannot save {some_of(refused)}: each is {_ZERO3}.",
            advice="A weight that is really empty saves as part of its live model.",
            key=refused[0],
        )


def _empty_parameters() -> dict[torch.UntypedStorage, Tensor]:
    plain = (value for value in gc.get_objects() if type(value) is nn.Parameter)
    return {p.untyped_storage(): p for p in plain if p.layout is torch.strided and not p.numel()}

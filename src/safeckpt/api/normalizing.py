"""`normalize` and `make_contiguous`: fixing layout and sharing for other tools."""

import warnings
from collections import defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, nn

from safeckpt.core import internals
from safeckpt.core.capture import state_of, with_stand_ins
from safeckpt.core.kinds import tensors
from safeckpt.core.kinds.base import Refusal
from safeckpt.core.parallel.placeholders import check_placeholders, check_whole, may_be_placeholder
from safeckpt.core.parallel.wrappers import prefix_stripper, renamed, unwrap
from safeckpt.core.sharing import overlap, storage_key, view_key
from safeckpt.distributed.gathering import whole_state
from safeckpt.distributed.rank_groups import DEFAULT_TIMEOUT, index_if_distributed, joined_ranks, on_each
from safeckpt.errors import some_of


@dataclass(frozen=True)
class Normalized:
    tensors: dict[str, Tensor]
    """Contiguous and detached, each alone in its storage. One that already was so is not copied."""
    aliases: dict[str, str]
    """Each tied name, and the first name of the same tensor."""


def normalize(
    model_or_state_dict: nn.Module | Mapping[str, Tensor],
    *,
    dedupe: bool = True,
    timeout: float | timedelta = DEFAULT_TIMEOUT,
) -> Normalized:
    """Weights that any tool can take: no wrapper prefixes, no shared memory, nothing non-contiguous.

    With `dedupe`, a tied tensor appears under its first name only; without, each name gets a copy.
    The argument is not changed. If it is sharded, every rank must make this call within `timeout`, and gets all
    the weights on the CPU.
    """
    result = Normalized({}, {})
    first_names: dict[Hashable, str] = {}
    used: set[Hashable] = set()
    for name, (tensor, storage) in _weights(model_or_state_dict, timeout).items():
        first = name if storage is None else first_names.setdefault((storage, view_key(tensor)), name)
        if first != name:
            result.aliases[name] = first
        if first == name or not dedupe:
            copied = storage is not None and (storage in used or not _fills_its_storage(tensor))
            result.tensors[name] = tensor.clone(memory_format=torch.contiguous_format) if copied else tensor
            used.add(None if copied else storage)
    return result


def _state(source: Any) -> dict[str, Any]:
    if isinstance(source, nn.Module):
        return dict(state_of(source))
    if not isinstance(source, Mapping) or not all(isinstance(key, str) for key in source):
        raise TypeError(f"normalize takes a module or a dict with string keys, not this {type(source).__name__}.")
    return with_stand_ins(renamed(source, prefix_stripper(source)), "")


def _weights(source: Any, timeout: float | timedelta) -> dict[str, tuple[Tensor, Hashable]]:
    """Each tensor, detached, and its storage if it is a plain tensor."""
    state_index, call = index_if_distributed(source), "normalize() of sharded weights"
    with joined_ranks(is_collective := state_index.is_partitioned(), timeout, call) as ranks:
        state = on_each(ranks, call, lambda: _state(source))
        if is_collective:
            state = whole_state(state, state_index, ranks, call, everywhere=True)
    weights = {}
    for name, value in state.items():
        try:
            if not isinstance(value, Tensor):
                raise Refusal(f"normalize takes only tensors, and it is a {type(value).__name__}. Use safeckpt.save")
            check_whole(value)
            tensor = value.detach()
            weights[name] = tensor, storage_key(tensor) if tensors.is_plain(tensor) else None
        except Refusal as refusal:
            raise refusal.at(name) from None
    if not isinstance(source, nn.Module):
        check_placeholders([(name, t) for name, (t, _) in weights.items() if may_be_placeholder(t)])
    return weights


def _fills_its_storage(tensor: Tensor) -> bool:
    plain = tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()
    return plain and tensor.nbytes == tensor.untyped_storage().nbytes()


def make_contiguous(model: nn.Module) -> list[str]:
    """Make the model's parameters and buffers contiguous, in place, and return the names that changed.

    Parameters keep their identity and their ties. A tensor that is a different view of another's
    values, such as its transpose, cannot stay tied and become contiguous: it is left alone, with a
    warning. Call this before the optimizer's first step, which lays out its state like the parameters.
    """
    # By storage, then by way of looking at it.
    storages: dict[Hashable, dict[Hashable, dict[str, Tensor]]] = defaultdict(lambda: defaultdict(dict))
    order = []
    for prefix, module in unwrap(model).named_modules(remove_duplicate=False):
        for key, tensor in internals.own_tensors(module).items():
            if not nn.parameter.is_lazy(tensor) and not tensor.is_meta and tensors.is_plain(tensor.detach()):
                order.append(name := f"{prefix}.{key}" if prefix else key)
                storages[tensor.device, tensor.untyped_storage().data_ptr()][view_key(tensor)][name] = tensor
    changed: set[str] = set()
    stuck: list[str] = []
    for views in storages.values():
        originals = [next(iter(tied.values())).detach() for tied in views.values()]
        for tied, original in zip(views.values(), originals, strict=True):
            if original.is_contiguous():
                continue
            if any(other is not original and overlap(original, other) for other in originals):
                stuck += tied
                continue
            packed = original.contiguous()
            for tensor in tied.values():
                tensor.data = packed
                if tensor.is_leaf and tensor.grad is not None and tensor.grad.layout is torch.strided:
                    tensor.grad = tensor.grad.contiguous()
            changed.update(tied)
    if stuck:
        warnings.warn(
            f"make_contiguous left {some_of(stuck)} as it was: it is a view of other weights, and a contiguous "
            "copy would no longer follow them. Take the view in forward() instead.",
            stacklevel=2,
        )
    return [name for name in order if name in changed]

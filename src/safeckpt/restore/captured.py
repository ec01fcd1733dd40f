"""An optimizer's step that a CUDA graph has captured goes on using the addresses that it had then."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from safeckpt.core.parallel.optimizers import bare


def _places(optimizer: Any) -> dict[tuple[int, int, str], dict[str, Any]]:
    """By group, parameter and key, the dicts that hold the tensors which torch's own load replaces."""
    places: dict[tuple[int, int, str], dict[str, Any]] = {}
    for number, group in enumerate(getattr(optimizer, "param_groups", ())):
        if group.get("capturable"):
            places |= {(number, -1, key): group for key, value in group.items() if type(value) is Tensor}
            states = enumerate(optimizer.state.get(parameter, {}) for parameter in group["params"])
            places |= {(number, n, "step"): state for n, state in states if type(state.get("step")) is Tensor}
    return places


@contextlib.contextmanager
def keeping_captured_tensors(optimizer: Any) -> Iterator[None]:
    """Around a load. A capturable optimizer's step counts, and settings such as a tensor `lr`, are filled in place."""
    before = {place: holder[place[2]] for place, holder in _places(bare(optimizer)).items()}
    yield
    uses: dict[Tensor, list[tuple[dict[str, Any], str]]] = defaultdict(list)
    for place, holder in _places(bare(optimizer)).items() if before else ():
        if place in before:
            uses[before[place]].append((holder, place[2]))
    for old, holders in uses.items():
        first, *others = (holder[key].to(old.device) for holder, key in holders)
        # Groups that share one learning rate may have been saved with different ones.
        if (first.dtype, first.shape) == (old.dtype, old.shape) and all(torch.equal(first, each) for each in others):
            old.detach().copy_(first)
            for holder, key in holders:
                holder[key] = old

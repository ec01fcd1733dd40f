"""The weighted mean of several checkpoints' weights, computed as it is written."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from safeckpt.conversion.extract import CASTABLE
from safeckpt.conversion.weights import Stored, Weights
from safeckpt.core.computed import Computed, values_of
from safeckpt.core.internals import quantized
from safeckpt.errors import MismatchError, UnsupportedValueError, some_of
from safeckpt.format.deferred import Deferred
from safeckpt.tensorio.read.materialize import build

_QUANTIZED = re.compile(r"(^|[._])q?weight(_packed)?$|_blocks$")
_WIDE = dict.fromkeys(CASTABLE, torch.float64) | dict.fromkeys(("complex64", "complex128"), torch.complex128)
_MOST_LISTED = 10


@dataclass(eq=False)
class _Mean(Computed):
    terms: list[tuple[float, Stored]]
    dtype: str

    def __post_init__(self) -> None:
        self.shape, self.device = self.terms[0][1].shape, "cpu"

    def values(self, first: int, count: int) -> Tensor:
        total = torch.zeros(count, dtype=_WIDE[self.dtype], device="cpu")
        for weight, tensor in self.terms:
            total.add_(values_of(tensor, first, count), alpha=weight)
        return total.div_(sum(weight for weight, _ in self.terms))


def mean_of(sources: Sequence[Weights], weights: Sequence[float], dtype: str | None) -> dict[str, Any]:
    """A state dict of deferred tensors. What is no floating-point tensor comes from the last."""
    tensors, last = _with_same_ties(sources), sources[-1]
    _check_alike(sources, tensors, any_dtype=dtype is not None)
    _refuse_quantized(last)
    made: dict[Stored, Deferred] = {}
    for name, tensor in tensors[-1].items():
        if tensor.dtype in _WIDE and tensor not in made:
            # An infinite value times a weight of zero would be NaN.
            terms = [(weight, each[name]) for weight, each in zip(weights, tensors, strict=True) if weight]
            is_cast = dtype is not None and tensor.dtype in CASTABLE and tensor.dtype != dtype
            made[tensor] = _Mean(terms, "float64" if is_cast else tensor.dtype)
    structure = last.checkpoint.structure
    others = {name: node for name, node in last.others.items() if name.endswith("_extra_state")}
    nested = [name for name, node in last.others.items() if name not in others and structure.entries_under([node])]
    if nested and last.subtree.path:  # at the top they are other entries, such as the optimizer
        advice = "Pass entry= with the path of one state dict."
        raise MismatchError(f"it has more tensors within {some_of(nested)}.", path=last.checkpoint.name, advice=advice)
    return {name: made.get(tensor, tensor) for name, tensor in tensors[-1].items()} | build(last.checkpoint, others)


def _with_same_ties(sources: Sequence[Weights]) -> list[dict[str, Stored]]:
    """Of names that one source ties, another may hold equal copies, or only one."""
    tensors = [dict(source.tensors) for source in sources]
    for source in sources:
        ties: dict[Stored, list[str]] = {}
        for name, tensor in source.tensors.items():
            ties.setdefault(tensor, []).append(name)
        for names in (names for names in ties.values() if len(names) > 1):
            for other, held in zip(sources, tensors, strict=True):
                present = [held[name] for name in names if name in held]
                if not all(present[0].equals(each) for each in present):
                    reason = f"{some_of(names)} differ here, and are tied in {source.checkpoint.name}."
                    raise MismatchError(reason, path=other.checkpoint.name, advice="Average checkpoints of one model.")
                held |= dict.fromkeys(names, present[0]) if present else {}
    return tensors


def _check_alike(sources: Sequence[Weights], tensors: list[dict[str, Stored]], *, any_dtype: bool) -> None:
    for source, held in zip(sources[1:], tensors[1:], strict=True):
        lines = [
            f"{title}: {some_of(names, _MOST_LISTED)}."
            for title, ours, theirs in (("It lacks", tensors[0], held), ("Only it has", held, tensors[0]))
            if (names := [name for name in ours if name not in theirs])
        ]
        for name, ours, theirs in ((name, each, tensors[0][name]) for name, each in held.items() if name in tensors[0]):
            are_floats = ours.dtype in CASTABLE and theirs.dtype in CASTABLE
            if ours.shape != theirs.shape:
                lines.append(f"{name!r} has the shape {list(ours.shape)}, against {list(theirs.shape)}.")
            elif ours.dtype != theirs.dtype and not (any_dtype and are_floats):
                lines.append(f"{name!r} is {ours.dtype}, against {theirs.dtype}.{' Pass dtype=.' * are_floats}")
        if lines:
            first = f"it does not match {sources[0].checkpoint.name}, so nothing was written."
            raise MismatchError("\n  ".join([first, *lines[:_MOST_LISTED]]), path=source.checkpoint.name)


def _refuse_quantized(weights: Weights) -> None:
    packed = quantized.packed_among(list(weights.tensors))
    for name, tensor in weights.tensors.items():
        is_narrow = tensor.dtype not in _WIDE and (tensor.dtype.startswith("float") or _QUANTIZED.search(name))
        if name in packed or is_narrow:
            raise UnsupportedValueError(
                f"{name!r} is quantized, and a mean of such values means nothing.",
                path=weights.checkpoint.name,
                advice="Average the checkpoints before they are quantized.",
            )

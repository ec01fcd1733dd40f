"""What a forward pass keeps for the backward pass, and what it puts out.

A few samples are run and nothing is kept, so measuring needs far less memory than the step that it explains.
"""

import inspect
import math
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from safeckpt.core import internals
from safeckpt.core.kinds.torch_values import name_of
from safeckpt.core.parallel.wrappers import innermost
from safeckpt.diagnostics.isolation import untouched

# Two sizes tell what grows with the batch from what does not, and a third whether it grows evenly. BatchNorm cannot
# train on one sample.
_SAMPLES = (2, 3, 4)


@dataclass(frozen=True)
class Line:
    """Bytes, by the number of samples."""

    fixed: float = 0
    each: float = 0

    def at(self, samples: float) -> int:
        return round(self.fixed + self.each * samples)


@dataclass(frozen=True)
class Output:
    name: str
    dtype: str
    shape: tuple[int, ...]
    """That of one sample's part."""
    each: int


@dataclass(frozen=True)
class Measurement:
    samples: int
    """In the whole batch."""
    activations: dict[torch.device, Line]
    outputs: list[Output]
    """Those that grow with the batch, largest first."""

    def all_activations(self, samples: float) -> int:
        return sum(line.at(samples) for line in self.activations.values())


def tensors_in(value: Any, name: str = "") -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        yield name, value
    elif isinstance(value, (Mapping, list, tuple)):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from tensors_in(item, name or (key if isinstance(key, str) else ""))


def samples_in(batch: Any) -> int:
    """The first dimension that most of its tensors have."""
    if isinstance(batch, PackedSequence):
        return int(batch.batch_sizes[0])
    sizes = Counter(len(tensor) for _, tensor in tensors_in(batch) if tensor.dim() and len(tensor))
    if not sizes:
        raise TypeError(
            "batch takes what the model is called with: a tensor, a tuple of arguments or a dict of keyword "
            f"arguments. This {type(batch).__name__} holds no tensor of samples."
        )
    return sizes.most_common(1)[0][0]


def measure(model: nn.Module, batch: Any, *, training: bool = False) -> Measurement:
    """In the modes that the modules are in, or as after `train()`."""
    model, samples = innermost(model), samples_in(batch)
    if any(map(nn.parameter.is_lazy, (*model.parameters(), *model.buffers()))):
        raise ValueError("The model has lazy parameters, which a forward pass would change. Run one first.")
    sizes = [samples] if isinstance(batch, PackedSequence) else sorted({min(size, samples) for size in _SAMPLES})
    try:
        runs = {size: _run(model, batch, samples, size, training) for size in sizes}
    except Exception as error:
        if sizes == [samples] or is_out_of_memory(error):
            raise
        runs = {}
    totals = [saved.total() for saved, _ in runs.values()]
    is_uneven = len(totals) == 3 and totals[0] + totals[2] - 2 * totals[1] > (totals[1] - totals[0]) / 1000
    # Some batches cannot be cut, as those of a graph network. If the whole one fails too, that is the error to see.
    if not runs or is_uneven or _is_sequence_first(model, batch):
        whole = _run(model, batch, samples, samples, training)
        if _is_sequence_first(model, batch):
            samples = next(tensor.shape[1] for _, tensor in tensors_in(batch) if tensor.dim() == 3)
            whole = whole[0], []
        runs = {samples: whole}
    few, many = min(runs), max(runs)
    lines = {}
    for device, nbytes in runs[many][0].items():
        each = max(0, nbytes - runs[few][0][device]) / (many - few) if many > few else nbytes / many
        lines[device] = Line(max(0, nbytes - each * many), each)
    return Measurement(samples, lines, runs[many][1])


def _is_sequence_first(model: nn.Module, batch: Any) -> bool:
    """As torch's own attention and recurrent layers take it by default."""
    first = next((module for module in model.modules() if list(module.parameters(recurse=False))), None)
    return getattr(first, "batch_first", True) is False and any(tensor.dim() == 3 for _, tensor in tensors_in(batch))


def is_out_of_memory(error: BaseException) -> bool:
    words = ("out of memory", "can't allocate memory", "_ALLOC_FAILED")
    return isinstance(error, torch.OutOfMemoryError) or (
        isinstance(error, RuntimeError) and any(w in str(error) for w in words)
    )


def _run(
    model: nn.Module, batch: Any, samples: int, size: int, training: bool
) -> tuple[Counter[torch.device], list[Output]]:
    saved: Counter[torch.device] = Counter()
    seen: weakref.WeakSet[Any] = weakref.WeakSet()
    device = next((tensor.device for tensor in (*model.parameters(), *model.buffers())), None)

    def count(tensor: Tensor) -> None:
        if (
            tensor.layout is torch.strided
            and not tensor.is_nested
            and (storage := tensor.untyped_storage()) not in seen
        ):
            seen.add(storage)
            saved[tensor.device] += storage.nbytes()

    def cut(tensor: Any) -> Any:
        if not isinstance(tensor, Tensor):  # a packed sequence
            return tensor.to(device)
        return (tensor[:size] if tensor.dim() and len(tensor) == samples else tensor).detach().to(device, copy=True)

    with torch.inference_mode(False), torch.enable_grad(), untouched(model), internals.without_compiling():
        seen.update(t.untyped_storage() for t in (*model.parameters(), *model.buffers()) if t.layout is torch.strided)
        if training:
            model.train()
        for module in model.modules():
            if isinstance(module, nn.SyncBatchNorm):  # which would wait for the other ranks
                module.eval()
        with torch.autograd.graph.saved_tensors_hooks(count, _never):
            output = _call(model, _mapped(batch, cut))
        outputs = []
        for name, tensor in tensors_in(output):
            count(tensor)
            if tensor.dim() and len(tensor) % size == 0 and len(tensor):
                shape = (len(tensor) // size,) * (len(tensor) > size) + tuple(tensor.shape[1:])
                outputs.append(
                    Output(name or "output", name_of(tensor.dtype), shape, math.prod(shape) * tensor.itemsize)
                )
    return saved, sorted(outputs, key=lambda output: -output.each)


def _never(_: object) -> Tensor:
    raise RuntimeError("diagnose cannot measure a model whose forward pass takes gradients. Pass no batch.")


def _mapped(value: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(value, (Tensor, PackedSequence)):
        return change(value)
    if isinstance(value, Mapping):
        return {key: _mapped(item, change) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        items = [_mapped(item, change) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    return value


def _call(model: nn.Module, batch: Any) -> Any:
    """A loader's `(inputs, targets)` serves a model that takes only the inputs, and a dict one that takes the dict."""
    if isinstance(batch, (Tensor, PackedSequence)):
        return model(batch)
    try:
        parameters = list(inspect.signature(model.forward).parameters.values())
    except ValueError:  # a traced module
        return model(**batch) if isinstance(batch, Mapping) else model(*batch)
    kinds = {parameter.kind for parameter in parameters}
    if isinstance(batch, Mapping):
        known = {key: value for key, value in batch.items() if key in (parameter.name for parameter in parameters)}
        if inspect.Parameter.VAR_KEYWORD in kinds:
            return model(**batch)
        return model(**known) if known else model(batch)
    if inspect.Parameter.VAR_POSITIONAL in kinds:
        return model(*batch)
    needed = max(1, sum(each.default is each.empty and each.kind is not each.VAR_KEYWORD for each in parameters))
    try:
        return model(*batch[: len(parameters)])
    except Exception as error:
        if min(len(batch), len(parameters)) <= needed or is_out_of_memory(error):
            raise
    return model(*batch[:needed])  # the targets had landed on an optional argument

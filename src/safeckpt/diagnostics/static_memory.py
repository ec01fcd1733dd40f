"""What a device holds throughout training, whatever the batch."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from safeckpt.core.parallel import dtensors, zero
from safeckpt.core.parallel.modules import engines_in
from safeckpt.core.parallel.optimizers import bare, is_optimizer, parameters_of


def local_values(tensor: Tensor) -> Tensor:
    return dtensors.local_of(tensor) if dtensors.is_dtensor(tensor) else zero.local_values(tensor)


def held_by_device(model: nn.Module, optimizer: Any) -> dict[torch.device, Counter[str]]:
    """Bytes of weights, gradients and optimizer state. Without an optimizer, AdamW's are assumed."""
    held: dict[torch.device, Counter[str]] = defaultdict(Counter)

    def add(part: str, tensors: Iterable[Tensor], times: float = 1) -> None:
        for tensor in (local_values(each) for each in tensors if not nn.parameter.is_lazy(each)):
            held[tensor.device][part] += round(tensor.numel() * tensor.element_size() * times)

    parameters = set(model.parameters())
    trained = [parameter for parameter in parameters if parameter.requires_grad]
    add("weights", [*parameters, *model.buffers()])
    engine = next(iter(engines_in(model)), None)
    has_buckets = isinstance(model, DistributedDataParallel) and not model.gradient_as_bucket_view
    add("gradients", trained, 1 + has_buckets if engine is None else zero.share_of_gradients(engine))
    optimizer = bare(optimizer) if is_optimizer(optimizer) else None
    if engine is not None and is_optimizer(engine.optimizer):
        optimizer = engine.optimizer
    if zero.is_deepspeeds(optimizer):
        optimizer = vars(optimizer).get("optimizer")
        add("optimizer", (each for each in parameters_of(optimizer) if each not in parameters))  # the masters
    if optimizer is None:
        add("optimizer", trained, 2)
        return held
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if state := optimizer.state.get(parameter):
                add("optimizer", (value for value in state.values() if isinstance(value, Tensor) and value.dim()))
            elif parameter.requires_grad:
                add("optimizer", [parameter], _moments(optimizer, group, parameter))
    return held


def _moments(optimizer: torch.optim.Optimizer, group: dict[str, Any], parameter: Tensor) -> float:
    """How many times its parameter the state will be, once there has been a step."""
    name = type(optimizer).__name__.lower()
    count = bool(group.get("momentum")) + bool(group.get("amsgrad")) + bool(group.get("centered"))
    if "lion" in name or name in ("rmsprop", "adagrad", "asgd"):
        count += 1
    elif not any(word in name for word in ("sgd", "adafactor", "muon")):
        count += 2
    return count / parameter.element_size() if "8bit" in name else count

"""The states that are measured."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import nn

LAYERS = 20


def transformer(layers: int = LAYERS, width: int = 1024, vocabulary: int = 48_000) -> nn.Module:
    """A module shaped like a GPT. The defaults give 1.2 GB of float32 in 243 tensors."""

    def block() -> nn.Module:
        return nn.ModuleDict(
            {
                "norm1": nn.LayerNorm(width),
                "qkv": nn.Linear(width, 3 * width),
                "out": nn.Linear(width, width),
                "norm2": nn.LayerNorm(width),
                "up": nn.Linear(width, 4 * width),
                "down": nn.Linear(4 * width, width),
            }
        )

    blocks = nn.ModuleList(block() for _ in range(layers))
    return nn.ModuleDict({"embed": nn.Embedding(vocabulary, width), "blocks": blocks, "norm": nn.LayerNorm(width)})


def transposed(gigabytes: float) -> dict[str, torch.Tensor]:
    side = int((gigabytes * 1e9 / 4) ** 0.5)
    return {"weight": torch.rand(side, side).t()}


def mixtral() -> nn.Module:
    """0.9 GB, of a family whose files hold each expert apart while the live model holds them fused."""
    from transformers import MixtralConfig, MixtralForCausalLM

    sizes = {"hidden_size": 512, "intermediate_size": 2048, "num_attention_heads": 8, "num_hidden_layers": 8}
    return MixtralForCausalLM(MixtralConfig(**sizes, vocab_size=16_000))


def training_state(model: nn.Module) -> dict:
    """The model with an AdamW that has taken a step: three times the weights."""
    optimizer = torch.optim.AdamW(model.parameters())
    for parameter in model.parameters():
        parameter.grad = torch.rand_like(parameter)
    optimizer.step()
    optimizer.zero_grad()
    return {"model": model, "optimizer": optimizer}


def large_transformer() -> nn.Module:
    """Ten times the default. Filling it with random numbers would take longer than any save."""
    with torch.device("meta"):
        model = transformer(layers=235)
    noise = torch.rand(max(parameter.numel() for parameter in model.parameters()))
    for number, parameter in enumerate(model.to_empty(device="cpu").parameters()):
        torch.add(noise[: parameter.numel()], number, out=parameter.data.view(-1))
    return model


def convolutions() -> nn.Module:
    """0.6 GB in 3 x 3 kernels, whose values lie in another order than a file has them in."""
    layers = (layer for width in (256, 512, 1024) * 12 for layer in (nn.Conv2d(width, width, 3), nn.BatchNorm2d(width)))
    return nn.Sequential(*layers).to(memory_format=torch.channels_last)


def many_tensors(count: int, device: str) -> dict[str, torch.Tensor]:
    return {f"layers.{n // 10}.part{n % 10}.weight": torch.rand(16, 16, device=device) for n in range(count)}


def tensors_in(state: object, path: str = "") -> dict[str, torch.Tensor]:
    """Under dotted names, for the tools that take nothing else."""
    if not isinstance(state, Mapping):
        return {path: state} if isinstance(state, torch.Tensor) else {}
    inner = (tensors_in(value, f"{path}.{key}" if path else key) for key, value in state.items())
    return {name: tensor for found in inner for name, tensor in found.items()}


@dataclass
class Workload:
    name: str
    live: object
    """What safeckpt is given. The peers are given its state dicts, which they are not charged for."""
    device: str

    def __post_init__(self) -> None:
        self.state = _state_of(self.live)
        self.tensors = tensors_in(self.state)
        self.nbytes = sum(tensor.nbytes for tensor in self.tensors.values())
        self.is_contiguous = all(tensor.is_contiguous() for tensor in self.tensors.values())


def _state_of(live: object) -> object:
    if isinstance(live, Mapping):
        return {key: _state_of(value) for key, value in live.items()}
    return live.state_dict() if hasattr(live, "state_dict") else live


_WORKLOADS: dict[str, Callable[[str], object]] = {
    "1.2 GB of weights": lambda device: transformer().to(device),
    "12 GB of weights": lambda device: large_transformer().to(device),
    "AdamW state": lambda device: training_state(transformer(layers=6, vocabulary=24_000).to(device)),
    "channels_last network": lambda device: convolutions().to(device),
    "20,000 tensors": lambda device: many_tensors(20_000, device),
    "200,000 tensors": lambda device: many_tensors(200_000, device),
    "1 MB": lambda device: {f"layer{n}.weight": torch.rand(128, 128, device=device) for n in range(16)},
}


def made(name: str, device: str) -> Workload:
    work = Workload(name, _WORKLOADS[name](device), device)
    print(f"{name} has {work.nbytes / 1e9:.3g} GB in {len(work.tensors):,} tensors")
    return work

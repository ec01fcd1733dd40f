"""The states that are measured."""

import torch
from torch import nn


def transformer(layers: int = 20, width: int = 1024, vocabulary: int = 48_000) -> nn.Module:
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

"""A few lines of text for the examples, and distilgpt2 to train on them."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

NAME = "distilbert/distilgpt2"
TEXT = "A checkpoint is only as good as the run that resumes from it, and a run as its last sound checkpoint. " * 4


def rows(count: int = 8, length: int = 8) -> list[dict[str, torch.Tensor]]:
    tokens = torch.tensor(AutoTokenizer.from_pretrained(NAME)(TEXT).input_ids[: count * length])
    return [{"input_ids": row, "labels": row} for row in tokens.view(count, length)]


def model() -> PreTrainedModel:
    """With its embeddings frozen, which halves the optimizer's state."""
    loaded = AutoModelForCausalLM.from_pretrained(NAME).train()
    loaded.get_input_embeddings().requires_grad_(False)
    return loaded


def report(unbroken: torch.nn.Module, resumed: torch.nn.Module) -> None:
    if not all(map(torch.equal, unbroken.parameters(), resumed.parameters())):
        raise SystemExit("The resumed run differs from the unbroken one.")
    print("The resumed run ends with the very same weights.")

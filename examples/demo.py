"""Train a pretrained model for a few steps, save it, resume it, and see damage get caught."""

import shutil
import tempfile
import time
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import safeckpt

NAME = "distilbert/distilgpt2"
TEXT = "A checkpoint is only as good as the run that resumes from it."


def train_step(model: torch.nn.Module, optimizer: torch.optim.Optimizer, tokens: torch.Tensor) -> float:
    model.train()
    optimizer.zero_grad()
    loss = model(tokens, labels=tokens).loss.mean()
    loss.backward()
    optimizer.step()
    return loss.item()


@torch.no_grad()
def logits(model: torch.nn.Module, tokens: torch.Tensor) -> torch.Tensor:
    return model.eval()(tokens).logits


def main(folder: Path) -> None:
    torch.manual_seed(0)
    device = safeckpt.local_device()
    tokens = AutoTokenizer.from_pretrained(NAME)(TEXT, return_tensors="pt").input_ids.to(device)
    model = torch.nn.DataParallel(AutoModelForCausalLM.from_pretrained(NAME).to(device))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    print(f"Training {NAME}, wrapped in DataParallel, on {device}")
    for step in range(1, 4):
        print(f"  step {step}: loss {train_step(model, optimizer, tokens):.3f}")

    path = folder / "checkpoint.safetensors"
    started = time.perf_counter()
    safeckpt.save({"model": model, "optimizer": optimizer, "step": step}, path)
    print(f"Saved {path.stat().st_size / 1e6:.0f} MB, checksummed and synced, in {time.perf_counter() - started:.2f} s")

    started = time.perf_counter()
    state = safeckpt.load(path)
    print(f"Loaded and verified step {state['step']} in {time.perf_counter() - started:.2f} s")
    resumed = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(NAME)).to(device)
    resumed_optimizer = torch.optim.AdamW(resumed.parameters())
    resumed.load_state_dict(state["model"])
    resumed_optimizer.load_state_dict(state["optimizer"])

    weights = state["model"]
    check("The embeddings are still tied", weights["lm_head.weight"] is weights["transformer.wte.weight"])
    check("The outputs are identical", torch.equal(logits(resumed, tokens), logits(model, tokens)))
    for pair in ((model, optimizer), (resumed, resumed_optimizer)):
        torch.manual_seed(1)  # the same dropout for both
        train_step(*pair, tokens)
    check("After one more step they still are", torch.equal(logits(resumed, tokens), logits(model, tokens)))

    print("Flipping one bit in a copy")
    damaged = shutil.copy(path, folder / "damaged.safetensors")
    with open(damaged, "r+b") as file:
        file.seek(200_000_000)
        byte = file.read(1)[0]
        file.seek(-1, 1)
        file.write(bytes([byte ^ 1]))
    try:
        safeckpt.load(damaged)
    except safeckpt.CorruptCheckpointError as error:
        print(f"  CorruptCheckpointError: {error}")
    else:
        raise SystemExit("The damage went unnoticed.")


def check(claim: str, holds: bool) -> None:
    print(f"  {claim}: {'yes' if holds else 'NO'}")
    if not holds:
        raise SystemExit(1)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))

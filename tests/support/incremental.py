"""A run with most of its model frozen, and what shows of its incremental saves."""

import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from torch import nn

import safeckpt
from tests.support.processes import ROOT

FIRST_RELEASE = "eb41a2a"
UNCHANGED = "model-00002-of-00002.safetensors"


def network(seed=0, width=256):
    """The trained layers are 6% of it, and lie among the frozen ones."""
    torch.manual_seed(seed)
    frozen = [nn.Linear(width, width).requires_grad_(False) for _ in range(16)]
    return nn.Sequential(*frozen[:5], nn.Linear(width, width), nn.BatchNorm1d(width), *frozen[5:], nn.Linear(width, 4))


def mostly_frozen(seed=0, **options):
    model = network(seed, **options)
    return {"model": model, "optimizer": torch.optim.AdamW([p for p in model.parameters() if p.requires_grad])}


def step_once(state):
    model = state["model"]
    model(torch.randn(4, model[0].in_features)).square().mean().backward()
    state["optimizer"].step()
    state["optimizer"].zero_grad()


def weights_of(state):
    return {name: value.clone() for name, value in state["model"].state_dict().items()}


def save_each(root, state, steps, change=step_once, metrics=lambda step: None, **options):
    """By step, the share of the checkpoint that was written, and the weights."""
    written, weights = {}, {}

    def note(saved):
        written[saved.step] = saved.bytes_written / saved.nbytes

    with safeckpt.Checkpointer(root, state, on_commit=note, **{"incremental": True} | options) as ckpt:
        ckpt.resume()
        for step in steps:
            change(state)
            weights[step] = weights_of(state)
            ckpt.save(step, metrics(step))
    return written, weights


def sharing(written):
    """The steps that wrote little."""
    return [step for step, share in written.items() if share < 0.3]


def copies_in(root, name=UNCHANGED):
    """The numbers of the checkpoints that have each copy of a file."""
    copies = {}
    for path in Path(root).glob(f"*/{name}"):
        number = path.relative_to(root).parts[0].replace("_", "-").rpartition("-")[2]
        copies.setdefault(path.stat().st_ino, []).append(int(number))
    return sorted(map(sorted, copies.values()))


def room_of(root):
    return sum({path.stat().st_ino: path.stat().st_size for path in Path(root).rglob("*") if path.is_file()}.values())


def first_release(folder):
    """For PYTHONPATH."""
    command = ["git", "archive", "--output", folder / "release.tar", FIRST_RELEASE, "src"]
    if shutil.which("git") is None or subprocess.run(command, cwd=ROOT, capture_output=True).returncode:
        pytest.skip("needs the repository's history")
    shutil.unpack_archive(folder / "release.tar", folder / "release")
    return str(folder / "release" / "src")

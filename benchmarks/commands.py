"""The command line, as whole processes."""

import json
import subprocess
import sys
from pathlib import Path

import torch

import safeckpt
from benchmarks import workloads
from benchmarks.measure import evict, interleaved, report_ratio, warm
from safeckpt.installation.environment import for_children


def python(*arguments: object) -> None:
    subprocess.run([sys.executable, *map(str, arguments)], check=True, stdout=subprocess.DEVNULL)


def answers(folder: Path, rounds: int, _: object) -> None:
    with safeckpt.Checkpointer(folder / "run", workloads.training_state(workloads.transformer(layers=4))) as ckpt:
        ckpt.save(1)
    safeckpt.save(model := workloads.transformer(), path := folder / "weights")
    print("The command line")
    contenders = {
        "safeckpt inspect, weights": lambda: python("-m", "safeckpt", "inspect", path),
        "safeckpt inspect, a training checkpoint": lambda: python(
            "-m", "safeckpt", "inspect", folder / "run/checkpoint-1"
        ),
        "import torch": lambda: python("-c", "import torch"),
    }
    medians = interleaved(contenders, lambda _: None, rounds)
    for name in list(contenders)[:2]:
        report_ratio(medians, name, ["import torch"], target=0.25)
    contenders = {
        "safeckpt verify, the whole process": lambda: python("-m", "safeckpt", "verify", path),
        "safeckpt.verify": lambda: safeckpt.verify(path),
        "safeckpt.load": lambda: safeckpt.load(path),
        "safeckpt.load_into": lambda: safeckpt.load_into(model, path),
    }
    for title, condition in (("cold", evict), ("warm", warm)):
        print(f"Verify, {title}")
        medians = interleaved(contenders, lambda _, do=condition: do(path), rounds)
        report_ratio(medians, "safeckpt.verify", ["safeckpt.load", "safeckpt.load_into"], target=1)
        report_ratio(medians, "safeckpt verify, the whole process", ["safeckpt.load"], target=1)
    path.unlink()


def listing(folder: Path, rounds: int, _: object) -> None:
    model = torch.nn.Linear(8, 8)
    state = {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}
    with safeckpt.Checkpointer(folder, state, background=False) as ckpt:
        for step in range(1, 2001):
            ckpt.save(step, {"loss": 1 / step})
    print("A run of 2,000 checkpoints")
    contenders = {
        "safeckpt list, the whole process": lambda: python("-m", "safeckpt", "list", folder),
        "safeckpt.checkpoints": lambda: safeckpt.checkpoints(folder),
        "reading and parsing the manifests alone": lambda: [
            json.loads(path.read_bytes()) for path in folder.glob("*/safeckpt_manifest.json")
        ],
    }
    medians = interleaved(contenders, lambda _: None, rounds)
    report_ratio(medians | {"one second": 1.0}, "safeckpt list, the whole process", ["one second"], target=1)


def startup(_folder: Path, rounds: int, _: object) -> None:
    variables = for_children(dict.fromkeys(("strict", "resume", "background"), True), None)
    print("A Python process that imports nothing")
    contenders = {
        "under safeckpt run": lambda: subprocess.run([sys.executable, "-c", "pass"], check=True, env=variables),
        "without it": lambda: python("-c", "pass"),
        "safeckpt run itself, with that process": lambda: subprocess.run(
            [sys.executable, "-m", "safeckpt", "run", sys.executable, "-c", "pass"], check=True, capture_output=True
        ),
    }
    medians = interleaved(contenders, lambda _: None, rounds)
    added = {"added": medians["under safeckpt run"] - medians["without it"], "50 ms": 0.05}
    report_ratio(added, "added", ["50 ms"], target=1)

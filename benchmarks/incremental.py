"""Incremental saves beside full ones: what they write, the room that they take, and how long they take."""

import itertools
import shutil
from contextlib import ExitStack
from pathlib import Path

import torch

import safeckpt
from benchmarks import workloads
from benchmarks.measure import files_of, interleaved, report_ratio, verdict

FULL, INCREMENTAL = "a full save", "an incremental save"
SAVES = 10


def mostly_frozen(device: str) -> torch.nn.Module:
    """1.2 GB, of which the last block and half of the one before, 6%, are trained."""
    model = workloads.transformer().to(device).requires_grad_(False)
    for part in (model["blocks"][-1], model["blocks"][-2]["down"], model["blocks"][-2]["out"]):
        part.requires_grad_()
    return model


def train(model: torch.nn.Module) -> int:
    """Returns the bytes that it has changed."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    with torch.no_grad():
        for parameter in trained:
            parameter.mul_(0.99).add_(1e-4)
    return sum(parameter.nbytes for parameter in trained)


def written_by_this_process() -> int:
    """As the kernel counts it."""
    return int(dict(line.split(": ") for line in Path("/proc/self/io").read_text().splitlines())["wchar"])


def _bytes_and_room(model: torch.nn.Module, root: Path) -> None:
    ratios = []
    with safeckpt.Checkpointer(root, {"model": model}, incremental=True) as ckpt:
        for step in range(SAVES):
            changed, before = train(model), written_by_this_process()
            ckpt.save(step)
            ckpt.wait()
            ratios.append((written_by_this_process() - before) / changed)
    one = safeckpt.checkpoints(root)[-1].nbytes
    room = sum({file.stat().st_ino: file.stat().st_size for file in files_of(root)}.values()) / one
    print(f"{SAVES} incremental saves of {one / 1e9:.2f} GB, of which {changed / one:.1%} change")
    print(f"  -> from the third on, {max(ratios[2:]):.3f} times the changed bytes{verdict(max(ratios[2:]), 1.2)}")
    print(f"  -> the room of {room:.2f} checkpoints{verdict(room, 3)}")
    shutil.rmtree(root)


def _times(model: torch.nn.Module, folder: Path, rounds: int, title: str, target: float, **options: object) -> None:
    """`options` are the Checkpointers'. With `is_new`, each save is the first of its run, and can share nothing."""
    steps, is_new = itertools.count(), options.pop("is_new", False)
    with ExitStack() as stack:
        runs = {}

        def prepare(name: str) -> None:
            train(model)
            if is_new or name not in runs:
                runs.get(name) and runs[name].close()
                shutil.rmtree(folder / name, ignore_errors=True)
                made = safeckpt.Checkpointer(
                    folder / name, {"model": model}, incremental=name == INCREMENTAL, **options
                )
                runs[name] = stack.enter_context(made)
                for _ in range(0 if is_new else 2):
                    save(name)
                    train(model)

        def save(name: str) -> None:
            runs[name].save(next(steps))
            runs[name].wait()

        print(title)
        contenders = {name: lambda name=name: save(name) for name in (FULL, INCREMENTAL)}
        report_ratio(interleaved(contenders, prepare, rounds), INCREMENTAL, [FULL], target)
    for name in runs:
        shutil.rmtree(folder / name)


def beside_full_saves(folder: Path, rounds: int, device: str) -> None:
    _bytes_and_room(model := mostly_frozen(device), folder / "run")
    usual = {"keep_last": 1, "signals": ()}
    _times(model, folder, rounds, "94% frozen, the first save", 1, **usual, background=False, is_new=True)
    for is_frozen, background in itertools.product((True, False), (False, True)):
        if not is_frozen:
            model.requires_grad_()
        title = f"{'94%' if is_frozen else 'Nothing'} frozen, {'with its wait' if background else 'in the foreground'}"
        _times(model, folder, rounds, title, 1 if is_frozen else 1.05, **usual, background=background)

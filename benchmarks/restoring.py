"""What the check after a restore adds to a warm `load_into`, against the same load with the check taken out."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from unittest import mock

import torch
from torch import nn

import safeckpt
from benchmarks import workloads
from benchmarks.measure import extra_memory, in_fresh_process, interleaved, report_ratio, verdict, warm
from safeckpt.core.tensors import casts
from safeckpt.restore.plan import Plan
from safeckpt.restore.postcheck import Handover
from safeckpt.restore.weights_check import WeightsCheck

CHECKED, UNCHECKED = "load_into", "load_into without its check"
MEMORY_TARGET_MIB = 64


def small_layers() -> nn.Module:
    return nn.ModuleList(nn.ModuleList(nn.Linear(16, 16) for _ in range(10)) for _ in range(1000))


def with_a_hook() -> nn.Module:
    model = workloads.transformer()
    model.register_load_state_dict_pre_hook(lambda *_: None)
    return model


# What is saved, what it is loaded into where that is something else, and the target.
CASES: dict[str, tuple[Callable[[], object], Callable[[], object] | None, float | None]] = {
    "1.2 GB of weights": (workloads.transformer, None, 1.05),
    "20,000 tensors in a dict": (partial(workloads.many_tensors, 20_000, "cpu"), None, 1.1),
    "20,000 tensors in a model": (small_layers, None, 1.1),
    "1.2 GB of weights and AdamW state": (
        lambda: workloads.training_state(workloads.transformer(6, 1024, 24_000)),
        None,
        1.05,
    ),
    "1.2 GB of weights, cast to bfloat16": (workloads.transformer, lambda: workloads.transformer().bfloat16(), None),
    "1.2 GB of weights, through a load hook": (with_a_hook, None, None),
}


@contextlib.contextmanager
def no_check() -> Iterator[None]:
    steps = {Plan: ["confirm"], Handover: ["__init__", "expect", "excuse"], WeightsCheck: ["expect", "excuse"]}
    with contextlib.ExitStack() as patches:
        for cls, names in steps.items():
            for name in names:
                patches.enter_context(mock.patch.object(cls, name, lambda *_, **__: None))
        patches.enter_context(mock.patch.object(casts, "may_overflow", lambda *_: False))
        yield


def memory_to_load(name: str, path: Path, is_checked: bool) -> float:
    saved, other, _ = CASES[name]
    target = (other or saved)()
    with contextlib.nullcontext() if is_checked else no_check():
        return extra_memory(lambda: safeckpt.load_into(target, path))


def check(folder: Path, rounds: int, device: str) -> None:
    path = folder / "saved"
    for name, (saved, other, limit) in CASES.items():
        with torch.device(device):
            safeckpt.save(target := saved(), path)
            target = target if other is None else other()
        with contextlib.ExitStack() as patches:

            def prepare(contender: str, patches: contextlib.ExitStack = patches) -> None:
                patches.close()
                patches.enter_context(contextlib.nullcontext() if contender == CHECKED else no_check())
                warm(path)

            print(title := f"{name}: the check after a restore")
            contenders = dict.fromkeys((CHECKED, UNCHECKED), partial(safeckpt.load_into, target, path))
            report_ratio(interleaved(contenders, prepare, 3 * rounds, title=title), CHECKED, [UNCHECKED], limit)
        del target, contenders
        extra = in_fresh_process(memory_to_load, name, path, True) - in_fresh_process(memory_to_load, name, path, False)
        print(f"  -> {extra:+.0f} MiB{verdict(extra, MEMORY_TARGET_MIB)}")

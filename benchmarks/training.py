"""What checkpoints cost a training run: the stall, the steps beside a save, and memory over many saves."""

import itertools
import shutil
import statistics
import time
import warnings
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

import safeckpt
from benchmarks import disk, workloads
from benchmarks.measure import in_fresh_process, interleaved, report_ratio, report_times, resident, verdict
from safeckpt.format.checksums import digests

ALONE, BESIDE = "a step alone", "a step beside a save"
SAVES = 200
FLAT_WITHIN_MIB = 16


def stall(folder: Path, rounds: int, device: str) -> None:
    state = workloads.training_state(workloads.transformer(layers=6, vocabulary=24_000).to(device))
    plain = {name: part.state_dict() for name, part in state.items()}
    tensors = [
        *plain["model"].values(),
        *(t for moments in plain["optimizer"]["state"].values() for t in moments.values()),
    ]
    buffers = [torch.empty_like(tensor, device="cpu", pin_memory=device != "cpu") for tensor in tensors]
    steps, in_flight = itertools.count(1), list[Future]()
    # The fastest way that torch offers with no accelerator: its stager keeps its buffers from save to save.
    stager = DefaultStager(StagingOptions(device != "cpu", False, False, False))
    warnings.filterwarnings("ignore", "torch.distributed is disabled")

    def torch_save(**options: object) -> None:
        in_flight.append(dcp.async_save(state, checkpoint_id=folder / "dcp", **options))

    def finish(_: str = "") -> None:
        ckpt.wait()
        while in_flight:
            in_flight.pop().result()
        shutil.rmtree(folder / "dcp", ignore_errors=True)

    print(f"Stall of a background save of {sum(tensor.nbytes for tensor in tensors) / 1e9:.2f} GB, with AdamW")
    with safeckpt.Checkpointer(folder / "run", state, keep_last=1) as ckpt:
        contenders = {
            "Checkpointer.save": lambda: ckpt.save(next(steps)),
            "save_async": lambda: in_flight.append(safeckpt.save_async(state, folder / "async")),
            "a copy into reused buffers": lambda: list(map(torch.Tensor.copy_, buffers, tensors)),
            "a copy into fresh memory": lambda: [tensor.to("cpu", copy=True) for tensor in tensors],
            "dcp.async_save": torch_save,
            "dcp.async_save, keeping its stager": lambda: torch_save(async_stager=stager),
        }
        medians = interleaved(contenders, finish, rounds)
        finish()
    stager.close()
    for ours in ("Checkpointer.save", "save_async"):
        report_ratio(medians, ours, ["a copy into reused buffers", "a copy into fresh memory"], target=1.15)
        report_ratio(medians, ours, ["dcp.async_save", "dcp.async_save, keeping its stager"], target=1)
    shutil.rmtree(folder / "run")
    (folder / "async").unlink()


def cpu_time(folder: Path, rounds: int, device: str) -> None:
    """Of all threads, in the kernel too, from the end of the stall until the checkpoint is committed."""
    state = workloads.training_state(workloads.transformer(layers=6, vocabulary=24_000).to(device))
    tensors = workloads.Workload("", state, device).tensors.values()
    memories = [tensor.cpu().view(-1).view(torch.uint8).numpy().data for tensor in tensors]
    times: dict[str, list[float]] = {"hashing alone": [], "a background save": []}
    print("CPU time for 1.2 GB, with AdamW")
    with safeckpt.Checkpointer(folder / "run", state, keep_last=1) as ckpt:
        for step in range(rounds + 1):
            started = time.process_time()
            for memory in memories:
                digests(memory)
            times["hashing alone"].append(time.process_time() - started)
            ckpt.save(step)
            started = time.process_time()
            ckpt.wait()
            times["a background save"].append(time.process_time() - started)
    medians = report_times({name: series[1:] for name, series in times.items()})
    report_ratio(medians, "a background save", ["hashing alone"], target=2.5)


def slowdown(folder: Path, rounds: int, device: str) -> None:
    """Steps that keep every core, or the device, busy. There are enough of them to outlast a save."""
    state = workloads.training_state(workloads.transformer(layers=6, vocabulary=24_000).to(device))
    layer, batch, saves = state["model"]["blocks"][0]["up"], torch.rand(512, 1024, device=device), itertools.count(1)

    def train(steps: int) -> list[float]:
        times = []
        for _ in range(steps):
            started = time.perf_counter()
            (loss := layer(batch).square().mean()).backward()
            loss.item()
            times.append(time.perf_counter() - started)
        return times

    with (
        safeckpt.Checkpointer(folder / "behind", state, keep_last=1, signals=()) as behind,
        safeckpt.Checkpointer(folder / "before", state, keep_last=1, signals=(), background=False) as before,
    ):
        started = time.perf_counter()
        before.save(next(saves))
        steps = max(10, round(2 * (time.perf_counter() - started) / statistics.median(train(10))))
        print(f"{steps} steps of training, and one save of 1.2 GB")
        contenders = {
            "no save": lambda: train(steps),
            "a background save": lambda: (behind.save(next(saves)), train(steps), behind.wait()),
            "a save in the foreground": lambda: (before.save(next(saves)), train(steps)),
        }
        medians = interleaved(contenders, lambda _: None, rounds)
        for name in list(contenders)[1:]:
            print(f"  -> {name} costs {medians[name] - medians['no save']:.2f} s")
        report_ratio(medians, "a background save", ["no save"])

        def beside(job: Callable[[], object]) -> float:
            with ThreadPoolExecutor(1) as thread:
                times, future = [], thread.submit(job)
                while not times or not future.done():
                    times += train(1)
            future.result()
            return statistics.mean(times)

        for threads in dict.fromkeys((cores := torch.get_num_threads(), max(1, cores - 1))):
            torch.set_num_threads(threads)
            means: dict[str, list[float]] = {ALONE: [], BESIDE: [], "a step beside raw direct writes": []}
            alone, ours, raw = means.values()
            for _ in range(rounds):
                alone.append(statistics.mean(train(steps // 3)))
                behind.save(next(saves))
                ours.append(beside(behind.wait))
                raw.append(beside(lambda: disk.write(folder / "raw", 1_200_000_000)))
                (folder / "raw").unlink()
            print(f"With {threads} of the cores training")
            per_step = report_times(means)
            report_ratio(per_step, BESIDE, [ALONE], target=1.1)
            report_ratio(per_step, BESIDE, ["a step beside raw direct writes"])
        torch.set_num_threads(cores)


def growth_over_saves(root: Path) -> float:
    state = workloads.training_state(workloads.transformer(layers=8, width=256, vocabulary=8000))
    levels = []
    with safeckpt.Checkpointer(root, state, every=1, keep_last=2) as ckpt:
        for step in range(1, SAVES + 1):
            ckpt.maybe_save(step)
            ckpt.wait()
            levels.append(resident())
    print("  " + ", ".join(f"{levels[n - 1]:.0f} MiB after {n}" for n in (1, 2, 10, SAVES // 2, SAVES)))
    return max(levels[10:]) - max(levels[:10])


def many_saves(folder: Path, *_: object) -> None:
    print(f"Resident memory over {SAVES} background saves of 0.1 GB")
    growth = in_fresh_process(growth_over_saves, folder / "many")
    print(f"  -> {growth:.1f} MiB above the first ten{verdict(growth, FLAT_WITHIN_MIB)}")

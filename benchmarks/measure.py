"""Timing contenders in turn, and measuring peak memory. Linux only."""

import gc
import multiprocessing
import os
import random
import re
import statistics
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path


def interleaved(
    contenders: Mapping[str, Callable[[], object]], prepare: Callable[[str], None], rounds: int
) -> dict[str, float]:
    """Print and return each contender's median. Their order changes each round; the first is a warm-up."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    shuffler = random.Random(0)
    for _ in range(rounds + 1):
        for name in shuffler.sample(list(contenders), len(contenders)):
            prepare(name)
            gc.collect()
            started = time.perf_counter()
            result = contenders[name]()
            times[name].append(time.perf_counter() - started)
            del result  # outside the timing
    return report_times({name: series[1:] for name, series in times.items()})


def report_times(times: Mapping[str, list[float]]) -> dict[str, float]:
    medians = {name: statistics.median(series) for name, series in times.items()}
    for name, series in times.items():
        print(f"  {name:<44} {medians[name]:6.3f} s  ({min(series):.3f} to {max(series):.3f})")
    return medians


def report_ratio(medians: Mapping[str, float], ours: str, peers: list[str], target: float | None = None) -> None:
    peer = min(peers, key=medians.__getitem__)
    ratio = medians[ours] / medians[peer]
    print(f"  -> {ratio:.2f} times {peer}{'' if target is None else verdict(ratio, target)}")


def verdict(value: float, target: float) -> str:
    return f"; target {target:g}: {'met' if value <= target else 'MISSED'}"


def evict(path: Path) -> None:
    fd = os.open(path, os.O_RDONLY)
    os.fsync(fd)
    os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)
    os.close(fd)


def warm(path: Path) -> None:
    piece = bytearray(8 << 20)
    with open(path, "rb", buffering=0) as file:
        while file.readinto(piece):
            pass


def resident(field: str = "VmRSS") -> float:
    """In MiB."""
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def extra_memory(action: Callable[[], object]) -> float:
    """How far resident memory rises during `action`, in MiB."""
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = resident()
    action()
    return resident("VmHWM") - before


def in_fresh_process(function: Callable[..., float], *arguments: object) -> float:
    """A fresh process has no freed memory to reuse."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()

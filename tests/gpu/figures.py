"""Save, load and stall beside the peers. A target that is missed is printed, and fails nothing."""

import itertools
import os
import time
import warnings
from collections import defaultdict

import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp

import safeckpt
from benchmarks import workloads
from benchmarks.measure import files_of, remove, report_ratio, report_times, warm
from tests.gpu.harness import check

OURS, RAW = "safeckpt", "a raw pinned copy"
ROUNDS = 3


def weights(device):
    """On a GPU, up to 3.6 GB and a fifth of its memory."""
    if device.type == "cpu":
        return workloads.transformer(2, 256, 4000)
    layers = max(1, min(8, int(torch.cuda.mem_get_info()[0] / 5 / 0.4e9) - 1))
    with device:
        return workloads.transformer(layers, 4096).bfloat16()


def contest(title, device, contenders, prepare, share):
    """Each round has every contender. There are fewer where they would take more than this `share` of the time left."""
    times, started = defaultdict(list), time.time()
    allowed = (float(os.environ.get("DEADLINE", "inf")) - started) * share
    for turn in range(1, ROUNDS + 1):
        for name, contender in contenders.items():
            prepare(name)
            torch.get_device_module(device).synchronize()
            before = time.perf_counter()
            result = contender()
            torch.get_device_module(device).synchronize()
            times[name].append(time.perf_counter() - before)
            del result
        if (time.time() - started) * (turn + 1) / turn > allowed:
            break
    print(f"{title}, {turn} rounds")
    return report_times(times)


@check()
def speed(folder, device):
    warnings.filterwarnings("ignore", "torch.distributed is disabled")
    state = (model := weights(device)).state_dict()
    tensors, steps, in_flight = list(state.values()), itertools.count(), []
    pinned = [torch.empty_like(each, device="cpu", pin_memory=device.type == "cuda") for each in tensors]
    print(f"{sum(each.nbytes for each in tensors) / 1e9:.2f} GB in {len(tensors)} tensors")
    if device.type == "cpu":
        print("That is too little for these times to mean anything. For the CPU, use make bench.")

    def copy(targets, sources):
        return [target.copy_(source, non_blocking=True) for target, source in zip(targets, sources, strict=True)]

    def synced(name, write):
        write(folder / name)
        for path in files_of(folder / name):
            with open(path, "rb") as file:
                os.fsync(file.fileno())

    saves = {
        OURS: lambda: safeckpt.save(model, folder / OURS),
        "torch.save": lambda: synced("torch.save", lambda path: torch.save(state, path)),
        "safetensors": lambda: synced("safetensors", lambda path: safetensors.torch.save_file(state, path)),
        "DCP": lambda: synced("DCP", lambda path: dcp.save(state, checkpoint_id=path)),
        RAW: lambda: copy(pinned, tensors),
    }
    medians = contest("Save, with fsync", device, saves, lambda name: remove(folder / name), 0.4)
    report_ratio(medians, OURS, ["torch.save", "safetensors", "DCP"])

    loads = {
        OURS: lambda: safeckpt.load(folder / OURS, device),
        "torch.save": lambda: torch.load(folder / "torch.save", device),
        "safetensors": lambda: safetensors.torch.load_file(folder / "safetensors", device=str(device)),
        "DCP": lambda: dcp.load(state, checkpoint_id=folder / "DCP"),
        RAW: lambda: copy(tensors, pinned),
    }
    medians = contest("Load, warm", device, loads, lambda name: name == RAW or warm(folder / name), 0.3)
    # On the CPU, load_file only maps the file.
    report_ratio(medians, OURS, ["safetensors"], target=1 if device.type == "cuda" else None)
    for name in saves:
        remove(folder / name)

    def finish(_=""):
        ckpt.wait()
        while in_flight:
            in_flight.pop().result()
        remove(folder / "DCP")

    with safeckpt.Checkpointer(folder / "run", {"model": model}, keep_last=1) as ckpt:
        ckpt.save(next(steps))  # the first one pins the memory
        stalls = {
            OURS: lambda: ckpt.save(next(steps)),
            RAW: saves[RAW],
            "DCP": lambda: in_flight.append(dcp.async_save(state, checkpoint_id=folder / "DCP")),
        }
        medians = contest("Stall of a background save", device, stalls, finish, 0.6)
        finish()
    report_ratio(medians, OURS, [RAW], target=1.2 if device.type == "cuda" else None)

"""Stock DeepSpeed and DCP checkpoints into one file of weights, beside those libraries' own converters."""

import contextlib
import os
import shutil
import subprocess
import sys
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

import safeckpt
from benchmarks import disk, workloads
from benchmarks.measure import (
    evict,
    extra_memory,
    in_fresh_process,
    interleaved,
    remove,
    report_ratio,
    touch_memory,
    verdict,
    warm,
)
from benchmarks.sharded import launch

MEMORY_TARGET_MIB = 256
WEIGHT_BYTES = 1_204_000_000
OURS, DISK = "safeckpt.convert", "raw writes, and reading them back"
SOURCES = ("zero2", "zero3", "dcp")


def write_source(folder: Path, name: str, layers: int) -> None:
    """On each rank. SGD keeps no state, which spares memory and disk, and only shortens what the peers read."""
    model = torch.nn.Sequential(workloads.transformer(layers=layers))
    if name == "dcp":
        import torch.distributed.checkpoint as dcp
        from torch.distributed.fsdp import fully_shard

        dcp.save({"model": fully_shard(model).state_dict()}, checkpoint_id=folder)
        return
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # spares a long C++ build
    zero = {"stage": int(name[-1]), "reduce_bucket_size": 10**6}
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": zero, "zero_allow_untested_optimizer": True}
    optimizer = torch.optim.SGD(model.parameters())
    deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0].save_checkpoint(folder)


def theirs(name: str, source: Path, output: Path) -> None:
    from deepspeed.utils.zero_to_fp32 import convert_zero_checkpoint_to_fp32_state_dict
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

    output.mkdir()
    with open(os.devnull, "w") as nowhere, contextlib.redirect_stdout(nowhere), contextlib.redirect_stderr(nowhere):
        if name == "dcp":
            dcp_to_torch_save(source, output / "weights.pt")
        else:
            convert_zero_checkpoint_to_fp32_state_dict(source, output)


def synced(action: Callable[[], object]) -> None:
    action()
    os.sync()


def as_command(name: str, source: Path, output: Path) -> None:
    output.mkdir()
    arguments = {
        OURS: ["-m", "safeckpt", "convert", source, output],
        "dcp": ["-m", "torch.distributed.checkpoint.format_utils", "dcp_to_torch", source, output / "weights.pt"],
    }
    script = [source / "zero_to_fp32.py", source, output]
    subprocess.run([sys.executable, *arguments.get(name, script)], check=True, capture_output=True)
    os.sync()


def raw(output: Path) -> None:
    """The least that a converter can take if it syncs its file and reads it back."""
    disk.write(output, WEIGHT_BYTES)
    disk.read(output)


def speed(name: str, source: Path, output: Path, rounds: int) -> None:
    peer = "dcp_to_torch_save" if name == "dcp" else "zero_to_fp32.py"
    call = partial(theirs, name, source, output)
    calls = {
        OURS: partial(safeckpt.convert, source, f"{output}/"),
        peer: partial(synced, call),
        f"{peer}, no fsync": call,
    }
    calls[DISK] = partial(raw, output)
    commands = {OURS: partial(as_command, OURS, source, output), peer: partial(as_command, name, source, output)}
    for title, contenders, condition in (("warm", calls, warm), ("cold", calls, evict), ("command", commands, warm)):

        def prepare(_: str, condition: Callable[[Path], None] = condition) -> None:
            remove(output)
            os.sync()
            for path in filter(Path.is_file, source.rglob("*")):
                condition(path)
            touch_memory(3e9)

        print(f"Convert {name}, {title}")
        report_ratio(medians := interleaved(contenders, prepare, rounds), OURS, [peer], target=0.5)
        if DISK in medians:
            print(f"  -> the raw disk alone takes {medians[DISK] / medians[peer]:.2f} times {peer}")
    remove(output)


def memory_of(action: str, source: Path, output: Path) -> float:
    import safeckpt.layouts.engines.reading

    call = partial(safeckpt.convert, source) if action == "convert" else partial(safeckpt.average, [source] * 3)
    return extra_memory(partial(call, f"{output}/"))


def stock_checkpoints(folder: Path, rounds: int, _: str) -> None:
    warnings.simplefilter("ignore")
    source, output = folder / "source", folder / "output"
    for name in SOURCES:
        for layers in (workloads.LAYERS, *[2 * workloads.LAYERS] * (name != "zero2")):
            launch(__name__, source, name, layers, quiet=True)
            if layers == workloads.LAYERS:
                speed(name, source, output, rounds)
            for action in ("convert", "average"):
                extra = in_fresh_process(memory_of, action, source, output)
                title = f"{action}, {(output / 'model.safetensors').stat().st_size / 1e9:.1f} GB of weights"
                print(f"  {title:<44} {extra:6.0f} MiB{verdict(extra, MEMORY_TARGET_MIB)}")
                remove(output)
            shutil.rmtree(source)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    write_source(Path(sys.argv[1]), sys.argv[2], int(sys.argv[3]))
    dist.destroy_process_group()

"""safeckpt beside its peers, in one run on one disk. See docs/benchmarks.md."""

import argparse
import gc
import json
import os
import platform
import tempfile
from pathlib import Path

import torch

from benchmarks import (
    commands,
    consolidating,
    incremental,
    many_ranks,
    measure,
    memory,
    pipelines,
    remote,
    restoring,
    sharded,
    single,
    trainer,
    training,
)

SUITES = {
    "weights": single.weights,
    "adamw": single.training_state,
    "channels_last": single.channels_last,
    "small_tensors": single.small_tensors,
    "tiny": single.tiny,
    "large": single.large,
    "memory": memory.beyond_the_state,
    "check": restoring.check,
    "stall": training.stall,
    "cpu": training.cpu_time,
    "slowdown": training.slowdown,
    "incremental": incremental.beside_full_saves,
    "many_saves": training.many_saves,
    "trainer": trainer.pause,
    "commands": commands.answers,
    "list": commands.listing,
    "startup": commands.startup,
    "remote": remote.over_a_network,
    "sharded": sharded.on_ranks,
    "consolidate": consolidating.stock_checkpoints,
    "pipelines": pipelines.on_ranks,
    "many_ranks": many_ranks.planning,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SUITES, default=list(SUITES))
    parser.add_argument("--folder", type=Path, default=Path(".bench"), help="a folder on the disk to measure")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--device", default="cpu", help="where the tensors live, such as cuda:0")
    parser.add_argument("--json", type=Path, help="a file for the times, from which benchmarks.chart draws")
    arguments = parser.parse_args()
    if torch.device(arguments.device).type == "cuda" and not torch.cuda.is_available():
        parser.error(f"torch {torch.__version__} sees no CUDA device. Install a CUDA build of it into .venv.")
    print(f"{os.cpu_count()} cores, Python {platform.python_version()}, torch {torch.__version__}, {arguments.device}")
    arguments.folder.mkdir(parents=True, exist_ok=True)
    gc.freeze()  # or the collection before each contender would outlast the quick ones
    for name in arguments.only:
        with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
            SUITES[name](Path(folder), arguments.rounds, arguments.device)
        if arguments.json:
            arguments.json.write_text(json.dumps(measure.RECORDED, indent=2))


if __name__ == "__main__":
    main()

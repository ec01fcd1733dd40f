"""As torchrun, but the ranks are forked after the slow imports, which take longer than most scripts' cases."""

import gc
import importlib
import importlib.util
import multiprocessing
import multiprocessing.connection
import os
import runpy
import socket
import sys

# By a word in the script's name.
IMPORTS = {
    "": ["torch._dynamo", "torch.distributed.fsdp", "pytest"],
    "sharded": ["deepspeed", "deepspeed.runtime.zero.muon.muon_optimizer", "torch.distributed.checkpoint"],
    "accelerators": ["accelerate"],
    "lightnings": ["lightning"],
    "trainers": ["transformers.trainer", "transformers.models.gpt2.modeling_gpt2", "peft"],
}


def as_rank(rank, count, port):
    numbers = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count, "MASTER_PORT": port}
    os.environ |= {name: str(number) for name, number in numbers.items()} | {"MASTER_ADDR": "127.0.0.1"}
    runpy.run_path(sys.argv[0], run_name="__main__")


def launch(count):
    if hasattr(os, "SCHED_BATCH"):  # with few cores, gloo's threads would keep preempting the ones they wait for
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    gc.disable()
    for word, names in IMPORTS.items():
        for name in names if word in os.path.basename(sys.argv[0]) else ():
            if importlib.util.find_spec(name.partition(".")[0]):
                importlib.import_module(name)
    gc.freeze()
    gc.enable()
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    ranks = [multiprocessing.get_context("fork").Process(target=as_rank, args=(n, count, port)) for n in range(count)]
    for rank in ranks:
        rank.start()
    while (alive := [rank for rank in ranks if rank.is_alive()]) and not any(rank.exitcode for rank in ranks):
        multiprocessing.connection.wait([rank.sentinel for rank in alive], timeout=1)
    for rank in alive:
        rank.join(5)
        rank.kill()
    return any(rank.exitcode != 0 for rank in ranks)


if __name__ == "__main__":
    count, sys.argv = int(sys.argv[1]), sys.argv[2:]
    sys.exit(launch(count))

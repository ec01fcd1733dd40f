"""Kills a run with SIGKILL at random moments until it gets through, and compares it with an unbroken one.

Each life is forked, which spares it the seconds that importing torch takes.
"""

import itertools
import multiprocessing
import os
import random
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

import safeckpt
from tests.support.compare import assert_same
from tests.support.runs import outcome, train, training_state

folder, ranks = Path(sys.argv[1]), int(sys.argv[2])
context = multiprocessing.get_context("fork")
lives = itertools.count()
torch.optim.AdamW([torch.zeros(1)])  # which imports the rest of torch


def live(name, rank, life, seed, started):
    if ranks > 1:
        dist.init_process_group("gloo", f"file://{folder}/store-{life}", rank=rank, world_size=ranks)
    state = training_state(seed, workers=life % 2, width=2048)
    train(folder / name, state, epochs=10 * ranks, every=1, keep_last=1, each_step=lambda _: started.set())
    safeckpt.save(outcome(state), folder / f"{name}-{rank}")
    if ranks > 1:
        dist.barrier()


def launch(name, seed, seconds):
    """Whether it got through. The time counts from the first step, or from the start if it is negative."""
    started, life = context.Event(), next(lives)
    processes = [context.Process(target=live, args=(name, rank, life, seed, started)) for rank in range(ranks)]
    for process in processes:
        process.start()
    while seconds > 0 and processes[0].is_alive() and not started.wait(0.01):
        pass
    deadline = time.monotonic() + abs(seconds)
    for process in processes:
        process.join(max(0, deadline - time.monotonic()))
    assert all(process.exitcode in (None, 0) for process in processes)
    for process in random.sample(processes, ranks):
        process.kill()
    for process in processes:
        process.join()
    return all(process.exitcode == 0 for process in processes)


began = time.monotonic()
assert launch("unbroken", 0, 300)
tenth = (time.monotonic() - began) / 10
kills = 0
while not launch("killed", kills if safeckpt.latest(folder / "killed") else 0, random.uniform(-tenth / 3, tenth)):
    kills += 1
for rank in range(ranks):
    assert_same(safeckpt.load(folder / f"killed-{rank}"), safeckpt.load(folder / f"unbroken-{rank}"))
assert set(os.listdir(folder / "killed")) <= {"checkpoint-59", "checkpoint-60"}
assert kills >= 3
print(f"identical after {kills} kills")

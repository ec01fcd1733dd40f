"""A run for torchrun to restart: because a rank dies in the first attempt, or because nodes come and go."""

import itertools
import os
import signal
import sys
import time
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

import safeckpt
from safeckpt.distributed import ranks
from tests.support.runs import small_state, train, training_state

folder, mode = Path(sys.argv[1]), sys.argv[2]
is_restart = os.environ["TORCHELASTIC_RESTART_COUNT"] != "0"
dist.init_process_group("gloo")
rank, count = dist.get_rank(), dist.get_world_size()


def note(step):
    if rank == 0:
        with open(folder / "attempts", "a") as file:
            print(f"{count} ranks from {step}", file=file)


def before_step(step, calls=itertools.count()):  # noqa: B008
    if not next(calls):
        note(step - 1)
    if step == 5 and rank == 1 and not is_restart:
        os.kill(os.getpid(), signal.SIGKILL)


if mode == "die":
    del os.environ["TORCH_GLOO_LAZY_INIT"]  # which is for the default group alone
    # Both on the way to each meeting, and between that and connecting.
    pause, meet = partial(time.sleep, 1 * (is_restart and rank == int(sys.argv[3]))), ranks.meet
    ranks.meet = lambda *arguments: (pause(), meet(*arguments), pause())[1]
    with safeckpt.Checkpointer(folder / "first", small_state()):  # before the default group, as if that were NCCL's
        ranks.meet = meet
    train(folder / "run", training_state(seed=int(is_restart)), every=1, background=False, each_step=before_step)
    train(folder / "unbroken", training_state(), every=1)
    dist.barrier()
else:
    with safeckpt.Checkpointer(folder / "run", state := {"count": torch.zeros(())}, every=2, keep_last=2) as ckpt:
        note(start := ckpt.resume())
        assert state["count"] == start
        for step in range(start + 1, 3000):
            state["count"] += 1
            time.sleep(0.1)
            ckpt.maybe_save(step)
dist.destroy_process_group()

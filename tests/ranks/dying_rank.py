"""Started by hand for each of two ranks, since torchrun would end the survivor: rank 1 dies while it writes."""

import os
import signal
import sys
from pathlib import Path

import pytest
import torch.distributed as dist

import safeckpt
from safeckpt.training import writing
from tests.support.sharded import save_run, state_under, take_steps

folder, rank = Path(sys.argv[1]), int(sys.argv[2])
dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
save_run(folder / "run", state := take_steps(state_under("fsdp2"), 1), 1)
write = writing.write_values


def die_in_the_pieces(sink, *arguments):
    write(sink, *arguments)
    if "optimizer.pieces" in sink.name:
        os.kill(os.getpid(), signal.SIGKILL)


if rank == 1:
    writing.write_values = die_in_the_pieces
with pytest.raises(safeckpt.CheckpointError, match="Rank 1 did not join the writing of step 2"):
    save_run(folder / "run", state, 2, keep_last=1)
print("rank 0 has raised", flush=True)
os._exit(0)  # the default group cannot be closed without its other half

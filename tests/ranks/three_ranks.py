"""From three ranks on, the order in which gradients are added shows in the weights."""

import sys
from pathlib import Path

import torch.distributed as dist

from tests.support.compare import assert_same
from tests.support.runs import outcome, train, training_state

folder = Path(sys.argv[1])
dist.init_process_group("gloo")
train(folder / "unbroken", unbroken := training_state(width=64), epochs=4)
for stop in (1, 2, 5):  # before DDP has its final buckets, before it has logged them, and after
    train(folder / str(stop), training_state(width=64), epochs=4, every=1, stop=stop)
    train(folder / str(stop), training_state(1, width=64), epochs=4, every=1, stop=stop + 1)
    train(folder / str(stop), resumed := training_state(2, width=64), epochs=4)
    assert_same(outcome(resumed), outcome(unbroken))
dist.barrier()
dist.destroy_process_group()

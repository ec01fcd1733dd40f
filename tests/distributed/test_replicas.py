import numpy as np
import pytest
import torch

from safeckpt.core.flatten import flatten
from safeckpt.core.tensors import transfer
from safeckpt.distributed.replicas import fingerprint


def test_any_difference_changes_the_fingerprint():
    grid = torch.arange(6.0).view(2, 3)
    states = [
        grid,
        grid.flip(0),
        grid.view(3, 2),
        grid.t(),
        grid.flip(0).t(),
        grid.numpy(),
        np.ones(6),
        [grid, 1],
        [grid, 2],
    ]
    assert len({fingerprint(flatten(state)) for state in states}) == len(states)
    assert fingerprint(flatten(grid.clone())) == fingerprint(flatten(grid))
    assert fingerprint(flatten(grid + 1), skipped={0}) == fingerprint(flatten(grid), skipped={0})


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.uint8])
@pytest.mark.parametrize("view", [lambda t: t, lambda t: t.t(), lambda t: t.view(-1)[1:9], lambda t: t[0, 0]])
def test_a_sum_of_bits_sees_one_changed_value(dtype, view):
    first, second = (view(torch.ones(4, 8, dtype=dtype)) for _ in range(2))
    assert len(set(transfer.sums_of_bits([first, second]))) == 1
    second[(0,) * second.dim()] = 2
    assert len(set(transfer.sums_of_bits([first, second]))) == 2

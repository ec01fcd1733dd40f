"""Run on two ranks: saves under DDP, which wait for no other rank."""

import copy

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import safeckpt
from tests.support.cases import case, rank, run_cases
from tests.support.compare import assert_same
from tests.support.models import Tied


def wrapped():
    torch.manual_seed(0)
    model = Tied()
    expected, ddp = copy.deepcopy(model).state_dict(), DistributedDataParallel(model)
    assert safeckpt.unwrap(ddp) is model
    return ddp, expected


@case()
def rank_0_saves_without_the_other(root):
    ddp, expected = wrapped()
    if rank == 0:
        safeckpt.save(torch.compile(ddp, backend="eager"), root / "alone")
        assert_same(safeckpt.load(root / "alone"), expected)


@case()
def every_rank_saves_to_one_file(root):
    ddp, expected = wrapped()
    for _ in range(10):
        safeckpt.save(ddp, root / "all")
        dist.barrier()
        assert_same(dict(safeckpt.load(root / "all")), dict(expected))
        dist.barrier()
    safeckpt.load_into(target := DistributedDataParallel(Tied()), root / "all")
    assert_same(target.module.state_dict(), expected)
    assert [path.name for path in root.iterdir()] == ["all"]


@case()
def every_rank_saves_to_one_folder(root):
    ddp, expected = wrapped()
    for _ in range(5):
        safeckpt.save(ddp, root / "sharded", max_shard_size=200)
        safeckpt.load_into(target := Tied(), root / "sharded")
        assert_same(target.state_dict(), expected)
    dist.barrier()
    assert [path.name for path in root.iterdir()] == ["sharded"]


if __name__ == "__main__":
    run_cases()

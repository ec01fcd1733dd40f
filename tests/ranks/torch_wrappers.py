"""Run on two ranks: DDP, both FSDPs, and what each may save."""

import copy
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, StateDictType, fully_shard
from torch.nn.parallel import DistributedDataParallel

import safeckpt
from tests.support.compare import assert_same
from tests.support.models import Tied

folder = Path(sys.argv[1])
dist.init_process_group("gloo")
torch.manual_seed(0)
model = Tied()
expected = copy.deepcopy(model).state_dict()


def assert_saves_whole(value):
    """Every rank saves to one path."""
    safeckpt.save(value, folder / "all")
    dist.barrier()
    assert_same(dict(safeckpt.load(folder / "all")), dict(expected))
    dist.barrier()


def assert_refused(value, pattern):
    with pytest.raises(safeckpt.UnsupportedValueError, match=pattern):
        safeckpt.save(value, folder / "refused")


ddp = DistributedDataParallel(model)
assert safeckpt.unwrap(ddp) is model
if dist.get_rank() == 0:  # must not wait for the other rank
    safeckpt.save(torch.compile(ddp, backend="eager"), folder / "alone")
    assert_same(safeckpt.load(folder / "alone"), expected)
for _ in range(10):
    assert_saves_whole(ddp)

for _ in range(5):
    safeckpt.save(ddp, folder / "sharded", max_shard_size=200)
    target = Tied()
    safeckpt.load_into(target, folder / "sharded")
    assert_same(target.state_dict(), expected)
target = DistributedDataParallel(Tied())
safeckpt.load_into(target, folder / "all")
assert_same(target.module.state_dict(), expected)


def assert_not_loaded_into(target):
    with pytest.raises(safeckpt.UnsupportedValueError, match="before FSDP or DeepSpeed wraps it"):
        safeckpt.load_into(target, folder / "all")


for original_parameters in (False, True):
    options = {"device_id": torch.device("cpu"), "use_orig_params": original_parameters}
    inner = copy.deepcopy(model)
    inner.body = FullyShardedDataParallel(inner.body, **options)
    fsdp = FullyShardedDataParallel(inner, **options)
    assert sum(p.numel() for p in fsdp.parameters()) < sum(p.numel() for p in model.parameters())
    FullyShardedDataParallel.set_state_dict_type(fsdp, StateDictType.LOCAL_STATE_DICT)
    safeckpt.save(fsdp, folder / "fsdp")
    dist.barrier()
    assert_same(dict(sorted(safeckpt.load(folder / "fsdp").items())), dict(sorted(expected.items())))
    assert FullyShardedDataParallel.get_state_dict_type(fsdp).state_dict_type is StateDictType.LOCAL_STATE_DICT
    assert type(safeckpt.unwrap(fsdp)) is Tied
    assert_not_loaded_into(fsdp)
    assert_refused(safeckpt.unwrap(fsdp), "outermost FSDP wrapper")
    assert_refused({"opt": torch.optim.AdamW(fsdp.parameters())}, r"'opt'.*one rank's part")

sharded = copy.deepcopy(model)
fully_shard(sharded, mesh=init_device_mesh("cpu", (2,)))
assert_not_loaded_into(sharded)
assert_refused(sharded, r"'embed.weight'.*DTensor.*get_model_state_dict")
assert_saves_whole(get_model_state_dict(sharded, options=StateDictOptions(full_state_dict=True)))

dist.barrier()
assert sorted(path.name for path in folder.iterdir()) == ["all", "alone", "fsdp", "sharded"]
dist.destroy_process_group()
print("passed")

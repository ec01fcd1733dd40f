"""Run on two ranks: real DeepSpeed engines, and ZeRO-3's empty placeholders."""

import copy
import sys
from pathlib import Path

import deepspeed
import pytest
import torch
import torch.distributed as dist

import safeckpt
from tests.support.compare import assert_same
from tests.support.models import Tied

folder = Path(sys.argv[1])
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # spares a long C++ build
deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
path = folder / f"rank-{dist.get_rank()}"
torch.manual_seed(0)
model = Tied()
model.token = torch.nn.Parameter(torch.rand(4))
model.register_buffer("really_empty", torch.empty(0))
expected = copy.deepcopy(model).state_dict()


def engine_at(stage):
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "optimizer": {"type": "AdamW", "params": {"torch_adam": True}},
        "zero_optimization": {"stage": stage, "stage3_param_persistence_threshold": 0},
    }
    inner = copy.deepcopy(model)
    return deepspeed.initialize(model=inner, model_parameters=inner.parameters(), config=config)[0]


def assert_refused(value, pattern):
    with pytest.raises(safeckpt.UnsupportedValueError, match=pattern):
        safeckpt.save(value, path)


engine = engine_at(2)
assert safeckpt.unwrap(engine) is engine.module
if dist.get_rank() == 0:  # must not wait for the other rank
    safeckpt.save(engine, path)
    assert_same(safeckpt.load(path), expected)
assert_refused({"opt": engine.optimizer}, r"'opt'.*one rank's part")
safeckpt.save(model, path)
with pytest.raises(safeckpt.UnsupportedValueError, match="its own copy"):  # which the next step would restore
    safeckpt.load_into(engine, path)

engine = engine_at(3)
assert engine.module.embed.weight.shape == (0,)
assert_refused({"model": engine}, r"'model.token'.*ZeRO-3.*GatheredParameters")
assert_refused(engine.module.state_dict(), r"'token', 'embed.weight'.*ZeRO-3.*GatheredParameters")
assert_refused({"renamed": engine.module.token.detach()}, r"'renamed'.*ZeRO-3")
assert_refused(dict(engine.named_parameters()), "ZeRO-3")
safeckpt.save({"really_empty": engine.module.really_empty}, path)
with deepspeed.zero.GatheredParameters(list(engine.parameters())):
    safeckpt.save(engine, path)
assert_same(safeckpt.load(path), expected)

dist.barrier()
dist.destroy_process_group()
print("passed")

"""Having Accelerate and the Trainer use DeepSpeed and FSDP on a CPU, where they would quietly fall back to DDP."""

import contextlib
import os
from unittest import mock

import torch.distributed as dist
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel

from tests.support.accelerators import accelerate
from tests.support.sharded import is_engine


@contextlib.contextmanager
def engine_on_cpu(kind):
    types = accelerate.DistributedType
    backend = "gloo", types.MULTI_CPU if kind.startswith("zero") else types.MULTI_GPU
    if kind.startswith("zero"):
        import deepspeed

        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # spares a long C++ build
    # As `accelerate launch` sets it. transformers 4 has no argument for it.
    launched = {"FSDP_VERSION": kind[-1]} if kind.startswith("fsdp") else {}
    barrier = dist.barrier
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    with (
        mock.patch.dict(os.environ, ACCELERATE_TORCH_DEVICE="cpu", **launched),
        mock.patch.object(accelerate.PartialState, "_prepare_backend", return_value=backend),
        mock.patch.object(dist, "barrier", lambda group=None, **_: barrier(group)),
    ):
        yield
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


def deepspeed_config(kind, **more):
    return {
        "train_micro_batch_size_per_gpu": "auto",
        "gradient_accumulation_steps": "auto",
        "zero_optimization": {"stage": int(kind[4]), "stage3_param_persistence_threshold": 0},
        "bf16": {"enabled": kind.endswith("bf16")},
        "zero_allow_untested_optimizer": True,
    } | more


def assert_runs_under(kind, model):
    if kind.startswith("zero"):
        assert is_engine(model) and model.zero_optimization_stage() == int(kind[4])
        assert model.bfloat16_enabled() == kind.endswith("bf16")
    else:
        assert isinstance(model, FSDPModule if kind == "fsdp2" else FullyShardedDataParallel)

"""Run on two ranks, and then on three: incremental saves under each engine."""

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.nn.parallel import DistributedDataParallel

import safeckpt
from tests.support.cases import case, folder, logged, rank, run_cases
from tests.support.compare import assert_same
from tests.support.incremental import network, sharing
from tests.support.sharded import engine_for, is_engine

KINDS = ["ddp", "fsdp2", "fsdp1", "zero2", "zero3"]


def state_under(kind, seed):
    model = network(seed)
    if kind == "fsdp2":
        fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    elif kind == "fsdp1":
        model = FullyShardedDataParallel(model, device_id=torch.device("cpu"), use_orig_params=True)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad])
    if kind.startswith("zero"):
        return {"model": engine_for(model, int(kind[-1]), optimizer=optimizer)}
    return {"model": DistributedDataParallel(model) if kind == "ddp" else model, "optimizer": optimizer}


def train(root, state, steps):
    """Also saves each step in full beside it. Returns the steps that wrote little."""
    model, written = state["model"], {}

    def note(saved):
        written[saved.step] = saved.bytes_written / saved.nbytes

    with (
        safeckpt.Checkpointer(root / "run", state, incremental=True, keep_last=2, on_commit=note) as ckpt,
        safeckpt.Checkpointer(root / "full", state, keep_last=2) as full,
    ):
        assert ckpt.resume() == steps[0] - 1
        for step in steps:
            loss = model(torch.randn(4, 256) + rank).square().mean()
            if is_engine(model):
                model.backward(loss)
                model.step()
            else:
                loss.backward()
                state["optimizer"].step()
                state["optimizer"].zero_grad()
            ckpt.save(step)
            full.save(step)
    for step in steps[-2:] if rank == 0 else ():
        assert safeckpt.verify(root / "run" / f"checkpoint-{step}").ok
        assert_same(*(safeckpt.load(root / name / f"checkpoint-{step}") for name in ("run", "full")))
    return rank == 0 and sharing(written)


@case(*KINDS)
def shares_from_the_third_save_on_and_after_a_restart(kind):
    assert train(folder / kind, state_under(kind, 0), [1, 2, 3]) in (False, [3])
    assert train(folder / kind, state_under(kind, 1), [4, 5]) in (False, [4, 5])
    assert not [line for line in logged if "resume() was not called" not in line], logged


@case("fsdp2", "zero3", thorough=["ddp", "fsdp1"], ranks=3)
def shares_again_after_resharding(kind):
    before = safeckpt.load(folder / kind / "full" / "checkpoint-5")["model"]
    dist.barrier()
    shared = train(folder / kind, state_under(kind, 2), [6, 7, 8])
    assert shared in (False, [6, 7, 8] if kind == "ddp" else [8]), shared
    assert_same(safeckpt.load(folder / kind / "run" / "checkpoint-8")["model"]["9.weight"], before["9.weight"])


if __name__ == "__main__":
    run_cases()

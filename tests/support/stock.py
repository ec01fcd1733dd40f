"""Checkpoints as DeepSpeed and torch write them without safeckpt, beside the live state that they were written from."""

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict

import safeckpt
from tests.support.compare import assert_same
from tests.support.sharded import MOMENTS, is_engine, state_under, take_steps, whole


def write_dcp(state, folder, **options):
    model, optimizer = get_state_dict(state["model"], state["optimizer"])
    saved = {"model": model, "optimizer": optimizer, "scheduler": state["scheduler"].state_dict()}
    dcp.save(saved, checkpoint_id=folder, **options)


def write_rank_files(state, folder):
    """With verl's names."""
    folder.mkdir(exist_ok=True)
    end = f"world_size_{dist.get_world_size()}_rank_{dist.get_rank()}.pt"
    torch.save(state["model"].state_dict(), folder / f"model_{end}")
    torch.save(state["optimizer"].state_dict(), folder / f"optim_{end}")
    torch.save(state["scheduler"].state_dict(), folder / f"scheduler_{end}")


def write(state, folder, form="dcp", **options):
    """The live state goes to a file beside the folder."""
    if is_engine(state["model"]):
        state["model"].save_checkpoint(folder, **options)
    else:
        {"dcp": write_dcp, "files": write_rank_files}[form](state, folder, **options)
    live = whole(state)
    if dist.get_rank() == 0:
        torch.save(live, f"{folder}.live")
    dist.barrier()


def live_state(folder):
    return torch.load(f"{folder}.live")


def plain_resumed(folder):
    state = take_steps(state_under("plain", seed=5), 1)
    safeckpt.load_into(state, folder)
    return state


def assert_loads_as_live(folder, live=None):
    """Each rank has its own batch statistics, and the files have any one's."""
    live, loaded = live or live_state(folder), safeckpt.load(folder)
    assert loaded["model"].keys() == live["weights"].keys()
    for name, value in live["weights"].items():
        if "running" not in name:
            assert_same(loaded["model"][name], value)
    assert loaded["scheduler"]["last_epoch"] == live["rates"][1]
    assert len(loaded["optimizer"]["state"]) == len(live["moments"])
    assert all(set(each) == {"step", *MOMENTS} for each in loaded["optimizer"]["state"].values())

"""Two real ranks under FSDP2, beside torch.distributed.checkpoint. It launches itself on them."""

import os
import shutil
import subprocess
import sys
import warnings
from collections import ChainMap
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist

import safeckpt
from benchmarks import workloads
from benchmarks.measure import evict, extra_memory, interleaved, report_ratio, verdict, warm

RANKS = 2
SLACK_MIB = 128


def on_ranks(folder: Path, rounds: int, device: str) -> None:
    launch(__name__, folder, rounds, torch.device(device).type)


def launch(module: str, *arguments: object, quiet: bool = False, ranks: int = RANKS) -> None:
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nnodes", "1", "--nproc-per-node", str(ranks)]
    loopback = ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]
    threads = str(max(1, (os.cpu_count() or 1) // ranks))
    command = [*launcher, *loopback, "-m", module, *map(str, arguments)]
    sys.stdout.flush()
    variables = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": threads}
    subprocess.run(command, check=True, env=variables, stdout=subprocess.DEVNULL if quiet else None)


def sharded_state(device_type: str) -> dict:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    whole = torch.nn.Sequential(workloads.transformer(layers=6, vocabulary=24_000))  # 1.2 GB with AdamW's state
    model = fully_shard(whole, mesh=init_device_mesh(device_type, (RANKS,)))
    return {"model": model, "optimizer": stepped_adamw(model)}


def stepped_adamw(model: torch.nn.Module) -> torch.optim.AdamW:
    optimizer = torch.optim.AdamW(model.parameters(), foreach=False)
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    optimizer.step()
    optimizer.zero_grad()
    return optimizer


def by_all(action: Callable[[], object]) -> Callable[[], None]:
    """It lasts until the slowest rank is done."""

    def act() -> None:
        action()
        dist.barrier()

    return act


def on_first(action: Callable[[], object]) -> None:
    if dist.get_rank() == 0:
        action()
    dist.barrier()


def save_ours(root: Path, state: dict, *, background: bool = False) -> None:
    with safeckpt.Checkpointer(root, state, background=background) as ckpt:
        ckpt.save(1)


def resume_ours(root: Path, state: dict) -> None:
    with safeckpt.Checkpointer(root, state) as ckpt:
        assert ckpt.resume() == 1


def speed(folder: Path, state: dict, rounds: int, module: torch.nn.Module | None = None) -> None:
    """DCP takes a stage's `module` in its place, and the optimizer flattened by names, as torchtitan has it."""
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict

    ours, theirs = folder / "ours", folder / "theirs"
    options = StateDictOptions(flatten_optimizer_state_dict=module is not None)
    live = state["model"] if module is None else module, state["optimizer"]

    def for_dcp() -> dict:
        return dict(zip(state, get_state_dict(*live, options=options), strict=True))

    def save_theirs(threads: int) -> None:
        dcp.save(for_dcp(), storage_writer=dcp.FileSystemWriter(theirs, thread_count=threads))

    def load_theirs() -> None:
        dcp.load(loaded := for_dcp(), checkpoint_id=theirs)
        set_state_dict(*live, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"], options=options)

    def root_of(name: str) -> Path:
        return ours if name.startswith("Checkpointer") else theirs

    def clear(name: str) -> None:
        on_first(lambda: (shutil.rmtree(root_of(name), ignore_errors=True), os.sync()))

    sizes: list = [None] * dist.get_world_size()
    dist.all_gather_object(sizes, {name: 3 * each.nbytes for name, each in live[0].named_parameters()})
    print(f"Save {sum(ChainMap(*sizes).values()) / 1e9:.2f} GB from {len(sizes)} ranks")
    peers = {"dcp.save": by_all(lambda: save_theirs(1)), "dcp.save, 4 threads": by_all(lambda: save_theirs(4))}
    medians = interleaved({"Checkpointer.save": by_all(lambda: save_ours(ours, state)), **peers}, clear, rounds)
    report_ratio(medians, "Checkpointer.save", list(peers), target=1)
    contenders = {"Checkpointer.resume": by_all(lambda: resume_ours(ours, state)), "dcp.load": by_all(load_theirs)}
    for title, condition in (("cold", evict), ("warm", warm)):

        def prepare(name: str, do: Callable[[Path], None] = condition) -> None:
            on_first(lambda: [do(path) for path in root_of(name).rglob("*") if path.is_file()])

        print(f"Load on {len(sizes)} ranks, {title}")
        report_ratio(interleaved(contenders, prepare, rounds), "Checkpointer.resume", ["dcp.load"], target=1)
    for name in contenders:
        clear(name)


def memory(folder: Path, state: dict) -> None:
    """First, while the allocator has little freed memory to use again."""
    parameters = list(state["model"].parameters())
    shard, largest = 3 * sum(p.to_local().nbytes for p in parameters) / 2**20, max(p.nbytes for p in parameters) / 2**20
    print(f"Memory beyond a rank's shard of {shard:.0f} MiB, with a largest tensor of {largest:.0f} MiB")
    actions = {
        "Checkpointer.save": lambda: save_ours(folder / "run", state),
        "Checkpointer.resume": lambda: resume_ours(folder / "run", state),
        "save, gathered into one file": lambda: safeckpt.save(state, folder / "whole"),
        "load_into, from that file": lambda: safeckpt.load_into(state, folder / "whole"),
        "convert, in one process": lambda: on_first(
            lambda: safeckpt.convert(folder / "run/checkpoint-1", folder / "whole")
        ),
        "Checkpointer.save, background": lambda: save_ours(folder / "later", state, background=True),
    }
    for name, action in actions.items():
        extras = [0.0] * RANKS
        dist.all_gather_object(extras, extra_memory(action))
        target = round(largest + SLACK_MIB + shard * ("background" in name))
        print(f"  {name:<44} {max(extras):6.0f} MiB{verdict(max(extras), target)}")
    on_first(lambda: [*map(shutil.rmtree, (folder / "run", folder / "later")), (folder / "whole").unlink()])


def join(device_type: str) -> None:
    warnings.simplefilter("ignore")
    if device_type != "cpu":
        torch.accelerator.set_device_index(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("gloo" if device_type == "cpu" else None)
    sys.stdout = sys.stdout if dist.get_rank() == 0 else open(os.devnull, "w")  # noqa: SIM115


def main(folder: Path, rounds: int, device_type: str) -> None:
    join(device_type)
    state = sharded_state(device_type)
    memory(folder, state)
    speed(folder, state, rounds)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3])

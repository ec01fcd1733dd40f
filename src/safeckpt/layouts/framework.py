"""Judging the checkpoints of a stock Trainer or Accelerate, which have no manifest. No torch."""

import json
import os
import re
from collections.abc import Iterator
from typing import Any

from safeckpt.errors import RESTORE, CorruptCheckpointError, UnsafePickleError, some_of
from safeckpt.format.index import WEIGHT_NAMES
from safeckpt.format.manifest import MANIFEST, STATE_FOLDER
from safeckpt.layouts.faults import Fault
from safeckpt.layouts.huggingface import training_members
from safeckpt.layouts.native import UNFINISHED, View, has_manifest
from safeckpt.storage import fs

TRAINER_STATE = "trainer_state.json"
GUARD_FILES = ("optimizer.pt", "scheduler.pt")
"""In our checkpoints, these hold a note that no loader accepts."""
# Each tool writes this file last, or as good as last.
_MARKS = (TRAINER_STATE, "random_states_0.pkl")
_UNFINISHED = "checkpoint-is-incomplete.txt"
# DeepSpeed and FSDP keep the state in files and folders that start like this.
_SHARDED = ("global_step", "pytorch_model_fsdp", "zero_to_fp32.py")

_RANDOM = ("rng_state", "random_states")
_METRIC = re.compile(r"loss|best_metric|eval_(?!.*(runtime|per_second)$).*")

STOCK_VIEW = View(stock=True)


def is_stock(folder: str) -> bool:
    if has_manifest(folder) or has_lost_its_manifest(folder):
        return False
    return any(fs.is_file(fs.join(folder, mark)) for mark in _MARKS)


def is_cut_off(folder: str) -> bool:
    """Whether a stock Trainer began this checkpoint, and did not get as far as its state."""
    names = fs.listdir(folder)
    is_numbered = re.fullmatch(r"checkpoint-\d+", os.path.basename(fs.absolute(folder).rstrip("/")))
    return bool(is_numbered) and "training_args.bin" in names and TRAINER_STATE not in names


def has_lost_its_manifest(folder: str) -> bool:
    """Every checkpoint of ours has the random state in this file."""
    marks = (UNFINISHED, f"{STATE_FOLDER}/safeckpt_rng.safetensors")
    return not has_manifest(folder) and any(fs.is_file(fs.join(folder, name)) for name in marks)


def refuse_engines_own(folder: str) -> None:
    if found := [name for name in sorted(fs.listdir(folder)) if name.startswith(_SHARDED)]:
        raise UnsafePickleError(
            f"DeepSpeed or FSDP wrote {found[0]!r} in a layout of its own, which needs pickle and which "
            "safeckpt does not open. Finish that run without safeckpt, or start a new one from its weights.",
            path=folder,
        )


def check_stock(folder: str) -> None:
    """Raise if it lacks what a resume needs. No tensor file is opened."""
    if fault := next(gaps_in(folder, exact=False), None):
        raise CorruptCheckpointError(f"{fault.message} {RESTORE}")
    if fs.exists(fs.join(folder, TRAINER_STATE)):
        trainer_state(folder)


def gaps_in(folder: str, *, exact: bool) -> Iterator[Fault]:
    """`exact` also wants what a resume could do without, though it would not be the same."""
    names, members = fs.listdir(folder), training_members(folder, need_weights=False)
    if _UNFINISHED in names:
        yield Fault("unfinished", f"{folder}: it has {_UNFINISHED}, so it is half written.")
    elif not any(mark in names for mark in _MARKS):
        last = _MARKS["optimizer.bin" in names or os.path.basename(folder).startswith("checkpoint_")]
        yield Fault("unfinished", f"{folder}: it has no {last} (nor {MANIFEST}), so it is half written.")
        return
    of_engine = [path[len(folder) :] for path in engine_files(folder)]
    held = {*members, *(["model"] if of_engine or not set(names).isdisjoint(WEIGHT_NAMES) else [])}
    if any("optim" in name for name in of_engine):
        held |= {"optimizer", "scheduler"}
    needed = ["model", "optimizer", "scheduler"] if TRAINER_STATE in names else []
    if exact and not needed:  # Accelerate saves what it was given, which the run's other checkpoints show
        needed = [key for key in _held_by_others(folder) if key.startswith(("model", "optimizer", "scheduler"))]
    lacking = [key for key in needed if key not in held]
    ranks = sorted(
        int(key.rpartition("_")[2] if key[-1].isdigit() else 0) for key in members if key.startswith(_RANDOM)
    )
    lacking += ["random"] * (exact and (not ranks or ranks[-1] >= len(ranks)))
    if 0 < sum(name.endswith("_optim_states.pt") for name in of_engine) < len(ranks):
        lacking.append("optimizer")
    if lacking:
        cause = ", or was saved with save_only_model" * (TRAINER_STATE in names and "optimizer" in lacking)
        code = "no-optimizer" if "optimizer" in lacking else "missing-file"
        some = "some of " * bool(of_engine or (ranks and "random" in lacking))
        yield Fault(code, f"{folder}: it lacks {some}the {some_of(lacking)} state, so it is incomplete{cause}.")


def _held_by_others(folder: str) -> list[str]:
    """The entries of the checkpoint before this one."""
    root, name = fs.parent(path := fs.absolute(folder)), os.path.basename(path.rstrip("/"))
    stem = name.rstrip("0123456789")
    numbered = (re.fullmatch(rf"{re.escape(stem)}([0-9]+)", other) for other in fs.names_in(root) if stem != name)
    earlier = sorted(
        (int(match[1]), match[0]) for match in numbered if match and int(match[1]) < int(name[len(stem) :])
    )
    path = fs.join(root, earlier[-1][1]) if earlier else ""
    return list(training_members(path, need_weights=False)) if path and fs.is_folder(path) else []


def ranks_lost_since_the_last(folder: str) -> list[str]:
    """Random states that the checkpoint before has. A kill leaves that, and so does going on with fewer ranks."""
    members = training_members(folder, need_weights=False)
    return [key for key in _held_by_others(folder) if key.startswith(_RANDOM) and key not in members]


def engine_files(folder: str) -> list[str]:
    """Those in which DeepSpeed or FSDP keeps the state."""
    names = fs.listdir(folder)
    if not any(name.startswith(_SHARDED) for name in names):
        return []
    tops = [fs.join(folder, name) for name in names if name.startswith((*_SHARDED[:2], "optimizer_", "pytorch_model"))]
    inner = [fs.join(top, name) for top in tops if fs.is_folder(top) for name in fs.files_in(top)]
    return sorted([*inner, *(top for top in tops if "_fsdp" in os.path.basename(top) and fs.is_file(top))])


def trainer_state(folder: str) -> dict[str, Any]:
    try:
        state: dict[str, Any] = json.loads(fs.read(path := fs.join(folder, TRAINER_STATE)))
        state["global_step"] = int(state["global_step"])
    except (ValueError, TypeError, LookupError, RecursionError, OverflowError) as error:
        raise CorruptCheckpointError(
            f"this is not a valid trainer state ({error}).", path=path, advice=RESTORE
        ) from error
    return state


def trainer_metrics(state: dict[str, Any]) -> dict[str, float]:
    """The last value of each loss and score that a Trainer has logged."""
    history = state.get("log_history")
    logs = [log for log in history if isinstance(log, dict)] if isinstance(history, list) else []
    last = {key: value for log in (*logs, {"best_metric": state.get("best_metric")}) for key, value in log.items()}
    return {key: value for key, value in last.items() if type(value) is float and _METRIC.fullmatch(key)}

"""Which of Lightning's checkpoints a `fit` goes on from, when it is given none."""

import functools
import math
import os
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch

from safeckpt.errors import CorruptCheckpointError, MismatchError, Problem
from safeckpt.format.header import SIGNED_BYTES, is_signed
from safeckpt.integrations.lightning import sharded
from safeckpt.integrations.lightning.packages import is_a
from safeckpt.layouts.base import Depth, Purpose, Scope
from safeckpt.layouts.check import first_problem
from safeckpt.layouts.files.checks import archive_problems
from safeckpt.layouts.opening import open_checkpoint
from safeckpt.runtime.log import logger
from safeckpt.storage import fs
from safeckpt.storage.locations import path_of

KEY = "safeckpt"
"""In Lightning's checkpoint, for what the callback adds."""
_HAS_CHOSEN = "_safeckpt_has_chosen_version"
_VERSION = re.compile(r"version_\d+")


def _savers(trainer: Any) -> list[Any]:
    return [each for each in trainer.callbacks if is_a(each, "ModelCheckpoint")]


def _given_folders(trainer: Any) -> list[str]:
    """Those of the ModelCheckpoints, which settle them in their `setup`, after ours."""
    folders = [each.dirpath or each._ModelCheckpoint__resolve_ckpt_dir(trainer) for each in _savers(trainer)]
    resolved = getattr(trainer.strategy.checkpoint_io, "resolved", lambda folder: folder)
    return [path_of(resolved(os.fspath(folder))) or "" for folder in folders]


def note_numbering(loggers: Any) -> None:
    """A logger does not remember whether it chose its version, or was given one."""

    def noting(stock: Callable[[Any], int]) -> Callable[[Any], int]:
        @functools.wraps(stock)
        def choose(logger: Any) -> int:
            vars(logger)[_HAS_CHOSEN] = True
            return stock(logger)

        return choose

    for cls in (loggers.CSVLogger, loggers.TensorBoardLogger):
        cls._get_next_version = noting(cls._get_next_version)


def _root_of(folder: str, trainer: Any) -> str:
    """A logger gives each launch a new version_N, so earlier checkpoints lie beside this launch's."""
    version, is_chosen = fs.parent(folder), any(_HAS_CHOSEN in vars(each) for each in trainer.loggers)
    return fs.parent(version) if is_chosen and _VERSION.fullmatch(os.path.basename(version)) else folder


def roots_of(trainer: Any) -> list[str]:
    return list(dict.fromkeys(_root_of(folder, trainer) for folder in _given_folders(trainer)))


def _candidates(trainer: Any) -> Iterator[str]:
    suffixes = tuple(each.FILE_EXTENSION for each in _savers(trainer))
    for folder in _given_folders(trainer):
        root = _root_of(folder, trainer)
        versions = filter(_VERSION.fullmatch, fs.names_in(root))
        for each in (
            [folder]
            if root == folder
            else [fs.join(fs.join(root, name), os.path.basename(folder)) for name in versions]
        ):
            paths = (fs.join(each, name) for name in fs.names_in(each) if name.endswith(suffixes))
            yield from (path for path in paths if not os.path.basename(path).startswith(".") and not fs.is_link(path))


def _saved_at(path: str) -> float:
    """The time in the checkpoint, which outlasts a copy. For a file that has none, or is damaged, that of the file."""
    try:
        if sharded.is_ours(path) or (fs.is_file(path) and is_signed(fs.read(path, SIGNED_BYTES))):
            with open_checkpoint(path, wanted=sharded.REST.__eq__) as checkpoint:
                structure, node = checkpoint.structure, checkpoint.root
                for key in (*[sharded.REST] * fs.is_folder(path), KEY, "time"):
                    node = structure.by_label(node).get(key)
                if type(node) is float:
                    return node
    except CorruptCheckpointError:  # which its load will report
        pass
    return fs.modified_at(path) or 0


def resume(trainer: Any, start_from: Callable[[str | None], dict[str, Any]]) -> None:
    """`start_from` has Lightning read a checkpoint, and returns it. Its load is its check, so it is read once."""
    strategy, skipped = trainer.strategy, list[Problem]()
    newest_first = sorted(set(_candidates(trainer)), key=_saved_at, reverse=True) if trainer.is_global_zero else []
    for path in strategy.broadcast(list(map(str, newest_first))):
        problem = _problem_with(path, start_from, strategy)
        if strategy.reduce_boolean_decision(problem is None):
            if skipped and trainer.is_global_zero:
                logger.warning("%s %s is the newest valid checkpoint.", " ".join(p.message for p in skipped), path)
            if trainer.is_global_zero and str(fs.parent(path)) not in map(str, _given_folders(trainer)):
                logger.warning("Going on from %s, of an earlier launch. For a new run, log to another folder.", path)
            return
        skipped.append(problem or Problem("corrupt", path, "another rank could not load it."))
    if skipped and all(each.code == "no-optimizer" for each in skipped):
        raise MismatchError(
            f"{skipped[0].message} Nor has any other, so training cannot go on. To start from its weights, use "
            "load_from_checkpoint and another folder. To start from scratch, move them away or switch resume off."
        )
    if skipped:
        lines = [f"None of the {len(skipped)} checkpoints is usable.", *(each.message for each in skipped[:10])]
        way_on = "Restore one from a backup, or pass one as ckpt_path. To start from scratch, move them away."
        raise CorruptCheckpointError("\n  ".join([*lines, way_on]))
    start_from(None)


def _problem_with(path: str, start_from: Callable[[str], dict[str, Any]], strategy: Any) -> Problem | None:
    place = getattr(strategy.checkpoint_io, "resolved", lambda each: each)(path)
    if sharded.is_ours(place):
        found = first_problem(place, Scope(Depth.SIZES, Purpose.RESUME))
    elif fs.is_file(place) and not is_signed(fs.read(place, SIGNED_BYTES)):  # torch checks no CRC
        found = next((each for each in archive_problems(place, read_values=True) if not each.is_warning), None)
    else:
        found = Problem("unfinished", path, "it is empty.") if fs.is_folder(place) and not fs.names_in(place) else None
    try:
        checkpoint = {} if found else start_from(path)
    except CorruptCheckpointError as error:
        return error.problem
    if not found and "lr_schedulers" not in checkpoint:
        return Problem("no-optimizer", path, "it has no optimizer state, as with save_weights_only.")
    weights = checkpoint.get("state_dict", {})
    if name := next((name for name, value in weights.items() if _has_nan(value)), None):
        return Problem("nan-weights", path, f"it has NaN in {name!r}.")
    return found


def _has_nan(value: Any) -> bool:
    is_plain = type(value) is torch.Tensor and value.layout is torch.strided and value.is_floating_point()
    return is_plain and value.element_size() > 1 and value.numel() > 0 and math.isnan(value.max())

"""Opening and checking the files that were found, as one checkpoint."""

from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

from safeckpt.errors import OTHER_TOOL, CheckpointError, CorruptCheckpointError, Problem
from safeckpt.format.deferred import Unreadable
from safeckpt.layouts.engines.archives import Archives
from safeckpt.layouts.engines.dcp import read_dcp
from safeckpt.layouts.engines.names import DCP, ZERO, EngineFiles
from safeckpt.layouts.engines.rank_files import read_rank_files
from safeckpt.layouts.engines.zero import read_zero
from safeckpt.layouts.files import weight_checks
from safeckpt.layouts.files.checks import unchecked
from safeckpt.layouts.files.opener import Opener, Wanted
from safeckpt.layouts.torch_save.loader import flattened
from safeckpt.tensorio.read.checkpoint import Checkpoint
from safeckpt.tensorio.read.in_memory import as_checkpoint


def open_engines(name: str, found: list[EngineFiles], opener: Opener, wanted: Wanted | None, rank: int) -> Checkpoint:
    """A dict of their entries, of which those that are not `wanted` may be None."""
    return _opened(name, found, Archives(opener), wanted or (lambda _: True), rank)


def _opened(name: str, found: list[EngineFiles], archives: Archives, wanted: Wanted, rank: int | None) -> Checkpoint:
    """`rank` is None for a check."""
    state: Any = {}
    is_any_wanted = any(wanted(files.key) for files in found)
    for files in found:
        if files.format == ZERO:
            state = read_zero(files, archives, wanted, is_check=rank is None) | state
        elif files.key and is_any_wanted and not wanted(files.key):
            state[files.key] = None
        else:
            value = _value_of(files, archives, rank or 0)
            state = state | {files.key: _unwrapped(value, files.key)} if files.key else value
    flat, reason = flattened(state, archives.stand_ins, name), next(iter(archives.unchecked.values()), None)
    return as_checkpoint(name, found[0].format, flat, unchecked=reason, files=archives.sizes)


def _value_of(files: EngineFiles, archives: Archives, rank: int) -> Any:
    try:
        return read_dcp(files, archives) if files.format == DCP else read_rank_files(files, archives, rank)
    except CheckpointError as error:
        if error.code != OTHER_TOOL or files.key in ("", "model"):
            raise
        # FSDP1's optimizer, for one, lies in flat pieces beside weights that can be read.
        return Unreadable(error.problem.message, error.advice)


def _unwrapped(value: Any, key: str) -> Any:
    """Accelerate saves `{"model": ...}` in the model's folder."""
    stem = key.rstrip("0123456789").removesuffix("_")
    return value[stem] if type(value) is dict and list(value) == [stem] else value


def engine_problems(name: str, found: list[EngineFiles], *, read_values: bool, to_resume: bool) -> Iterator[Problem]:
    with ExitStack() as files:
        archives = Archives(Opener(files))
        checkpoint = _opened(name, found, archives, lambda _: True, None)
        for error in list(checkpoint.unreadable.values())[:1]:
            yield unchecked(name, f"{error.reason} Only its CRCs were checked.")
        if read_values:
            yield from _problems_of_values(checkpoint, archives, wants_finite=to_resume)
        for path, reason in archives.unchecked.items():
            yield unchecked(path, f"{reason}, so its values were not checked.")
        if to_resume and not checkpoint.structure.holds_optimizer_state(checkpoint.root):
            yield weight_checks.no_optimizer(name)


def _problems_of_values(checkpoint: Checkpoint, archives: Archives, *, wants_finite: bool) -> Iterator[Problem]:
    damage: list[CorruptCheckpointError] = []
    if wants_finite:
        entry = "model" if "model" in checkpoint.structure.by_label(checkpoint.root) else "state_dict"
        yield from weight_checks.nan_problems(checkpoint, damage.append, entry)
    else:
        checkpoint.check(damage.append)  # which also shows whether the files fit their metadata
    yield from (error.problem for error in (*damage, *archives.damage()))

"""Loading the checkpoint that all ranks can use."""

import contextlib
import logging
from collections import deque
from collections.abc import Callable, Mapping, MutableMapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from safeckpt.core.devices import Placement
from safeckpt.distributed.buckets import restore_buckets
from safeckpt.distributed.ranks import Ranks
from safeckpt.engine.filling.plan import PARTLY_WRITTEN, Plan
from safeckpt.engine.filling.targets import is_live, plan_entries
from safeckpt.engine.materialize import build
from safeckpt.engine.opening import open_checkpoint
from safeckpt.engine.progress import shown
from safeckpt.engine.training_folder import View, check_file, is_tensor_file, read_manifest
from safeckpt.errors import CheckpointError, CorruptCheckpointError, MismatchError, some_of
from safeckpt.format.manifest import BUCKETS, BUFFERS, OWN_ENTRIES, RNG, Manifest
from safeckpt.training.latest import evident_fault, none_usable, reason_of, warn_of_fallback
from safeckpt.training.rng import GlobalRandomState
from safeckpt.training.run_folder import RunFolder
from safeckpt.training.survey import Survey

logger = logging.getLogger("safeckpt")

_CALL = "resume()"


class Resume:
    def __init__(self, run: RunFolder, state: Mapping[str, Any], ranks: Ranks, progress: bool | None) -> None:
        self._run = run
        self._state = state
        self._ranks = ranks
        self._progress = progress
        self._touched = False

    def newest(self) -> int | None:
        """Load the newest sound checkpoint, and return its step. None if there is no checkpoint at all."""
        faults: dict[int, str] = {}
        for step in self._steps():
            if (fault := self._attempt(step, must_be_finite=True)) is None:
                self._ranks.on_first(_CALL, partial(self._set_aside, faults, step))
                return step
            faults[step] = fault
        if faults:
            # They stay where they are, so that the next launch does not take the root for an empty one.
            raise none_usable(self._run.root, faults, *[PARTLY_WRITTEN] * self._touched)
        return None

    def exactly(self, step: int) -> None:
        if step not in (steps := self._steps()):
            held = f"steps {some_of(steps, 10)}" if steps else "no checkpoint"
            raise CheckpointError(f"{self._run.path(step)} does not exist. {self._run.root} holds {held}.")
        if (fault := self._attempt(step, must_be_finite=False)) is not None:
            notes = [
                fault,
                "Without step=, resume() takes the newest sound checkpoint.",
                *[PARTLY_WRITTEN] * self._touched,
            ]
            raise CorruptCheckpointError(" ".join(notes))

    def _steps(self) -> list[int]:
        return list(self._ranks.on_first(_CALL, lambda: list(self._run.checkpoints())))

    def _set_aside(self, faults: Mapping[int, str], step: int) -> None:
        if faults:
            moved = {bad: f"{fault} It is now {self._run.set_aside(bad)}." for bad, fault in faults.items()}
            warn_of_fallback(moved, step, self._run.path(step))

    def _attempt(self, step: int, *, must_be_finite: bool) -> str | None:
        """Load one checkpoint, or say why it is unsound. Any other failure is raised on all ranks."""
        path = self._run.path(step)
        fault: str | None = self._ranks.on_first(
            _CALL, lambda: evident_fault(path, step, must_be_finite=must_be_finite)
        )
        if fault is not None:
            return fault
        with contextlib.ExitStack() as files, shown("Loading", path, self._progress):
            load = _Load(path, self._state, self._ranks, files)
            # No rank writes to its state before all have found that it fits, nor completes it before all have read.
            for phase in (load.plan, load.read):
                self._touched |= phase == load.read
                faults = self._ranks.together(_CALL, partial(_damage_found_by, phase))
                if any(faults):
                    return str(next(filter(None, faults)))
            self._ranks.together(_CALL, load.complete)
            load.settle_gradients()
        logger.info("Resumed from %s.", path)
        return None


def _damage_found_by(phase: Callable[[], None]) -> str | None:
    try:
        phase()
    except CorruptCheckpointError as error:
        return reason_of(error)
    return None


class _Load:
    """One rank's part in loading one checkpoint."""

    def __init__(self, path: str, state: Mapping[str, Any], ranks: Ranks, files: contextlib.ExitStack) -> None:
        self._path = path
        self._state = state
        self._ranks = ranks
        self._files = files
        self._warnings: list[str] = []

    def plan(self) -> None:
        self._manifest = manifest = read_manifest(self._path)
        checkpoint = self._files.enter_context(open_checkpoint(self._path, view=View(self._ranks.rank, True)))
        self._target = dict(self._state)
        if manifest.ranks != self._ranks.count:
            self._allow_other_rank_count(manifest)
        # A new rank keeps the random state that it has, or two ranks would draw the same numbers.
        nodes = checkpoint.structure.by_label(checkpoint.root) if self._ranks.rank < manifest.ranks else {}
        self._own = build(checkpoint, {key: nodes[key] for key in OWN_ENTRIES if key in nodes})
        self._plan = plan = Plan(checkpoint, Placement(None), strict=True)
        plan_entries(plan, self._target)
        if not isinstance(self._state, MutableMapping):
            fixed = [key for key, value in self._state.items() if not is_live(value)]
            plan.problems += [f"{key!r} cannot be replaced in a state that is read-only. Use a dict." for key in fixed]
        plan.check(lenient_way="To start a new run from part of it, use load_into and another root.")
        if unused := [key for key in manifest.entries if key not in self._state and key not in OWN_ENTRIES]:
            self._warnings.append(f"it holds {some_of(unused)}, which the state lacks, so that is not restored.")

    def _allow_other_rank_count(self, manifest: Manifest) -> None:
        change = f"it was saved by {manifest.ranks} ranks, and this run has {self._ranks.count}"
        own = [key for key, files in manifest.entries.items() if len(files) > 1 and key in self._state]
        if parted := [key for key in own if isinstance(self._state[key], (nn.Module, torch.optim.Optimizer))]:
            raise MismatchError(
                f"{self._path}: {change}. Each rank had its own {some_of(parted)}, so resume on {manifest.ranks} ranks."
            )
        shared = f" A new rank takes rank 0's {some_of(own)}." if own and manifest.ranks < self._ranks.count else ""
        self._warnings.append(f"{change}, so random numbers and batches will differ from an unbroken run's.{shared}")

    def read(self) -> None:
        manifest = self._manifest
        if self._ranks.rank == 0:  # such as a second adapter's
            entry_files = {name for files in manifest.entries.values() for name in files.values()}
            for name in filter(is_tensor_file, manifest.files.keys() - entry_files):
                check_file(self._path, manifest, name)
        self._plan.read(check_the_rest=True)

    def complete(self) -> None:
        self._plan.complete()
        survey = Survey(self._state)
        if BUFFERS in self._own:
            _restore_buffers(survey.buffers(), self._own[BUFFERS])
        if RNG in self._own:  # last, since a load hook may draw from it
            GlobalRandomState().load_state_dict(self._own[RNG])
        if isinstance(self._state, MutableMapping):
            self._state.update({key: _refilled(old, self._target[key]) for key, old in self._state.items()})
        for warning in self._warnings if self._ranks.rank == 0 else ():
            logger.warning("%s: %s", self._path, warning)

    def settle_gradients(self) -> None:
        """Once every rank has loaded, since DDP's own group takes part."""
        survey = Survey(self._state)
        if self._manifest.ranks == self._ranks.count:
            restore_buckets(survey.modules, self._own.get(BUCKETS, {}))
        for parameter in survey.parameters:  # any that are left belong to the run that was given up
            parameter.grad = None


def _refilled(old: Any, new: Any) -> Any:
    """The user may hold a list or a dict under a name of their own, and go on writing to it."""
    if old is new or type(old) is not type(new) or not isinstance(old, (dict, list, set, deque)):
        return new
    old.clear()
    (old.update if isinstance(old, (dict, set)) else old.extend)(new)
    return old


def _restore_buffers(buffers: Mapping[str, Tensor], saved: Mapping[str, Tensor]) -> None:
    """This rank's own values go over those that came with the weights."""
    for name in buffers.keys() & saved.keys():
        buffers[name].detach().copy_(saved[name])

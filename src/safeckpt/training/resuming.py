"""Loading the checkpoint that all ranks can use."""

import os
from collections.abc import Mapping
from functools import partial
from typing import Any

from safeckpt.distributed.ranks import Ranks
from safeckpt.errors import CheckpointError, CorruptCheckpointError, some_of
from safeckpt.layouts.check import evident_fault
from safeckpt.layouts.native import current, has_manifest
from safeckpt.restore.postcheck import PARTLY_WRITTEN
from safeckpt.runs.run_dir import RunFolder
from safeckpt.runs.selection import none_usable, thorough_fault, warn_of_fallback
from safeckpt.storage import fs
from safeckpt.training.loading import CALL, Load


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
                self._ranks.run_on_first(CALL, partial(self._set_aside, faults, step))
                return step
            faults[step] = fault
        if faults:
            # They stay where they are, so that the next launch does not take the root for an empty one.
            raise none_usable(self._run.root, faults, *[PARTLY_WRITTEN] * self._touched)
        return None

    def exactly(self, step: int) -> int:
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
        return step

    def _steps(self) -> list[int]:
        names = self._ranks.run_on_first(
            CALL, lambda: [(n, os.path.basename(p)) for n, p in self._run.checkpoints().items()]
        )
        self._paths = {step: fs.join(self._run.root, name) for step, name in names}
        return list(self._paths)

    def _set_aside(self, faults: Mapping[int, str], step: int) -> None:
        if faults:
            moved = {
                bad: f"{fault} It is now {self._run.set_aside(bad, self._paths[bad])}." for bad, fault in faults.items()
            }
            warn_of_fallback(moved, step, self._paths[step])

    def _attempt(self, step: int, *, must_be_finite: bool) -> str | None:
        """Load one checkpoint, or say why it is unsound. Any other failure is raised on all ranks."""
        path = current(self._paths[step])
        fault: str | None = self._ranks.run_on_first(
            CALL,
            lambda: (
                evident_fault(path, step, must_be_finite=must_be_finite)
                if has_manifest(path)
                else thorough_fault(path, step)
            ),
        )
        if fault is not None:
            return fault
        load = Load(path, self._state, self._ranks, whole=True, was_touched=self._touched)
        try:
            fault = load.attempt(self._progress)
        except CheckpointError as error:
            if not self._touched or load.touched:
                raise
            note = f"A newer checkpoint turned out to be damaged while it was being loaded. {PARTLY_WRITTEN}"
            raise type(error)(f"{error}\n  {note}") from error
        self._touched |= load.touched
        if fault is None:
            load.ready_for_training()
            load.restore_random_state()  # last, since a load hook may draw from it
        return fault

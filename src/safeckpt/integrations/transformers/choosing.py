"""Which checkpoint a Trainer goes on from."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

from safeckpt.errors import CheckpointError, CorruptCheckpointError, MismatchError, Problem
from safeckpt.integrations import automatic
from safeckpt.integrations.transformers.settings import Settings
from safeckpt.layouts.base import Layout
from safeckpt.runtime.switches import as_is_advice, is_taken_as_is
from safeckpt.storage.locations import on_disk
from safeckpt.training.mirror import USE_A_MIRROR
from safeckpt.training.run import Run


class FallBack(Exception):
    """The chosen checkpoint has turned out to be damaged, before any step was taken."""


class Choice:
    """So that the newest checkpoint is read once, its load is its check, where the Trainer can start over."""

    def __init__(self, run: Run, output_dir: str, *, can_start_over: bool) -> None:
        self._run, self._root = run, os.path.abspath(on_disk(output_dir, USE_A_MIRROR))
        self._damaged: dict[str, Problem] | None = {} if can_start_over else None
        self._chosen: Layout | None = None

    @property
    def path(self) -> str | None:
        return None if self._chosen is None else self._chosen.folder

    @property
    def is_open(self) -> bool:
        """Whether the load is to check the chosen checkpoint."""
        return self._damaged is not None

    def make(self, wanted: Any, settings: Settings, *, is_trial: bool) -> str | None:
        """`wanted` is `resume_from_checkpoint`."""
        is_optional = settings.resume and not is_trial
        if is_optional and not wanted:
            wanted = not (settings.resumes_once and automatic.is_later_stage(self._root))
        elif is_optional:
            automatic.note_begun(self._root)
        self._check_fetched(wanted)
        if wanted is None or wanted is False:
            return None
        if wanted is not True:
            self._damaged = None
            self._take(self._run.validate(on_disk(wanted, USE_A_MIRROR)))
        elif found := self._run.select_newest(self._root, self._damaged):
            self._take(found[1])
        elif not is_optional:
            raise ValueError(
                f"No valid checkpoint found in output directory ({self._root}). To resume only if there is one, use "
                "SafeCheckpointCallback(resume=True), or `safeckpt run --resume`."
            )
        return self.path

    def _check_fetched(self, wanted: Any) -> None:
        if (mirror := self._run.options.mirror) is None:
            return
        fetched, mirror.fetched = self._run.ranks.exchange("the start of training", mirror.fetched)[0], None
        if fetched and not wanted:
            raise CheckpointError(
                f"{fetched} has just been fetched from the mirror, and training is to start from scratch. Ask "
                "safeckpt.latest for a checkpoint after the Trainer is built, switch resume on, or give a new run "
                "another mirror."
            )

    def _take(self, checkpoint: Layout) -> None:
        if "optimizer" not in checkpoint.files and not is_taken_as_is(path := checkpoint.folder):
            raise MismatchError(
                f"{path} has no optimizer state, as with save_only_model, so training cannot go on from it exactly. "
                f"{as_is_advice(path)} To start a new run from its weights, call safeckpt.load_into(model, path)."
            )
        self._chosen = checkpoint

    @contextlib.contextmanager
    def loading(self, path: str) -> Iterator[None]:
        try:
            yield
        except CorruptCheckpointError as error:  # which all ranks get
            if self._damaged is None or self._chosen is None or path != self.path:
                raise
            self._damaged[self._chosen.path] = error.problem
            raise FallBack from error

    def fall_back(self) -> str | None:
        """The next older checkpoint, if the chosen one was found damaged."""
        if self._chosen is None or self._chosen.path not in (self._damaged or ()):
            return None
        found = self._run.select_newest(self._root, self._damaged)
        if found is None:
            raise CheckpointError("its checkpoints were removed during the resume. Start again.", path=self._root)
        self._take(found[1])
        return self.path

    def settle(self) -> None:
        """Training has begun, so any later damage is an error."""
        self._damaged = None

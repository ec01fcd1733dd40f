"""What transformers' Trainer writes without safeckpt, and the state file that it writes either way."""

import json
import os
import re
from collections.abc import Iterator
from typing import Any

from safeckpt.errors import Problem, damaged
from safeckpt.layouts.base import Scope
from safeckpt.layouts.framework import FrameworkCheckpoint
from safeckpt.storage import fs

TRAINER_STATE = "trainer_state.json"
ARGUMENTS = "training_args.bin"
GUARD_FILES = ("optimizer.pt", "scheduler.pt")
"""In our checkpoints these hold a note that no loader accepts, so that a plain Trainer cannot resume without them."""

_METRIC = re.compile(r"loss|best_metric|eval_(?!.*(runtime|per_second)$).*")


class TrainerCheckpoint(FrameworkCheckpoint):
    LAST_FILE = TRAINER_STATE
    WITHOUT_OPTIMIZER = ", or was saved with save_only_model"

    def matches(self) -> bool:
        return self.is_finished or self.is_training or self._is_cut_off

    @property
    def _is_cut_off(self) -> bool:
        is_numbered = re.fullmatch(r"checkpoint-\d+", os.path.basename(fs.absolute(self.path)))
        return bool(is_numbered) and ARGUMENTS in self.listing.names and not self.is_finished

    def _required_entries(self, *, exact: bool) -> list[str]:
        return ["model", "optimizer", "scheduler"] if self.is_finished else []

    def _problems_of_last_file(self, scope: Scope) -> Iterator[Problem]:
        return scope.if_renamed(self.path, trainer_state(self.path)["global_step"])


def trainer_state(folder: str) -> dict[str, Any]:
    try:
        state: dict[str, Any] = json.loads(fs.read(path := fs.join(folder, TRAINER_STATE)))
        state["global_step"] = int(state["global_step"])
    except (ValueError, TypeError, LookupError, RecursionError, OverflowError) as error:
        reason = f"this is not a valid trainer state ({error})."
        raise damaged(path, reason) from error
    return state


def best_step(folder: str) -> int | None:
    """That of the checkpoint which a Trainer called its best when it wrote this one."""
    state = trainer_state(folder) if fs.is_file(fs.join(folder, TRAINER_STATE)) else {}
    named = re.search(r"checkpoint-(\d+)$", str(state.get("best_model_checkpoint")))
    return int(named[1]) if named else step if type(step := state.get("best_global_step")) is int else None


def trainer_metrics(state: dict[str, Any]) -> dict[str, float]:
    """The last value of each loss and score that a Trainer has logged."""
    history = state.get("log_history")
    logs = [log for log in history if isinstance(log, dict)] if isinstance(history, list) else []
    last = {key: value for log in (*logs, {"best_metric": state.get("best_metric")}) for key, value in log.items()}
    return {key: value for key, value in last.items() if type(value) is float and _METRIC.fullmatch(key)}

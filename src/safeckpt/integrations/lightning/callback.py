"""`SafeCheckpointCallback`, which adds to a checkpoint what an exact resume needs."""

import contextlib
import functools
import time
from collections.abc import Mapping
from typing import Any

from safeckpt.integrations import automatic, hyperparameters
from safeckpt.integrations.lightning import choosing, loops, sharded
from safeckpt.integrations.lightning.choosing import KEY
from safeckpt.integrations.lightning.packages import Callback
from safeckpt.integrations.lightning.plugin import SafeCheckpointIO
from safeckpt.integrations.lightning.rank_states import RankStates


class SafeCheckpointCallback(Callback):  # type: ignore[misc]
    """Makes a resume exact, also in the middle of an epoch. Pass it in `callbacks=[...]`.

    Args:
        resume: Have a `fit` that is given no `ckpt_path` go on from the newest valid checkpoint, if there is one.
    """

    def __init__(self, *, resume: bool = False) -> None:
        self._resume, self._resumes_once = resume, False
        self._held = contextlib.ExitStack()
        self._loops: loops.Loops | None = None
        self._states: RankStates | None = None

    def add_installed(self, settings: Mapping[str, Any]) -> None:
        if not self._resume:
            self._resume, self._resumes_once = settings.get("resume", False), settings.get("resumes_once", False)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_held": contextlib.ExitStack(), "_loops": None, "_states": None}

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage != "fit" or self is not next(
            each for each in trainer.callbacks if isinstance(each, SafeCheckpointCallback)
        ):
            return
        loops.check(trainer)
        self._held.close()
        if self._states is not None:
            self._states.close()
        self._states = RankStates(trainer.world_size)
        self._loops = loops.Loops(trainer, self._held)
        # A Tuner's trial run is no training.
        if self._resume and not any(getattr(each, "_early_exit", False) for each in trainer.callbacks):
            roots = choosing.roots_of(trainer)
            if not (self._resumes_once and sum(map(automatic.is_later_stage, roots))):
                loops.when_given_no_checkpoint(trainer, self._held, functools.partial(choosing.resume, trainer))

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        plugin = trainer.strategy.checkpoint_io
        if isinstance(plugin, SafeCheckpointIO) and trainer.checkpoint_callbacks:
            owners = zip(hyperparameters.KEYS, (pl_module, trainer.datamodule), strict=True)
            given = {
                key: dict(owner.hparams)
                for key, owner in owners
                if owner is not None and isinstance(owner.hparams, dict)
            }
            plugin.check_early(given, writes_folders=sharded.writes_folders(trainer.strategy))

    def on_train_batch_end(self, trainer: Any, pl_module: Any, *arguments: Any) -> None:
        if self._loops is not None:
            self._loops.note_batch_end(arguments)

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if self._loops is None or self._states is None:
            return
        checkpoint[KEY] = {"time": time.time()}
        if (own := self._loops.state()) is not None:
            gradients = self._loops.gradients() if trainer.world_size == 1 else None
            checkpoint[KEY] |= {"ranks": self._states.gathered(own), "gradients": gradients}

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        saved = checkpoint.get(KEY, {})
        if self._loops is not None and self._states is not None and trainer.state.fn == "fit":
            own = self._states.own(saved["ranks"], trainer.global_rank) if "ranks" in saved else None
            self._loops.prepare(checkpoint, own, saved.get("gradients"))

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._held.close()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        if self._loops is not None:
            self._loops.keep_last_state()
        self._held.close()

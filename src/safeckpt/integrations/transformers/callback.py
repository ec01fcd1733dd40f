"""The callback, which is how the adapter gets hold of a Trainer."""

from collections.abc import Mapping
from datetime import timedelta
from typing import Any

from transformers import Trainer, TrainerCallback

from safeckpt.distributed.rank_groups import DEFAULT_TIMEOUT
from safeckpt.errors import CheckpointError
from safeckpt.integrations.needs import callers
from safeckpt.integrations.transformers import layer
from safeckpt.integrations.transformers.extra_state import checked_state
from safeckpt.integrations.transformers.settings import Settings
from safeckpt.storage.locations import StorageOptions
from safeckpt.training.committed import OnCommit
from safeckpt.training.mirror import mirror_at
from safeckpt.training.run import RunOptions


class SafeCheckpointCallback(TrainerCallback):
    """Has a Trainer save and resume through safeckpt. Pass it in `callbacks=[...]`, or call `attach`.

    Args:
        background: Write checkpoints while training goes on. `on_save` then fires before the folder exists.
        timeout: How long a rank waits for the others, in seconds or as a `timedelta`.
        progress: As for `safeckpt.save`.
        mirror: A URL or a second folder, to which each checkpoint is copied in the background. If it has a newer
            one than this machine, that is fetched when the Trainer is built.
        storage_options: For the mirror, as for `safeckpt.save`.
        on_commit: Called on the main process once a checkpoint is durable, as for `safeckpt.Checkpointer`.
        state: More to save in each checkpoint and to restore in place, such as `{"ema": ema}`, as for a Checkpointer.
        resume: Have a `train()` that is given no checkpoint go on from the newest valid one, if there is one.
        incremental: Write only the tensors that have changed, as for a Checkpointer.
    """

    def __init__(
        self,
        *,
        background: bool = False,
        timeout: float | timedelta = DEFAULT_TIMEOUT,
        progress: bool | None = None,
        mirror: str | None = None,
        storage_options: StorageOptions = None,
        on_commit: OnCommit | None = None,
        state: Mapping[str, Any] | None = None,
        resume: bool = False,
        incremental: bool = False,
    ) -> None:
        options = RunOptions(background, timeout, progress, mirror_at(mirror, storage_options), on_commit, incremental)
        self._settings = Settings(options, checked_state(state), resume)
        self._is_attached = False

    def attach(self, trainer: Trainer) -> "SafeCheckpointCallback":
        """For a Trainer that is built already. Only that one is changed."""
        if not isinstance(trainer, Trainer):
            raise TypeError(f"attach takes a transformers Trainer, not a {type(trainer).__name__}.")
        layer.install(trainer, self._settings)
        others = (each for each in trainer.callback_handler.callbacks if not isinstance(each, SafeCheckpointCallback))
        trainer.callback_handler.callbacks[:] = [*others, self]
        self._is_attached = True
        return self

    def _caller(self) -> Any:
        for caller in callers():
            if isinstance(caller, Trainer) and self in getattr(vars(caller).get("callback_handler"), "callbacks", ()):
                return caller
        raise CheckpointError("The SafeCheckpointCallback cannot find its Trainer. Call its attach(trainer).")

    def on_init_end(self, *args: Any, **kwargs: Any) -> None:
        layer.install(self._caller(), self._settings)
        self._is_attached = True

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        if not self._is_attached or not isinstance(self._caller(), layer.Layer):
            raise CheckpointError(
                "add_callback comes too late for the SafeCheckpointCallback to take over. Pass it in callbacks=[...], "
                "or call SafeCheckpointCallback().attach(trainer)."
            )

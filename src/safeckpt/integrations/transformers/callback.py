"""The callback, which is how the adapter gets hold of a Trainer."""

from datetime import timedelta
from typing import Any

from transformers import Trainer, TrainerCallback

from safeckpt.distributed.rank_groups import DEFAULT_TIMEOUT
from safeckpt.errors import CheckpointError
from safeckpt.integrations.needs import callers
from safeckpt.integrations.transformers import layer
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
    ) -> None:
        self._options = RunOptions(background, timeout, progress, mirror_at(mirror, storage_options), on_commit)

    def attach(self, trainer: Trainer) -> "SafeCheckpointCallback":
        """For a Trainer that is built already. Only that one is changed."""
        if not isinstance(trainer, Trainer):
            raise TypeError(f"attach takes a transformers Trainer, not a {type(trainer).__name__}.")
        layer.install(trainer, self._options)
        if not any(isinstance(other, SafeCheckpointCallback) for other in trainer.callback_handler.callbacks):
            trainer.callback_handler.callbacks.append(self)
        return self

    def _caller(self) -> Any:
        for caller in callers():
            if isinstance(caller, Trainer) and self in getattr(vars(caller).get("callback_handler"), "callbacks", ()):
                return caller
        raise CheckpointError("The SafeCheckpointCallback cannot find its Trainer. Call its attach(trainer).")

    def on_init_end(self, *args: Any, **kwargs: Any) -> None:
        trainer = self._caller()
        layer.install(trainer, self._options)

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        if not isinstance(self._caller(), layer.Layer):
            raise CheckpointError(
                "add_callback comes too late for the SafeCheckpointCallback to take over. Pass it in callbacks=[...], "
                "or call SafeCheckpointCallback().attach(trainer)."
            )

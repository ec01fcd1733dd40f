"""`enable_jit_checkpoint`: saving and stopping on SIGTERM.

The Trainer's own callback may save in mid-step, and each rank decides alone. So it is silenced, and its
request is answered at the end of a step, on all ranks.
"""

import signal
from typing import Any

from safeckpt.core import internals
from safeckpt.training.signals import SignalWatch

_EVENTS = ("on_step_begin", "on_pre_optimizer_step", "on_step_end", "on_epoch_end")


class StopRequests:
    def __init__(self, trainer: Any) -> None:
        self._stock = [
            callback
            for callback in trainer.callback_handler.callbacks
            if internals.is_instance(callback, "transformers.trainer_jit_checkpoint", "JITCheckpointCallback")
        ]
        for callback in self._stock:
            vars(callback).update(dict.fromkeys(_EVENTS, _nothing))
            callback.jit_manager.kill_wait = 0  # or its timer could stop a later train()
        self._watch = SignalWatch([signal.SIGTERM] if self._stock else [])

    @property
    def are_heard(self) -> bool:
        return bool(self._stock)

    def any_came(self) -> bool:
        return bool(self._watch.received) or any(each.jit_manager.is_checkpoint_requested for each in self._stock)

    def close(self) -> None:
        self._watch.close()
        for callback in self._stock:
            callback.jit_manager.is_checkpoint_requested = False


def _nothing(*args: Any, **kwargs: Any) -> None:
    return None

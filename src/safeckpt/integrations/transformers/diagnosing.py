"""Looking over a Trainer's set-up when training starts, and explaining an out-of-memory error."""

import contextlib
import traceback
from collections.abc import Iterator, Sequence
from typing import Any

from safeckpt.diagnostics.activations import is_out_of_memory, tensors_in
from safeckpt.diagnostics.during_training import Announcer, add_to, explain
from safeckpt.diagnostics.memory import Setup

_IN_EVALUATION = (
    "safeckpt's diagnosis: this happened in an evaluation. Lower per_device_eval_batch_size. With compute_metrics, "
    "every batch's logits also stay on the device until the end: set eval_accumulation_steps, or reduce them with "
    "preprocess_logits_for_metrics."
)


class Diagnosing:
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self.announcer = Announcer()
        self._batches: Sequence[Any] = ()

    def _setup(self) -> Setup:
        trainer, args = self._trainer, self._trainer.args
        return Setup(trainer.model_wrapped, trainer.optimizer, args.device, max(1, args.n_gpu))

    def note(self, batches: Sequence[Any]) -> None:
        if batches and not self._batches:
            self.announcer.at_first_batch(self._setup(), batches[0])
        self._batches = batches or self._batches

    def at_start(self) -> None:
        self.announcer.at_start(self._setup(), modes_count=False)

    @contextlib.contextmanager
    def training(self) -> Iterator[None]:
        self.announcer.before_wrapping(self._trainer.model)
        try:
            yield
        except RuntimeError as error:
            if is_out_of_memory(error) and _came_from_evaluation(error):
                add_to(error, _IN_EVALUATION)
            elif is_out_of_memory(error):
                explain(error, self._setup(), max(self._batches, key=_elements_in, default=None))
            raise


def _elements_in(batch: Any) -> int:
    return sum(tensor.numel() for _, tensor in tensors_in(batch))


def _came_from_evaluation(error: BaseException) -> bool:
    return any(frame.f_code.co_name == "evaluation_loop" for frame, _ in traceback.walk_tb(error.__traceback__))

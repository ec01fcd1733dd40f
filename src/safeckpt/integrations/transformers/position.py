"""Where a Trainer is in its data, which the Trainer's own skipping gets back only roughly."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.utils.data import DataLoader
from transformers import Trainer
from transformers.trainer_utils import has_length

from safeckpt.dataloader import prepared
from safeckpt.dataloader.tracker import Tracker
from safeckpt.runtime.log import logger
from safeckpt.training.loading import Load


class Position:
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self.load: Load | None = None
        """The one whose random state is still to be restored."""
        self._tracker: Tracker | None = None
        self.has_epoch_ended = True
        self.unended_epoch: int | None = None
        """One whose last step was saved before its end, and its evaluation, had come."""
        self._to_skip: int | None = None
        self._epoch = self._epochs_ahead = 0
        self._theirs: object = None
        self._ours: Iterator[Any] | None = None
        self._running_evals: list[str] = []
        self._seen_evals: set[str] = set()

    def state(self) -> dict[str, Any]:
        return {
            "loader": self._tracker and self._tracker.state_dict(),
            "has_epoch_ended": self.has_epoch_ended,
            "running_evals": self._running_evals,
        }

    def begin(self, loader: Any, saved: Mapping[str, Any] | None, *, resumed: bool) -> None:
        """`saved` is None for a checkpoint that was saved without safeckpt."""
        self.end()
        self._tracker = tracker = Tracker(loader) if isinstance(loader, DataLoader) else None
        if not resumed:
            return
        args, step = self._trainer.args, self._trainer.state.global_step
        steps = -(-len(loader) // args.gradient_accumulation_steps) if has_length(loader) else args.max_steps
        self._epoch, within = divmod(step, max(1, steps))
        if saved is not None:
            self._running_evals = saved["running_evals"]
            if not within and not saved["has_epoch_ended"]:
                self.unended_epoch = self._epoch - 1
            if tracker and saved["loader"]:
                tracker.load_state_dict(saved["loader"])
        taken = within * args.gradient_accumulation_steps
        if tracker and saved and saved["loader"] and not has_length(loader):
            # The Trainer takes such a run for one long epoch, however often the data has run out.
            self._epochs_ahead, taken = saved["loader"]["epoch"] or 0, tracker.pending
        own_way = getattr(type(self._trainer), "get_resumed_dataloader", None)
        if within and not args.ignore_data_skip and own_way is getattr(Trainer, "get_resumed_dataloader", None):
            self._to_skip = taken
        elif tracker:
            tracker.go_on_after(0)

    def batches_for(self, theirs: Iterator[Any]) -> Iterator[Any]:
        """What to read in place of the Trainer's iterator."""
        self.has_epoch_ended = False
        if theirs is not self._theirs:
            self._theirs, self._ours = theirs, None
            if (tracker := self._tracker) is not None and self._to_skip is not None:
                self.restore_random_state()
                self._set_epoch(self._epoch + self._epochs_ahead)
                tracker.go_on_after(self._to_skip)
                self._ours, self._to_skip = iter(tracker.loader), None
            elif tracker is not None and self._epochs_ahead:
                self._set_epoch((prepared.epoch_of(tracker.loader) or 0) + self._epochs_ahead)
        return self._ours or theirs

    def restore_random_state(self) -> None:
        load, self.load = self.load, None
        if load is not None:
            load.restore_random_state()

    def _set_epoch(self, epoch: int) -> None:
        if self._tracker and hasattr(self._tracker.loader, "set_epoch"):
            self._tracker.loader.set_epoch(epoch)

    def check_was_restored(self) -> None:
        """For when the Trainer has fetched its first batches."""
        if self._to_skip is not None:
            self._to_skip = None
            if self._tracker:
                self._tracker.go_on_after(0)
            logger.warning(
                "This Trainer has its own way to get batches, so it skips them as without safeckpt. If the data "
                "draws random numbers, the resume is not exact."
            )

    def note_eval_loaders(self, kept: Mapping[str, Any]) -> None:
        """Persistent workers draw their seed once. Where they had done so before a resume, they must not again."""
        for name, loader in kept.items():
            base = prepared.loader_within(loader)
            if name not in self._running_evals:
                self._running_evals = [*self._running_evals, name]
            elif base.generator is None and name not in self._seen_evals:
                base.generator = torch.Generator()
            self._seen_evals.add(name)

    def end(self) -> None:
        if self._tracker is not None:
            self._tracker.stop()
        self._tracker = self._theirs = self._ours = None

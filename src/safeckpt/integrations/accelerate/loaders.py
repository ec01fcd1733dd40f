"""The places of an Accelerator's loaders, and the ways in which scripts already skip batches."""

from collections.abc import Iterator
from typing import Any

import torch

from safeckpt.dataloader.tracker import Tracker, length_of
from safeckpt.integrations.accelerate import registries
from safeckpt.runtime.log import logger

STEM = "dataloader"


class Rest:
    """What `skip_first_batches` returns after a load: the loader itself, from a batch on."""

    def __init__(self, tracker: Tracker, skipped: int) -> None:
        self._tracker = tracker
        self._skipped = skipped

    def __iter__(self) -> Iterator[Any]:
        self._tracker.go_on_after(self._skipped)
        yield from self._tracker.loader

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return self._tracker.loader.__class__

    def __len__(self) -> int:
        return max(0, len(self._tracker.loader) - self._skipped)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._tracker.loader, name)


class Loaders:
    def __init__(self, accelerator: Any) -> None:
        self._accelerator = accelerator
        self._trackers: dict[int, Tracker] = {}
        self._hooks: list[Any] = []
        self._has_loaded = False
        self.by_entry()

    def by_entry(self) -> dict[str, Tracker]:
        """Follow those that are new, and let go of those that the Accelerator has."""
        known, loaders = self._trackers, registries.loaders(self._accelerator)
        self._trackers = {
            id(loader): known.pop(id(loader)) if id(loader) in known else Tracker(loader) for loader in loaders
        }
        for tracker in known.values():
            tracker.stop()
        return registries.numbered(STEM, self._trackers.values())

    def stop(self) -> None:
        self._unhook()
        for tracker in self._trackers.values():
            tracker.stop()

    def rest_of(self, loader: Any, skipped: int) -> Rest | None:
        tracker = self._trackers.get(id(loader))
        return Rest(tracker, skipped) if tracker and self._has_loaded else None

    def watch_for_skipping(self) -> None:
        """After a load. At the first optimizer step, it shows whether the script has skipped batches too."""
        self._unhook()
        self._has_loaded = True
        loaded = {tracker: tracker.pending for tracker in self._trackers.values() if tracker.pending}
        for tracker in loaded:
            tracker.state_to_return_to = tracker.state_dict()

        def look(*_: object) -> None:
            active = self._accelerator.gradient_state.active_dataloader
            while loaded:
                tracker, taken = loaded.popitem()
                tracker.state_to_return_to = None
                left = (length_of(tracker.loader) or 2 * taken) - taken
                if (
                    tracker.pending
                    and active is not tracker.loader
                    and getattr(active, "dataset", None) is tracker.loader.dataset
                ):
                    tracker.go_on_after(0)
                    logger.warning(
                        "Batches were skipped on a copy of the loader, so the resume may not be exact. Call "
                        "accelerator.skip_first_batches, not the function of that name, or skip nothing."
                    )
                elif tracker.taken_since_resume > max(min(taken, left), self._accelerator.gradient_accumulation_steps):
                    logger.warning(
                        "The loader went on after batch %d by itself, and %d more were taken before the first step. "
                        "If the loop skips batches too, remove that: they are being lost.",
                        taken,
                        tracker.taken_since_resume,
                    )

        inner = (optimizer.optimizer for optimizer in registries.optimizers(self._accelerator))
        self._hooks = [each.register_step_pre_hook(look) for each in inner if isinstance(each, torch.optim.Optimizer)]

    def _unhook(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

"""The places of an Accelerator's loaders, and the ways in which scripts already skip batches."""

import logging
from collections.abc import Iterator
from typing import Any

import torch

from safeckpt.dataloader.tracker import Follower, length_of
from safeckpt.integrations.accelerate import registries

logger = logging.getLogger("safeckpt")

STEM = "dataloader"


class Rest:
    """What `skip_first_batches` returns after a load: the loader itself, from a batch on."""

    def __init__(self, follower: Follower, skipped: int) -> None:
        self._follower = follower
        self._skipped = skipped

    def __iter__(self) -> Iterator[Any]:
        self._follower.go_on_after(self._skipped)
        yield from self._follower.loader

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return self._follower.loader.__class__

    def __len__(self) -> int:
        return max(0, len(self._follower.loader) - self._skipped)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._follower.loader, name)


class Loaders:
    def __init__(self, accelerator: Any) -> None:
        self._accelerator = accelerator
        self._followers: dict[int, Follower] = {}
        self._hooks: list[Any] = []
        self._has_loaded = False
        self.by_entry()

    def by_entry(self) -> dict[str, Follower]:
        """Follow those that are new, and let go of those that the Accelerator has."""
        known, loaders = self._followers, registries.loaders(self._accelerator)
        self._followers = {
            id(loader): known.pop(id(loader)) if id(loader) in known else Follower(loader) for loader in loaders
        }
        for follower in known.values():
            follower.stop()
        return registries.numbered(STEM, self._followers.values())

    def stop(self) -> None:
        self._unhook()
        for follower in self._followers.values():
            follower.stop()

    def rest_of(self, loader: Any, skipped: int) -> Rest | None:
        follower = self._followers.get(id(loader))
        return Rest(follower, skipped) if follower and self._has_loaded else None

    def watch_for_skipping(self) -> None:
        """After a load. At the first optimizer step, it shows whether the script has skipped batches too."""
        self._unhook()
        self._has_loaded = True
        loaded = {follower: follower.pending for follower in self._followers.values() if follower.pending}
        for follower in loaded:
            follower.state_to_return_to = follower.state_dict()

        def look(*_: object) -> None:
            active = self._accelerator.gradient_state.active_dataloader
            while loaded:
                follower, taken = loaded.popitem()
                follower.state_to_return_to = None
                left = (length_of(follower.loader) or 2 * taken) - taken
                if (
                    follower.pending
                    and active is not follower.loader
                    and getattr(active, "dataset", None) is follower.loader.dataset
                ):
                    follower.go_on_after(0)
                    logger.warning(
                        "Batches were skipped on a copy of the loader, so the resume may not be exact. Call "
                        "accelerator.skip_first_batches, not the function of that name, or skip nothing."
                    )
                elif follower.taken_since_resume > max(min(taken, left), self._accelerator.gradient_accumulation_steps):
                    logger.warning(
                        "The loader went on after batch %d by itself, and %d more were taken before the first step. "
                        "If the loop skips batches too, remove that: they are being lost.",
                        taken,
                        follower.taken_since_resume,
                    )

        inner = (optimizer.optimizer for optimizer in registries.optimizers(self._accelerator))
        self._hooks = [each.register_step_pre_hook(look) for each in inner if isinstance(each, torch.optim.Optimizer)]

    def _unhook(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

"""An Accelerator's loaders, what they can see of the script, and `skip_first_batches`."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from accelerate.data_loader import DataLoaderDispatcher, DataLoaderShard

from safeckpt.core.rng import GlobalRandomState
from safeckpt.dataloader import prepared
from safeckpt.dataloader.tracker import length_of
from safeckpt.integrations.accelerate import registries, script_loop
from safeckpt.integrations.accelerate.passes import Habits, PreparedTracker
from safeckpt.runtime.log import logger

STEM = "dataloader"

_after_load: "weakref.WeakSet[Loaders]" = weakref.WeakSet()


class Rest:
    """What `skip_first_batches` returns after a load: the loader itself, from a batch on."""

    def __init__(self, tracker: PreparedTracker, skipped: int) -> None:
        self._tracker = tracker
        self._skipped = skipped

    def __iter__(self) -> Iterator[Any]:
        self._tracker.skip(self._skipped)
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
    def __init__(self, accelerator: Any, *, is_unaware: bool) -> None:
        self._accelerator, self.is_unaware = accelerator, is_unaware
        self._trackers: dict[int, PreparedTracker] = {}
        self._hooks: list[Any] = []
        self._places: dict[PreparedTracker, int] = {}
        """From a load until the first step."""
        self.updates = self.work = 0
        self.by_entry()
        self.watch_optimizers()

    def by_entry(self) -> dict[str, PreparedTracker]:
        """Follow those that are new, and let go of those that the Accelerator has."""
        known, loaders = self._trackers, registries.loaders(self._accelerator)
        self._trackers = {
            id(loader): known.pop(id(loader)) if id(loader) in known else PreparedTracker(loader, self)
            for loader in loaders
        }
        for tracker in known.values():
            tracker.stop()
        return registries.numbered(STEM, self._trackers.values())

    def stop(self) -> None:
        self._unhook()
        _after_load.discard(self)
        for tracker in self._trackers.values():
            tracker.stop()

    def after_load(self, habits: Mapping[str, Habits]) -> None:
        """`habits` has those of each loader whose position was restored."""
        _take_over_copies()
        _after_load.add(self)
        restored = {key: tracker for key, tracker in self.by_entry().items() if key in habits}
        for key, tracker in restored.items():
            tracker.after_load(habits[key])
        self._places = {tracker: tracker.pending for tracker in restored.values() if tracker.pending}

    def rest_of(self, loader: Any, skipped: int) -> Rest | None:
        tracker = self._trackers.get(id(loader))
        return Rest(tracker, skipped) if tracker and self in _after_load else None

    def original_of(self, copy: Any) -> Rest | None:
        """For what the function `skip_first_batches` has made of one of these loaders."""
        for tracker in () if id(copy) in self._trackers else self._trackers.values():
            if (skipped := prepared.skipped_by(copy, tracker.loader)) is not None:
                return Rest(tracker, skipped)
        return None

    def note_update(self) -> None:
        self.updates, self.work = self.updates + 1, self.work + 1

    def watch_optimizers(self) -> None:
        self._unhook()
        inner = (optimizer.optimizer for optimizer in registries.optimizers(self._accelerator))
        step = functools.partial(
            _call_if_alive, weakref.WeakMethod(self._at_step)
        )  # or an optimizer would keep all alive
        self._hooks = [each.register_step_pre_hook(step) for each in inner if registries.takes_hooks(each)]

    def _at_step(self) -> None:
        self.note_update()
        while self._places:
            tracker, taken = self._places.popitem()
            left = (length_of(tracker.loader) or 2 * taken) - taken
            usual = max(tracker.habits.most_ahead, self._accelerator.gradient_accumulation_steps)
            if tracker.taken_since_resume > (usual if tracker.habits.most_ahead else max(min(taken, left), usual)):
                logger.warning(
                    "The loader went on after batch %d by itself, and %d more were taken before the first step. "
                    "If the loop skips those, remove that: they are being lost.",
                    taken,
                    tracker.taken_since_resume,
                )

    def _unhook(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    @contextlib.contextmanager
    def watching_forward(self) -> Iterator[None]:
        def at_forward(*_: object) -> None:
            self.work += 1
            hooks.close()

        with contextlib.ExitStack() as hooks:
            for model in registries.models(self._accelerator):
                if not isinstance(model, torch.jit.ScriptModule):
                    hooks.callback(model.register_forward_pre_hook(at_forward).remove)
            yield

    def checkpoint(self) -> Callable[[], None]:
        random, step = GlobalRandomState().state_dict(), self._accelerator.step

        def put_back() -> None:
            GlobalRandomState().load_state_dict(random)
            self._accelerator.step = step

        return put_back

    def registered_epoch(self) -> int | None:
        return script_loop.epoch_of(registries.custom_objects(self._accelerator))

    def others_of(self, tracker: PreparedTracker) -> dict[str, PreparedTracker]:
        return {
            name: each
            for name, each in registries.numbered(STEM, self._trackers.values()).items()
            if each is not tracker
        }


def _call_if_alive(method: "weakref.WeakMethod[Callable[[], None]]", *_: object) -> None:
    if (alive := method()) is not None:
        alive()


@functools.cache
def _take_over_copies() -> None:
    """Scripts import the function `skip_first_batches` by name, so it is its result that we can catch."""

    def going_on(stock: Callable[[Any], Iterator[Any]]) -> Callable[[Any], Iterator[Any]]:
        @functools.wraps(stock)
        def iterate(loader: Any) -> Iterator[Any]:
            rests = (each.original_of(loader) for each in list(_after_load))
            rest = next((each for each in rests if each is not None), None)
            return stock(loader) if rest is None else iter(rest)

        return iterate

    for cls in (DataLoaderShard, DataLoaderDispatcher):
        cls.__iter__ = going_on(cls.__iter__)

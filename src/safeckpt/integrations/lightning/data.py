"""Where Lightning is in its training data. Private names of its fetchers and its CombinedLoader are here."""

import copy
from collections.abc import Iterator
from itertools import islice
from typing import Any

from torch.utils.data import DataLoader

from safeckpt.core import generators
from safeckpt.core.generators import GLOBALS, Private
from safeckpt.core.kinds.classes import is_stateful
from safeckpt.core.rng import GlobalRandomState
from safeckpt.dataloader.tracker import Tracker, length_of


class _Batches(Iterator[Any]):
    """Lightning leaves a DataLoader's iterator out of a copy of the Trainer, and so must we."""

    def __init__(self, batches: Iterator[Any]) -> None:
        self._batches = batches

    def __next__(self) -> Any:
        return next(self._batches)

    def __reduce__(self) -> Any:
        return iter, ((),)


class _EagerTracker(Tracker):
    is_eager = True

    def iterate(self) -> Iterator[Any]:
        return _Batches(super().iterate())

    def stop(self) -> None:
        self._clone.stop_workers()  # as Lightning does at the end of a fit
        super().stop()


class Data:
    def __init__(self, fit_loop: Any) -> None:
        self._loop = fit_loop
        self._trackers: dict[int, Tracker] = {}
        self._at_start: list[Any] = []
        self._before_fetch: dict[str, Any] | None = None

    @property
    def _loaders(self) -> list[Any]:
        return list(self._loop._combined_loader.flattened)

    def follow(self) -> None:
        """Each time that Lightning has asked for its loaders. One with a state of its own resumes from that."""
        self.stop()
        plain = (each for each in self._loaders if isinstance(each, DataLoader) and not is_stateful(each))
        self._trackers = {key: _EagerTracker(each) for key, each in {id(each): each for each in plain}.items()}

    def stop(self) -> None:
        while self._trackers:
            self._trackers.popitem()[1].stop()

    def note_start(self) -> None:
        self._at_start, self._before_fetch = generators.states_of(GLOBALS), None

    def note_fetch(self) -> None:
        """Without a length, Lightning fetches a batch ahead. A resume starts from before that one."""
        if self._loop._data_fetcher.length is None and hasattr(self._loop._data_fetcher, "batches"):
            self._before_fetch = self._position() | {"random": GlobalRandomState().state_dict()}

    def _position(self) -> dict[str, Any]:
        iterator = self._loop._combined_loader._iterator
        return {
            "loaders": [self._state_of(each) for each in self._loaders],
            "taken": iterator._idx if iterator is not None else 0,
            "cycled": list(getattr(iterator, "_consumed", ())),
        }

    def _state_of(self, loader: Any) -> Any:
        if id(loader) in self._trackers:
            return self._trackers[id(loader)].state_dict()
        return copy.deepcopy(loader.state_dict()) if is_stateful(loader) else None

    def state(self, *, within_epoch: bool) -> dict[str, Any]:
        fetcher, validating = self._loop._data_fetcher, self._loop.epoch_loop.val_loop._combined_loader
        is_ahead = within_epoch and self._before_fetch is not None and bool(fetcher.batches)
        return ((self._before_fetch if is_ahead else None) or self._position()) | {
            "done": fetcher.done,
            "at_start": self._at_start,
            "reloaded_in": self._loop._last_train_dl_reload_epoch,
            "running_evals": [
                getattr(each, "_iterator", None) is not None for each in getattr(validating, "flattened", ())
            ],
        }

    def fits(self, saved: dict[str, Any]) -> bool:
        kinds = [id(each) in self._trackers or is_stateful(each) for each in self._loaders]
        return kinds == [state is not None for state in saved["loaders"]]

    def restore(self, saved: dict[str, Any], *, within_epoch: bool) -> None:
        """This draws random numbers, so the random state comes afterwards."""
        self._loop._last_train_dl_reload_epoch = saved["reloaded_in"]
        self._start_evals(saved["running_evals"])
        for loader, state in zip(self._loaders, saved["loaders"], strict=True):
            if (tracker := self._trackers.get(id(loader))) is not None:
                tracker.load_state_dict(state)
                tracker.go_on_after(tracker.pending if within_epoch else 0)
            elif state is not None:
                loader.load_state_dict(state)
                if not within_epoch:  # it may take its state at its next pass, which is to be a new one
                    iter(loader)

    def go_on(self, saved: dict[str, Any], taken: int) -> None:
        """In the place of the start of an epoch. `taken` batches of it were trained on."""
        fetcher, combined = self._loop._data_fetcher, self._loop._combined_loader
        self._at_start = saved["at_start"]
        with Private(GLOBALS, states=self._at_start or generators.states_of(GLOBALS)):
            fetcher.iterator = iter(combined)
            fetcher.reset()
            iterator = combined._iterator
            for loader, batches, state in zip(self._loaders, iterator.iterators, saved["loaders"], strict=True):
                if state is None:
                    _skip(batches, saved["taken"], length_of(loader))
        iterator._idx = saved["taken"]
        if saved["cycled"]:
            iterator._consumed = saved["cycled"]
        fetcher.fetched = taken
        fetcher.done = saved["done"] if fetcher.length is None else taken >= fetcher.length
        if "random" in saved:
            GlobalRandomState().load_state_dict(saved["random"])
            self._before_fetch = saved
            fetcher.batches = [next(fetcher.iterator)]

    def _start_evals(self, were_running: list[bool]) -> None:
        """Persistent workers draw their seed once. Where they had done so before a resume, they must not again."""
        loop = self._loop.epoch_loop.val_loop
        if any(were_running) and loop._combined_loader is None:
            loop.trainer.validating = True
            loop.setup_data()
            loop.trainer.training = True
        for loader, was_running in zip(
            loop._combined_loader.flattened if any(were_running) else (), were_running, strict=False
        ):
            if was_running and getattr(loader, "_iterator", None) is None:
                iter(loader)


def _skip(batches: Iterator[Any], count: int, length: int | None) -> None:
    """A shorter iterable has started over in between."""
    count = (count - 1) % length + 1 if length and count else count
    next(islice(batches, count, count), None)

"""Keeping the place of a loader that a framework or a user iterates, without changing a batch or a random number.

`ResumableLoader` gives each batch a seed. That is not open to an adapter, whose run must equal the one without
it. So this notes the random state as batches are fetched, and a resume fetches the last ones again under it.
"""

import copy
import logging
from collections.abc import Iterator
from itertools import chain, islice, repeat, takewhile
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from safeckpt.core import generators
from safeckpt.core.generators import GLOBALS, Private
from safeckpt.core.kinds.classes import is_stateful
from safeckpt.core.tensors.devices import rank_and_count
from safeckpt.dataloader import prepared
from safeckpt.dataloader.batch_digest import digest_of
from safeckpt.dataloader.clone import Twin
from safeckpt.dataloader.owned_generators import generators_by_place
from safeckpt.dataloader.position import FETCHED_AGAIN, Place, States
from safeckpt.dataloader.reading import END, is_exactly

logger = logging.getLogger("safeckpt")


class Follower:
    def __init__(self, loader: Any) -> None:
        self.loader = loader
        self._base = prepared.loader_within(loader)
        self._class, self._base_class = type(loader), type(self._base)
        self._has_state = is_stateful(self._base)
        self._is_plain = is_exactly(self._base, DataLoader)
        self._places: list[Place] = []
        self._twin = Twin(self._base)
        self._has_run = False
        self._pending: Place | None = None
        self._loaded_own: Any = None
        self._loaded_epoch: int | None = None
        self._unplaced: States = {}
        """Loaded states of generators that the loader has not made yet."""
        self.taken_since_resume = 0
        self.state_to_return_to: dict[str, Any] | None = None
        """Set until training goes on, so that a look at one batch does not use up the loaded place."""
        redirect = {"__iter__": lambda _: self._iterate(), "__module__": self._class.__module__}
        prepared.set_class(loader, type(self._class.__name__, (self._class,), redirect))

    def stop(self) -> None:
        prepared.set_class(self.loader, self._class)
        self._twin.reset()

    @property
    def pending(self) -> int:
        """How many batches had been taken in the pass that was loaded, and has not been gone on with."""
        return self._pending.taken if self._pending else 0

    def go_on_after(self, taken: int) -> None:
        """Have the next pass start after `taken` batches, whatever the loaded state says."""
        if self._pending and taken == self._pending.taken:
            self._pending.is_open = True
        elif not taken:
            self._end_pending()
        else:
            if self._pending:
                logger.warning(
                    "The resume is not exact: %d batches are skipped, where the checkpoint was saved after %d.",
                    taken,
                    self._pending.taken,
                )
            self._pending, self._loaded_own = Place(taken, self._pending.first if self._pending else {}), None
        self._loaded_epoch = None

    def _end_pending(self) -> None:
        if self._pending and self._pending.exhausted and self._epoch() == self._loaded_epoch is not None:
            self.loader.set_epoch(self._loaded_epoch + 1)
        self._pending = None

    def _epoch(self) -> int | None:
        return prepared.epoch_of(self.loader)

    def _own_generators(self) -> dict[str, Any]:
        base, sampler = self._base, prepared.seedable_sampler(self.loader)
        found = generators_by_place(base.generator, base.sampler, base.batch_sampler, base.collate_fn, base.dataset)
        return {place: each for place, each in found.items() if sampler is None or each is not sampler.generator}

    def _generators(self) -> dict[str, Any]:
        return {f"global {number}": each for number, each in enumerate(GLOBALS)} | self._own_generators()

    def _set(self, states: States) -> None:
        found = self._generators()
        if states.keys() - found.keys() and not self._base.num_workers and self._is_plain:
            with Private(GLOBALS, seeds=range(len(GLOBALS))):  # some are made with the first batch
                next(self._base_class.__iter__(self._base), None)
            found = self._generators()
        for place in states.keys() & found.keys():
            generators.set_states([found[place]], [states[place]])

    def _iterate(self) -> Iterator[Any]:
        pending, self._pending = self._pending, None
        # A pass that was left is not gone on with unasked, and neither is one whose epoch the user has changed.
        if pending and (not pending.is_open or self._loaded_epoch not in (None, self._epoch())):
            pending = None
        unplaced, self._unplaced = self._unplaced, {}
        if not pending or pending.exhausted or not pending.last:
            self._set(unplaced)
        if not pending or pending.exhausted:
            self._reopen_own_state()
        place, epoch_was_implied = pending or Place(), self._loaded_epoch is not None
        self._places = [*(other for other in self._places if other.is_open), place]
        try:
            if place.exhausted:
                if epoch_was_implied:
                    logger.warning(
                        "The checkpoint was saved on the last batch of an epoch, so this pass is empty. That is right "
                        "for a loop that counts epochs from loader.iteration. Any other would lose an epoch."
                    )
                if (epoch := self._epoch()) is not None:
                    self.loader.set_epoch(epoch + 1)
            else:
                yield from self._follow(place, self._catch_up(place) if pending else self._begin(place))
            self._places = [other for other in self._places if other is not place]
        except GeneratorExit:
            if pending and self.taken_since_resume == 1 and self.state_to_return_to is not None:
                self.load_state_dict(self.state_to_return_to)
            raise
        finally:
            place.is_open = False

    def _follow(self, place: Place, batches: Iterator[Any]) -> Iterator[Any]:
        found = self._generators()
        while True:
            before = _states_of(found)
            if (batch := next(batches, END)) is END:
                return
            if not place.taken:
                place.first, found = before, self._generators()
            place.taken, place.last = place.taken + 1, before
            place.exhausted = prepared.is_at_last_batch(self.loader)
            self.taken_since_resume += 1
            yield batch

    def _begin(self, place: Place) -> Iterator[Any]:
        lasting = self._twin.lasting_workers
        place.had_workers, place.workers = lasting is not None, [(0, dict(lasting or {}))]
        place.is_first, self._has_run = not self._has_run, True
        return self._batches(place, 0)

    def _catch_up(self, place: Place) -> Iterator[Any]:
        own, self._loaded_own = self._loaded_own, None
        self._has_run, dataset = True, self._base.dataset
        # With a map-style dataset, the loader's own state lacks the order of torch's shuffling.
        if own is not None and (isinstance(dataset, IterableDataset) or is_stateful(dataset)):
            self._base.load_state_dict(own)
            return self._batches(place, 0, from_own_state=True)
        if self._has_state and not place.is_first:
            with self._leaving_no_trace():  # it made its first iterator when it was built
                self._base_class.__iter__(self._base)
        place.workers = place.workers or [(0, {})]
        skipped = 0
        if self._is_plain and not isinstance(dataset, IterableDataset) and prepared.fetches_alone(self.loader):
            # Workers take batches in turn, so only whole rounds can be left out.
            starts = [start for start, _ in place.workers] if place.last and self._base.num_workers else None
            most = max(0, place.taken - FETCHED_AGAIN)
            skipped = max(start for start in starts if start <= most) if starts else most
        place.workers = [entry for entry in place.workers if entry[0] <= skipped]
        logger.info("Loading %d batches again to get back to the loader's place.", place.taken - skipped)
        digest, last = place.digest, place.last
        with Private(GLOBALS, states=generators.states_of(GLOBALS)):
            self._set(place.first)
            place.first = place.first or _states_of(self._generators())
            batches = self._batches(place, skipped)
            for number in range(skipped + 1, place.taken + 1):
                if number == place.taken:
                    self._set(last)
                next(batches, None)
        if digest is not None and place.digest != digest:
            logger.warning(
                "The resume is not exact: the batches after %d are not what they were. The data has changed, or it "
                "depends on something that cannot be restored, such as a generator with no seed.",
                place.taken,
            )
        return batches

    def _leaving_no_trace(self) -> Private:
        drawn_from = list(self._generators().values())
        return Private(drawn_from, states=generators.states_of(drawn_from))

    def _reopen_own_state(self) -> None:
        """Leave a loader with a state of its own as it was after the pass that was saved."""
        own, self._loaded_own = self._loaded_own, None
        if own is not None:
            with self._leaving_no_trace():
                self._base.load_state_dict(own)
                if prepared.is_finished(own):
                    self._base.state_dict()  # torchdata then rebuilds the epoch that ended, and will start the next
                else:
                    self._base_class.__iter__(self._base)

    def _batches(self, place: Place, skipped: int, *, from_own_state: bool = False) -> Iterator[Any]:
        def fetch() -> Iterator[Any]:
            if from_own_state:
                return self._fetch_on(place)
            return self._twin.batches(place, skipped) if self._is_plain else self._noted(place)

        yield from fetch() if self._base is self.loader else prepared.iterate_over(self._class, self.loader, fetch)

    def _fetch_on(self, place: Place) -> Iterator[Any]:
        """The loader's own state is from before the batch that was fetched ahead."""
        if self._base.num_workers:
            logger.warning("A stateful loader lacks its workers' random state. If they draw, the resume is not exact.")
        with Private(GLOBALS, seeds=range(len(GLOBALS))):
            batches, is_ahead = self._noted(place), self._base is not self.loader
            self._set(place.before_fetch if is_ahead else {})
            ahead = list(islice(batches, is_ahead))
        return chain(ahead, batches)

    def _noted(self, place: Place) -> Iterator[Any]:
        batches, found = self._base_class.__iter__(self._base), self._generators() if self._has_state else {}

        def fetch() -> Any:
            place.before_fetch = _states_of(found)
            if (batch := next(batches, END)) is not END:
                place.digest = digest_of(batch)
            return batch

        return takewhile(lambda batch: batch is not END, (fetch() for _ in repeat(None)))

    def _shape(self) -> list[int | None]:
        return [rank_and_count()[1], length_of(self.loader), length_of(self._base.dataset)]

    def state_dict(self) -> dict[str, Any]:
        places = [place for place in self._places if place.is_open] or self._places
        place = self._pending or (places[-1] if places and places[-1].taken else None)
        sampler = prepared.seedable_sampler(self.loader)
        return {
            "place": place and dict(vars(place)),
            "epoch": self._epoch(),
            "shape": self._shape(),
            "seed": None if sampler is None else sampler.initial_seed,
            "generators": _states_of(self._own_generators()) | self._unplaced,
            "workers": copy.copy(self._twin.lasting_workers),
            "has_run": self._has_run,
            "own": self._loaded_own
            or (copy.deepcopy(self.loader.state_dict()) if self._has_state and self._has_run else None),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._places, self.taken_since_resume = [], 0
        self._pending = Place(**state["place"]) if state["place"] else None
        self._has_run = state["has_run"]
        self._loaded_own = state["own"] if self._has_state else None
        self._twin.reset(state["workers"])
        self._loaded_epoch = state["epoch"] if self._epoch() is not None else None
        if self._loaded_epoch is not None:
            self.loader.set_epoch(self._loaded_epoch)
        if state["seed"] is not None and (sampler := prepared.seedable_sampler(self.loader)) is not None:
            sampler.initial_seed = state["seed"]
        known = self._own_generators()
        self._set({place: each for place, each in state["generators"].items() if place in known})
        self._unplaced = {place: each for place, each in state["generators"].items() if place not in known}
        if state["shape"] != self._shape():
            self._rescale(*state["shape"])

    def _rescale(self, ranks: int, length: int | None, rows: int | None) -> None:
        """Go on as far into the data. Workers start afresh, or two ranks would draw the same numbers."""
        self._twin.reset()
        self._loaded_own = None
        old, (new_ranks, new_length, new_rows) = self._pending, self._shape()
        if old is not None and rows != new_rows and ranks == new_ranks:
            self._pending = None
            logger.warning("The loader's place is not restored: it had %s rows, and has %s.", rows, new_rows)
        elif old is not None:
            taken = old.taken * new_length // length if length and new_length else old.taken * ranks // (new_ranks or 1)
            self._pending = Place(taken, old.first, is_open=old.is_open, exhausted=old.exhausted)
            logger.warning(
                "The resume is not exact: the ranks or the loader's length have changed. Batch %d is now batch %d.",
                old.taken,
                taken,
            )


def length_of(thing: Any) -> int | None:
    try:
        return len(thing)
    except TypeError:
        return None


def _states_of(found: dict[str, Any]) -> States:
    return {place: generators.state_of(each) for place, each in found.items()}

"""Keeping the position of a loader that a framework or a user iterates, without changing a batch or a random number.

`ResumableLoader` gives each batch a seed. That is not open to an adapter, whose run must equal the one without
it. So this notes the random state as batches are fetched, and a resume fetches the last ones again under it.
"""

import copy
import weakref
from collections.abc import Generator, Iterator
from itertools import chain, islice, repeat, takewhile
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from safeckpt.core import generators
from safeckpt.core.generators import GLOBALS, Private
from safeckpt.core.kinds.classes import is_stateful
from safeckpt.core.tensors.devices import rank_and_count
from safeckpt.dataloader import prepared
from safeckpt.dataloader.batch_digest import digest_of
from safeckpt.dataloader.clone import LoaderClone
from safeckpt.dataloader.owned_generators import generators_by_path
from safeckpt.dataloader.position import FETCHED_AGAIN, LoaderPosition, States
from safeckpt.dataloader.reading import END, is_exactly
from safeckpt.runtime.log import logger

_STARTED = object()


class Tracker:
    is_eager = False
    """Whether `iter()` itself draws its seeds, as a DataLoader's does. A framework's own loader waits for `next`."""

    def __init__(self, loader: Any) -> None:
        self.loader = loader
        self._base = prepared.loader_within(loader)
        self._class, self._base_class = type(loader), type(self._base)
        self._has_state = is_stateful(self._base)
        self._is_plain = is_exactly(self._base, DataLoader)
        self._positions: list[LoaderPosition] = []
        self._clone = LoaderClone(self._base)
        self._has_run = False
        self._pending: LoaderPosition | None = None
        self._loaded_own: Any = None
        self._loaded_epoch: int | None = None
        self._unclaimed: States = {}
        """Loaded states of generators that the loader has not made yet."""
        self.taken_since_resume = 0
        if self._has_state and self._base is not loader and self._base.num_workers:
            # It keeps its workers, and within a cycle of garbage torch would wait five seconds for each.
            weakref.finalize(self, id, self._base)
        prepared.set_class(loader, type(self._class.__name__, (self._class,), self._overrides()))

    def _overrides(self) -> dict[str, Any]:
        return {
            "__iter__": lambda _: self.iterate(),
            "__reduce_ex__": lambda loader, protocol: prepared.reduced_as(self._class, loader, protocol),
            "__module__": self._class.__module__,
        }

    def iterate(self) -> Iterator[Any]:
        batches = self._iterate()
        if self.is_eager:
            next(batches, None)
        return batches

    def stop(self) -> None:
        prepared.set_class(self.loader, self._class)
        self._clone.reset()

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
            self._pending, self._loaded_own = LoaderPosition(taken, self._pending.first if self._pending else {}), None
        self._loaded_epoch = None

    def _end_pending(self) -> None:
        if self._pending and self._pending.exhausted and self._epoch() == self._loaded_epoch is not None:
            self.loader.set_epoch(self._loaded_epoch + 1)
        self._pending = None

    def _epoch(self) -> int | None:
        return prepared.epoch_of(self.loader)

    def _own_generators(self) -> dict[str, Any]:
        base, sampler = self._base, prepared.seedable_sampler(self.loader)
        found = generators_by_path(base.generator, base.sampler, base.batch_sampler, base.collate_fn, base.dataset)
        return {name: each for name, each in found.items() if sampler is None or each is not sampler.generator}

    def _generators(self) -> dict[str, Any]:
        return {f"global {number}": each for number, each in enumerate(GLOBALS)} | self._own_generators()

    def _set(self, states: States) -> None:
        found = self._generators()
        if states.keys() - found.keys() and not self._base.num_workers and self._is_plain:
            with Private(GLOBALS, seeds=range(len(GLOBALS))):  # some are made with the first batch
                next(self._base_class.__iter__(self._base), None)
            found = self._generators()
        for name in states.keys() & found.keys():
            generators.set_states([found[name]], [states[name]])

    def _iterate(self) -> Generator[Any, None, None]:
        pending, self._pending = self._pending, None
        # A pass that was left is not gone on with unasked, and neither is one whose epoch the user has changed.
        if pending and (not pending.is_open or self._loaded_epoch not in (None, self._epoch())):
            pending = None
        unclaimed, self._unclaimed = self._unclaimed, {}
        if not pending or pending.exhausted or not pending.last:
            self._set(unclaimed)
        if not pending or pending.exhausted:
            self._reopen_own_state()
        position = pending or LoaderPosition()
        self._positions = [*(other for other in self._positions if other.is_open), position]
        try:
            if position.exhausted:
                if (epoch := self._epoch()) is not None:
                    self.loader.set_epoch(epoch + 1)
            else:
                batches = None if pending else self._begin(position)
                if self.is_eager:
                    yield _STARTED
                yield from self._follow(position, self._catch_up(position) if batches is None else batches)
            self._positions = [other for other in self._positions if other is not position]
        finally:
            position.is_open = False

    def _follow(self, position: LoaderPosition, batches: Iterator[Any]) -> Iterator[Any]:
        found = self._generators()
        while True:
            before = _states_of(found)
            if (batch := next(batches, END)) is END:
                return
            if not position.taken:
                position.first, found = before, self._generators()
            position.taken, position.last = position.taken + 1, before
            position.exhausted = prepared.is_at_last_batch(self.loader)
            self.taken_since_resume += 1
            yield batch

    def _begin(self, position: LoaderPosition) -> Iterator[Any]:
        lasting = self._clone.lasting_workers
        position.had_workers, position.workers = lasting is not None, [(0, dict(lasting or {}))]
        position.is_first, self._has_run = not self._has_run, True
        position.at_iter = _states_of(self._generators()) if self.is_eager else {}
        return self._batches(position, 0)

    def _catch_up(self, position: LoaderPosition) -> Iterator[Any]:
        own, self._loaded_own = self._loaded_own, None
        self._has_run, dataset = True, self._base.dataset
        # With a map-style dataset, the loader's own state lacks the order of torch's shuffling.
        if own is not None and (isinstance(dataset, IterableDataset) or is_stateful(dataset)):
            self._base.load_state_dict(own)
            return self._batches(position, 0, from_own_state=True)
        if self._has_state and not position.is_first:
            with self._leaving_no_trace():  # it made its first iterator when it was built
                self._base_class.__iter__(self._base)
        position.workers = position.workers or [(0, {})]
        skipped = 0
        if self._is_plain and not isinstance(dataset, IterableDataset) and prepared.fetches_alone(self.loader):
            # Workers take batches in turn, so only whole rounds can be left out.
            starts = [start for start, _ in position.workers] if position.last and self._base.num_workers else None
            most = max(0, position.taken - FETCHED_AGAIN)
            skipped = max(start for start in starts if start <= most) if starts else most
        position.workers = [entry for entry in position.workers if entry[0] <= skipped]
        logger.info("Loading %d batches again to get back to the loader's position.", position.taken - skipped)
        digest, last = position.digest, position.last
        with Private(GLOBALS, states=generators.states_of(GLOBALS)):
            self._set(position.at_iter or position.first)
            position.first = position.first or _states_of(self._generators())
            batches = self._batches(position, skipped)
            self._set(position.first if position.at_iter else {})
            for number in range(skipped + 1, position.taken + 1):
                if number == position.taken:
                    self._set(last)
                next(batches, None)
        if digest is not None and position.digest != digest:
            logger.warning(
                "The resume is not exact: the batches after %d are not what they were. The data has changed, or it "
                "depends on something that cannot be restored, such as a generator with no seed.",
                position.taken,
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

    def _batches(self, position: LoaderPosition, skipped: int, *, from_own_state: bool = False) -> Iterator[Any]:
        def fetch() -> Iterator[Any]:
            if from_own_state:
                return self._fetch_on(position)
            return self._clone.batches(position, skipped) if self._is_plain else self._noted(position)

        def lazily() -> Iterator[Any]:
            yield from fetch() if self._base is self.loader else prepared.iterate_over(self._class, self.loader, fetch)

        return fetch() if self.is_eager else lazily()

    def _fetch_on(self, position: LoaderPosition) -> Iterator[Any]:
        """The loader's own state is from before the batch that was fetched ahead."""
        if self._base.num_workers:
            logger.warning(
                "A stateful loader lacks its workers' random state. If they use it, the resume is not exact."
            )
        with Private(GLOBALS, seeds=range(len(GLOBALS))):
            batches, is_ahead = self._noted(position), self._base is not self.loader
            self._set(position.before_fetch if is_ahead else {})
            ahead = list(islice(batches, is_ahead))
        return chain(ahead, batches)

    def _noted(self, position: LoaderPosition) -> Iterator[Any]:
        batches, found = self._base_class.__iter__(self._base), self._generators() if self._has_state else {}

        def fetch() -> Any:
            position.before_fetch = _states_of(found)
            if (batch := next(batches, END)) is not END:
                position.digest = digest_of(batch)
            return batch

        return takewhile(lambda batch: batch is not END, (fetch() for _ in repeat(None)))

    def _shape(self) -> list[int | None]:
        return [rank_and_count()[1], length_of(self.loader), length_of(self._base.dataset)]

    def state_dict(self) -> dict[str, Any]:
        positions = [position for position in self._positions if position.is_open] or self._positions
        position = self._pending or (positions[-1] if positions and positions[-1].taken else None)
        sampler = prepared.seedable_sampler(self.loader)
        return {
            "place": position and {key: value for key, value in vars(position).items() if value or key != "at_iter"},
            "epoch": self._epoch(),
            "shape": self._shape(),
            "seed": None if sampler is None else sampler.initial_seed,
            "generators": _states_of(self._own_generators()) | self._unclaimed,
            "workers": copy.copy(self._clone.lasting_workers),
            "has_run": self._has_run,
            "own": self._loaded_own
            or (copy.deepcopy(self.loader.state_dict()) if self._has_state and self._has_run else None),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._positions, self.taken_since_resume = [], 0
        self._pending = LoaderPosition(**state["place"]) if state["place"] else None
        self._has_run = state["has_run"]
        self._loaded_own = state["own"] if self._has_state else None
        self._clone.reset(state["workers"])
        self._loaded_epoch = state["epoch"] if self._epoch() is not None else None
        if self._loaded_epoch is not None:
            self.loader.set_epoch(self._loaded_epoch)
        if state["seed"] is not None and (sampler := prepared.seedable_sampler(self.loader)) is not None:
            sampler.initial_seed = state["seed"]
        known = self._own_generators()
        self._set({name: each for name, each in state["generators"].items() if name in known})
        self._unclaimed = {name: each for name, each in state["generators"].items() if name not in known}
        if state["shape"] != self._shape():
            self._rescale(*state["shape"])

    def _rescale(self, ranks: int, length: int | None, rows: int | None) -> None:
        """Go on as far into the data. Workers start over, or two ranks would draw the same numbers."""
        self._clone.reset()
        self._loaded_own = None
        old, (new_ranks, new_length, new_rows) = self._pending, self._shape()
        if old is not None and rows != new_rows and ranks == new_ranks:
            self._pending = None
            logger.warning("The loader's position is not restored: it had %s rows, and has %s.", rows, new_rows)
        elif old is not None:
            taken = old.taken * new_length // length if length and new_length else old.taken * ranks // (new_ranks or 1)
            self._pending = LoaderPosition(taken, old.first, is_open=old.is_open, exhausted=old.exhausted)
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
    return {name: generators.state_of(each) for name, each in found.items()}

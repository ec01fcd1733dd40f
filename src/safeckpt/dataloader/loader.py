"""`ResumableLoader`."""

import contextlib
import weakref
from collections.abc import Callable, Iterable, Iterator, Sized
from dataclasses import asdict, dataclass
from typing import Any, Generic, TypeVar

from torch.utils.data import DataLoader, IterableDataset

from safeckpt.core import generators
from safeckpt.core.kinds.classes import is_stateful
from safeckpt.core.tensors.devices import rank_and_count
from safeckpt.dataloader.batch_digest import digest_of
from safeckpt.dataloader.by_index import ByIndex
from safeckpt.dataloader.by_own_state import ByOwnState
from safeckpt.dataloader.owned_generators import generators_in
from safeckpt.dataloader.reading import END, Reading, Replay, is_exactly
from safeckpt.runtime.log import logger

T = TypeVar("T")


@dataclass
class _Delivered:
    """The last batch handed out, and what it takes to make it again."""

    epoch: int
    number: int
    digest: str | None
    first_states: list[Any]
    """Those of the loader's own generators when its epoch began."""


@dataclass(eq=False)
class _Pass(Iterator[T]):
    """One `iter()` of the loader. It holds the workers, so they end when it is dropped."""

    take: Callable[["_Pass[T]"], T]
    number: int
    batches: Iterator[T] | None = None
    ended: bool = False
    broken: bool = False

    def __next__(self) -> T:
        return self.take(self)


class ResumableLoader(Generic[T]):
    """A data loader that goes on with the same batches after a resume. Put it in a Checkpointer's state.

    Each `iter()` is an epoch, and calls `set_epoch` on the sampler and the dataset where they have one.
    Other attributes, such as `dataset`, are those of `dataloader`.
    """

    def __init__(self, dataloader: Iterable[T]) -> None:
        if not isinstance(dataloader, Iterable) or isinstance(dataloader, Iterator):
            raise TypeError(
                "ResumableLoader takes a DataLoader, or anything else that can be iterated again from its start, "
                f"not a {type(dataloader).__name__}."
            )
        self._loader: Any = dataloader
        self._reading = _reading_of(dataloader)
        self._seeds: list[int] | None = None
        self._epoch = self._position = 0
        self._last: _Delivered | None = None
        self._first_states: list[Any] = []
        self._resumed = False
        self._passes = 0
        self._under_way = False
        self._current: Callable[[], object] = lambda: None
        self._mentioned_leaving = False
        self._settings = _settings_of(dataloader)

    @property
    def epoch(self) -> int:
        """The number of the epoch under way, or of the next if none is."""
        self._settle()
        return self._epoch

    @property
    def position(self) -> int:
        """How many batches of this epoch have been handed out."""
        self._settle()
        return self._position

    def end_epoch(self) -> None:
        """Count the epoch under way as done. Call it after leaving a loop early on purpose, before any save."""
        if self._under_way or self._position:
            self._passes += 1
            self._end_epoch()

    def _settle(self) -> None:
        """A loop such as `zip(range(len(loader)), loader)` takes the last batch, and never asks for more."""
        if self._under_way and self._current() is None and isinstance(self._loader, Sized):
            with contextlib.suppress(TypeError):  # a DataLoader on a dataset with no length
                if self._position == len(self._loader):
                    self._end_epoch()

    def __len__(self) -> int:
        return len(self._loader)

    def __bool__(self) -> bool:
        return True

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._loader, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("_") or hasattr(type(self), name):
            super().__setattr__(name, value)
        else:
            setattr(self._loader, name, value)

    def __iter__(self) -> Iterator[T]:
        self._settle()
        if self._under_way:
            if not self._mentioned_leaving:
                self._mentioned_leaving = True
                logger.warning(
                    "Epoch %d was left after %d batches, and counts as done only now: a resume from a save in "
                    "between would go on with it. If leaving was meant, call end_epoch() there. To look at a batch, "
                    "use the DataLoader itself.",
                    self._epoch,
                    self._position,
                )
            self._end_epoch()
        if (settings := _settings_of(self._loader)) != self._settings:  # the reading works on a copy
            state, self._reading, self._settings = self._reading.state_dict(), _reading_of(self._loader), settings
            self._reading.load_state_dict(state)
        self._passes += 1
        self._under_way = True
        self._current = weakref.ref(current := _Pass(self._take, self._passes))
        return current

    def _take(self, current: _Pass[T]) -> T:
        if current.ended:
            raise StopIteration
        if current.number != self._passes:
            raise RuntimeError(
                "This ResumableLoader was iterated anew or resumed while this loop was still using it, and it has "
                "only one position. Start the loop again, or give the other use a loader of its own."
            )
        if current.broken:
            raise RuntimeError("A ResumableLoader cannot go on past an error in this loader. Catch it in the dataset.")
        current.broken = True
        batches = current.batches = self._begin() if current.batches is None else current.batches
        try:
            batch: T = next(batches)
        except StopIteration:
            current.ended, current.batches = True, None
            self._end_epoch()
            raise
        except Exception:
            if self._reading.skips_cheaply:  # a DataLoader goes on with the next batch
                self._count(None)
                current.broken = False
            raise
        self._count(digest_of(batch))
        current.broken = False
        return batch

    def _begin(self) -> Iterator[Any]:
        # At the start of every epoch, so that a loader which is in no checkpoint draws as much after a resume.
        if not self._position or not self._seeds:
            drawn = generators.draw_seeds()
            self._seeds = self._seeds or drawn
        if self._resumed and (rest := self._catch_up()) is not None:
            return rest
        self._first_states = generators.states_of(self._own_generators())
        return self._batches(self._epoch, self._position)

    def _count(self, digest: str | None) -> None:
        self._last = _Delivered(self._epoch, self._position, digest, self._first_states)
        self._position += 1

    def _end_epoch(self) -> None:
        self._epoch, self._position, self._under_way = self._epoch + 1, 0, False

    def _batches(self, epoch: int, start: int) -> Iterator[Any]:
        for part in _parts_of(self._loader):
            if callable(getattr(part, "set_epoch", None)):
                part.set_epoch(epoch)
        return self._reading.batches([generators.derived(seed, epoch) for seed in self._seeds or ()], start)

    def _catch_up(self) -> Iterator[Any] | None:
        """The rest of the epoch that was under way, if one was. The last batch is made again, as a check."""
        self._resumed, last, reading = False, self._last, self._reading
        if doubt := reading.doubt(self._epoch) or _disorder(self._loader):
            logger.warning("The loader's resume may not be exact: %s.", doubt)
        if last is None or not (self._position or reading.skips_cheaply):
            return None
        own = self._own_generators()
        self._first_states = last.first_states if len(last.first_states) == len(own) else generators.states_of(own)
        checked = reading.repeats and last.digest is not None
        with generators.Private(own, states=self._first_states):
            batches = self._batches(last.epoch, last.number + (not checked))
            again = next(batches, END) if checked else None
        if checked and (again is END or digest_of(again) != last.digest):
            logger.warning(
                "The loader's resume is not exact: batch %d of epoch %d is not what it was. The data has changed, or "
                "it depends on something that cannot be restored, such as a generator with no seed, a file listing "
                "in no fixed order, or a sampler that keeps its order from the epoch before.",
                last.number,
                last.epoch,
            )
        return batches if self._position else None

    def _own_generators(self) -> list[Any]:
        loader = self._loader
        if isinstance(self._reading, ByIndex):  # which seeds the dataset's for each batch
            seeded = generators_in(loader.dataset, loader.collate_fn)
            found = generators_in(loader.generator, loader.sampler, loader.batch_sampler)
            return [g for g in found if g is loader.generator or not any(g is other for other in seeded)]
        parts = [getattr(loader, name, None) for name in ("generator", "collate_fn")]
        return generators_in(*parts, *_parts_of(loader)[isinstance(loader, DataLoader) :])

    def _shape(self) -> list[int]:
        """The ranks, and the samples in a batch where that is known."""
        size = _number_in(self._loader, "batch_size")
        return [rank_and_count()[1], 1 if size is None else size]

    def _replicas(self) -> int | None:
        """Among how many its sampler divides the data. Under pipeline or tensor parallelism, they are not all ranks."""
        return _number_in(self._loader, "num_replicas")

    def state_dict(self) -> dict[str, Any]:
        return {
            "epoch": self.epoch,
            "position": self._position,
            "seeds": self._seeds,
            "rank": rank_and_count()[0],
            "shape": self._shape(),
            "replicas": self._replicas(),
            "generators": generators.states_of(self._own_generators()),
            "last": self._last and asdict(self._last),
            "reading": self._reading.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._epoch, self._position = state["epoch"], state["position"]
        self._last = state["last"] and _Delivered(**state["last"])
        self._passes += 1
        self._under_way, self._resumed = False, True
        (ranks, size), (new_ranks, new_size) = state["shape"], self._shape()
        same = (ranks, size) == (new_ranks, new_size)
        if (replicas := state.get("replicas")) and (new_replicas := self._replicas()):
            ranks, new_ranks, same = replicas, new_replicas, same and replicas == new_replicas
        self._reading.load_state_dict(state["reading"] if same and isinstance(self._reading, ByOwnState) else None)
        own = self._own_generators()
        # A new rank keeps its own randomness, or it would repeat another rank's.
        if same or state["rank"] == rank_and_count()[0]:
            self._seeds = state["seeds"]
            if len(own) == len(state["generators"]):
                generators.set_states(own, state["generators"])
            else:
                logger.warning("The loader's resume may not be exact: it has other random generators than it had.")
        elif self._last is not None:
            self._last.first_states = []
        if not same:
            self._rescale(ranks * size, new_ranks * new_size)

    def _rescale(self, before: int, now: int) -> None:
        """Go on after as many samples. With a DistributedSampler, these are the very samples that were seen."""
        seen = self._position * before
        self._position = seen // now
        last = self._last if self._position else None
        self._last = last and _Delivered(last.epoch, self._position - 1, None, last.first_states)
        logger.warning(
            "The loader's resume is not exact: the ranks or the batch size have changed. It goes on with batch %d "
            "of epoch %d, after %d samples where %d were seen.",
            self._position,
            self._epoch,
            self._position * now,
            seen,
        )


def _reading_of(loader: Any) -> Reading:
    if is_stateful(loader):
        return ByOwnState(loader)
    if is_exactly(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset):
        return ByIndex(loader)
    return Replay(loader)


def _settings_of(loader: Any) -> dict[str, int]:
    held = vars(loader) if isinstance(loader, DataLoader) else {}
    return {name: id(value) for name, value in held.items() if not name.startswith("_") and name != "next_iter_state"}


def _parts_of(loader: Any) -> list[Any]:
    """The loader, and what it draws on."""
    batch_sampler = getattr(loader, "batch_sampler", None)
    sampler, dataset = getattr(loader, "sampler", None), getattr(loader, "dataset", None)
    parts = (loader, batch_sampler, getattr(batch_sampler, "sampler", None), sampler, dataset)
    return list({id(part): part for part in parts if part is not None}.values())


def _number_in(loader: Any, name: str) -> int | None:
    """That setting of the first of its parts that has it."""
    values = (getattr(part, name, None) for part in _parts_of(loader))
    return next((value for value in values if isinstance(value, int)), None)


def _disorder(loader: Any) -> str | None:
    unordered = getattr(loader, "num_workers", 0) > 1 and not getattr(loader, "in_order", True)
    return "with in_order=False, batches come as workers finish them" if unordered else None

"""What a way of reading a loader from any batch on must offer, and the way that suits any loader: replay."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

from torch.utils.data import DataLoader

from safeckpt.core.generators import GLOBALS, Private
from safeckpt.dataloader.worker_signals import parent_pipe, shield
from safeckpt.runtime.log import logger

END = object()


class Reading(ABC):
    skips_cheaply = False
    """Whether starting late in an epoch costs next to nothing."""
    repeats = True
    """Whether it can deliver again the batch that it delivered last before a resume."""

    @abstractmethod
    def batches(self, seeds: Sequence[int], start: int) -> Iterator[Any]:
        """An epoch from batch `start` on. `seeds` are this epoch's, one for each global generator."""

    def state_dict(self) -> Any:
        return None

    def load_state_dict(self, state: Any) -> None:  # noqa: B027
        """`state` is None where what was saved no longer applies."""

    def doubt(self, epoch: int) -> str | None:
        """Why a resume in `epoch` may not be exact, if that is known beforehand."""
        return None


@dataclass
class WorkerStart:
    """A `worker_init_fn` that keeps the worker alive through a signal to stop, and then runs the user's."""

    line: Any
    users: Callable[[int], None] | None

    def __call__(self, worker: int) -> None:
        shield(self.line)
        if self.users is not None:
            self.users(worker)


def is_exactly(loader: Any, cls: Any) -> bool:
    """Whether `loader` iterates as `cls` does. Accelerate's loaders only claim to be DataLoaders."""
    return cls is not None and issubclass(type(loader), cls) and type(loader).__iter__ is cls.__iter__


def with_shielded_workers(loader: DataLoader[Any]) -> DataLoader[Any]:
    clone = copy.copy(loader)
    if clone.num_workers:
        clone.worker_init_fn = WorkerStart(parent_pipe(), loader.worker_init_fn)
    return clone


def drained(batches: Iterator[Any], stream: Private) -> Iterator[Any]:
    """The batches, each made under `stream`."""
    while True:
        with stream:
            batch = next(batches, END)
        if batch is END:
            return
        yield batch


class Replay(Reading):
    """Loads the batches before `start` again, and drops them."""

    def __init__(self, loader: Any) -> None:
        self._loader = with_shielded_workers(loader) if is_exactly(loader, DataLoader) else loader

    def batches(self, seeds: Sequence[int], start: int) -> Iterator[Any]:
        stream = Private(GLOBALS, seeds=seeds)
        if start:
            logger.info("Loading %d batches again to get back to the loader's position.", start)
        with stream:
            batches = iter(self._loader)
            next(islice(batches, start, start), None)
        return drained(batches, stream)

    def doubt(self, epoch: int) -> str | None:
        if epoch and getattr(self._loader, "persistent_workers", False):
            return (
                "persistent workers carry their random state from epoch to epoch, and it cannot be saved. If the "
                "dataset draws random numbers, pass persistent_workers=False"
            )
        return None

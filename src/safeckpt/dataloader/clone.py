"""A copy of a plain DataLoader that can start late. Its workers outlive a signal and report their random state."""

import copy
import weakref
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch

from safeckpt.core.internals.processes import stop_persistent_workers
from safeckpt.dataloader import prepared
from safeckpt.dataloader.batch_digest import digest_of
from safeckpt.dataloader.position import FETCHED_AGAIN, LoaderPosition, Workers
from safeckpt.dataloader.reading import WorkerStart
from safeckpt.dataloader.worker_rng import WorkerSide
from safeckpt.dataloader.worker_signals import parent_pipe


@dataclass
class _Skipping:
    """A sampler without its first few."""

    sampler: Any
    count: int = 0

    def __iter__(self) -> Iterator[Any]:
        return islice(self.sampler, self.count, None)


class LoaderClone:
    def __init__(self, loader: Any) -> None:
        self._loader = loader
        self._class = type(loader)
        self.lasting_workers: Workers | None = None
        """The random states of persistent workers, once they have run."""
        self._kept: list[Any] = []
        # Within a cycle of garbage, torch waits five seconds for each persistent worker. This keeps them out of ours.
        weakref.finalize(self, self._kept.clear)

    def reset(self, lasting_workers: Workers | None = None) -> None:
        self._kept.clear()
        self.lasting_workers = lasting_workers

    def stop_workers(self) -> None:
        for clone in self._kept:
            stop_persistent_workers(clone)

    def batches(self, position: LoaderPosition, skipped: int) -> Iterator[Any]:
        workers = dict(position.workers[-1][1])
        clone = self._kept[0] if self._kept else self._copy(workers, position.had_workers)
        if self._loader.persistent_workers:
            self._kept[:], self.lasting_workers = [clone], workers
        clone.skipping.count = skipped
        return self._noted(enumerate(clone, skipped + 1), position, workers)

    def _noted(self, batches: Iterator[tuple[int, Any]], position: LoaderPosition, workers: Workers) -> Iterator[Any]:
        many, rounds = self._loader.num_workers, deque(position.workers[1:], FETCHED_AGAIN + 2)
        for number, batch in batches:
            if many:
                batch, report = batch
                if report.states is not None:
                    workers[report.worker] = report.states
                if number % many == 0:
                    rounds.append((number, dict(workers)))
                    position.workers = [position.workers[0], *rounds]
            position.digest = digest_of(batch)
            yield batch

    def _copy(self, workers: Workers, has_drawn_its_seed: bool) -> Any:
        loader, clone = self._loader, copy.copy(self._loader)
        prepared.set_class(clone, self._class)
        name = "sampler" if loader.batch_sampler is None else "batch_sampler"
        vars(clone)[name] = clone.skipping = _Skipping(getattr(loader, name))
        if loader.num_workers:
            start = WorkerStart(parent_pipe(), loader.worker_init_fn)
            side = WorkerSide(loader.collate_fn, start, always=loader.persistent_workers)
            side.carried, clone.collate_fn, clone.worker_init_fn = dict(workers), side, side.start
        if has_drawn_its_seed:
            clone.generator = torch.Generator()
        return clone

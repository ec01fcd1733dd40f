"""A copy of a plain DataLoader that can start late. Its workers outlive a signal and report their random state."""

import copy
import weakref
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch

from safeckpt.dataloader import prepared
from safeckpt.dataloader.batch_digest import digest_of
from safeckpt.dataloader.position import FETCHED_AGAIN, Place, Workers
from safeckpt.dataloader.reading import WorkerStart
from safeckpt.dataloader.worker_rng import WorkerSide
from safeckpt.dataloader.worker_signals import lifeline


@dataclass
class _Skipping:
    """A sampler without its first few."""

    sampler: Any
    count: int = 0

    def __iter__(self) -> Iterator[Any]:
        return islice(self.sampler, self.count, None)


class Twin:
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

    def batches(self, place: Place, skipped: int) -> Iterator[Any]:
        many, workers = self._loader.num_workers, dict(place.workers[-1][1])
        twin = self._kept[0] if self._kept else self._copy(workers, place.had_workers)
        if self._loader.persistent_workers:
            self._kept[:], self.lasting_workers = [twin], workers
        twin.skipping.count = skipped
        rounds = deque(place.workers[1:], FETCHED_AGAIN + 2)
        for number, batch in enumerate(twin, skipped + 1):
            if many:
                batch, report = batch
                if report.states is not None:
                    workers[report.worker] = report.states
                if number % many == 0:
                    rounds.append((number, dict(workers)))
                    place.workers = [place.workers[0], *rounds]
            place.digest = digest_of(batch)
            yield batch

    def _copy(self, workers: Workers, has_drawn_its_seed: bool) -> Any:
        loader, twin = self._loader, copy.copy(self._loader)
        prepared.set_class(twin, self._class)
        name = "sampler" if loader.batch_sampler is None else "batch_sampler"
        vars(twin)[name] = twin.skipping = _Skipping(getattr(loader, name))
        if loader.num_workers:
            start = WorkerStart(lifeline(), loader.worker_init_fn)
            side = WorkerSide(loader.collate_fn, start, always=loader.persistent_workers)
            side.carried, twin.collate_fn, twin.worker_init_fn = dict(workers), side, side.start
        if has_drawn_its_seed:
            twin.generator = torch.Generator()
        return twin

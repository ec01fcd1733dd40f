"""Reading a map-style DataLoader from any batch on, without loading those before it.

Each batch is made with the generators seeded for it alone, so it is the same whichever worker makes it
and whatever was made before.
"""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count, islice
from typing import Any

import torch
from torch.utils.data import DataLoader

from safeckpt.core import generators
from safeckpt.core.generators import GLOBALS, Private, derived
from safeckpt.dataloader.owned_generators import generators_in
from safeckpt.dataloader.reading import Reading, WorkerStart, drained
from safeckpt.dataloader.worker_signals import parent_pipe

_in_this_worker: list[Any] = []


def _seeds(batch_seed: int, many: int) -> list[int]:
    return [derived(batch_seed, number) for number in range(many)]


def _generators(sources: Sequence[Any]) -> list[Any]:
    return [*GLOBALS, *generators_in(*sources)]


def _seed_worker(seed: int, indices: Any) -> Any:
    for generator, value in zip(_in_this_worker, _seeds(seed, len(_in_this_worker)), strict=True):
        generators.seed(generator, value)
    return indices


@dataclass
class _Order:
    """A batch's indices on their way to a worker, which is seeded as it takes them off its queue.

    This leaves the dataset as it is, also for `get_worker_info()`.
    """

    seed: int
    indices: Any

    def __reduce__(self) -> tuple[Any, ...]:
        return _seed_worker, (self.seed, self.indices)


@dataclass
class _SeededStart:
    start: WorkerStart
    sources: Sequence[Any]

    def __call__(self, worker: int) -> None:
        self.start(worker)
        _in_this_worker[:] = _generators(self.sources)


class _Feed:
    """Stands in for the sampler."""

    orders: Iterator[Any] = iter(())

    def __iter__(self) -> Iterator[Any]:
        return self.orders


class ByIndex(Reading):
    skips_cheaply = True

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._loader = loader
        self._feed = _Feed()
        self._sources = (loader.dataset, loader.collate_fn)
        self._inner = copy.copy(loader)
        # Its own generator, since with persistent workers torch draws from it in the first epoch only.
        self._inner.generator = torch.Generator()
        if loader.num_workers:
            self._inner.worker_init_fn = _SeededStart(WorkerStart(parent_pipe(), loader.worker_init_fn), self._sources)
        vars(self._inner)["sampler" if loader.batch_sampler is None else "batch_sampler"] = self._feed

    def batches(self, seeds: Sequence[int], start: int) -> Iterator[Any]:
        loader, stream = self._loader, Private(GLOBALS, seeds=seeds)
        with stream:
            indices = iter(loader.sampler if loader.batch_sampler is None else loader.batch_sampler)
            # As torch does, so that a generator of the user's gives the order that it gave before.
            base = int(torch.empty((), dtype=torch.int64, device="cpu").random_(generator=loader.generator))
            next(islice(indices, start, start), None)
        self._inner.generator.manual_seed(base)
        orders = (_Order(derived(base, number), batch) for number, batch in enumerate(drained(indices, stream), start))
        if not loader.num_workers:
            return self._in_this_process(orders)
        self._feed.orders = orders
        return iter(self._inner)

    def _in_this_process(self, orders: Iterator[_Order]) -> Iterator[Any]:
        pending: list[Any] = []
        self._feed.orders = (pending.pop() for _ in count())
        batches, seeded = iter(self._inner), _generators(self._sources)

        def load(order: _Order) -> Any:
            pending.append(order.indices)
            with Private(seeded, seeds=_seeds(order.seed, len(seeded))):
                return next(batches)

        return map(load, orders)  # which, unlike a generator, goes on after an error

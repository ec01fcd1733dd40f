"""Reading a loader that has a state of its own, such as torchdata's, and adding the random state that it lacks."""

import copy
from collections.abc import Iterator, Sequence
from typing import Any

from torch.utils.data import IterableDataset

from safeckpt.core import generators, internals
from safeckpt.core.generators import GLOBALS, Private
from safeckpt.core.kinds.classes import is_stateful
from safeckpt.dataloader.owned_generators import generators_in
from safeckpt.dataloader.reading import Reading, drained, is_exactly, with_shielded_workers
from safeckpt.dataloader.worker_rng import WorkerSide
from safeckpt.runtime.log import logger


class ByOwnState(Reading):
    repeats = False

    def __init__(self, loader: Any) -> None:
        self._loader = loader
        self._side: WorkerSide | None = None
        if is_exactly(loader, internals.imported(*internals.STATEFUL_LOADER)) and loader.num_workers:
            self._loader = with_shielded_workers(loader)
            self._side = WorkerSide(loader.collate_fn, self._loader.worker_init_fn)
            self._loader.collate_fn, self._loader.worker_init_fn = self._side, self._side.start
        self._stream: Private | None = None
        self._workers: dict[int, list[Any]] = {}
        self._loaded: dict[str, Any] | None = None
        self._ended = False

    def state_dict(self) -> Any:
        if self._loaded is not None or self._stream is None:  # asking torchdata now would start its workers
            return self._loaded
        own = copy.deepcopy(self._loader.state_dict())
        return {"own": own, "here": list(self._stream.states), "workers": dict(self._workers), "ended": self._ended}

    def load_state_dict(self, state: Any) -> None:
        self._loaded, self._stream = state, None

    def doubt(self, epoch: int) -> str | None:
        if self._side is None and getattr(self._loader, "num_workers", None):
            return "the loader's own state lacks its workers' random state, which matters if the dataset draws from it"
        return None

    def batches(self, seeds: Sequence[int], start: int) -> Iterator[Any]:
        loaded, self._loaded = self._loaded, None
        goes_on = start or getattr(self._loader, "persistent_workers", False)
        self._workers = dict(loaded["workers"]) if loaded and goes_on else self._workers if goes_on else {}
        carried = self._carries()
        if self._side is not None:
            self._side.carried = dict(self._workers) if carried else {}
        self._stream = stream = Private(GLOBALS, seeds=seeds)
        if loaded:
            self._loader.load_state_dict(loaded["own"])
        if loaded and not start:
            # torchdata first rebuilds the epoch that ended. Make it do so now, where its draws do not count.
            drawn_from = [*GLOBALS, *generators_in(self._loader)]
            with Private(drawn_from, states=generators.states_of(drawn_from)):
                self._loader.state_dict() if loaded["ended"] else iter(self._loader)
        with stream:
            batches = iter(self._loader)
        if loaded and start:
            stream.states = loaded["here"]
        self._ended = False
        delivered = self._to_the_end(drained(batches, stream))
        if self._side is not None:
            delivered = self._without_reports(delivered, set(self._workers) if loaded else set(), carried)
        for _ in range(0 if loaded else start):
            next(delivered, None)
        return delivered

    def _to_the_end(self, batches: Iterator[Any]) -> Iterator[Any]:
        yield from batches
        self._ended = True

    def _carries(self) -> bool:
        """False where torchdata can only replay the dataset, which needs the workers' first random state."""
        dataset = getattr(self._loader, "dataset", None)
        return not isinstance(dataset, IterableDataset) or is_stateful(dataset)

    def _without_reports(self, batches: Iterator[Any], resumed: set[int], carried: bool) -> Iterator[Any]:
        for batch, report in batches:
            if report.worker in resumed:
                resumed.remove(report.worker)
                replayed = report.made > 1
                if replayed == carried or (replayed and self._loader.persistent_workers):
                    resumed.clear()
                    logger.warning(
                        "The loader's resume may not be exact: its workers draw random numbers, and their state "
                        "cannot be matched to the loader's. Give the dataset itself state_dict and "
                        "load_state_dict, and leave snapshot_every_n_steps at 1."
                    )
            if report.states is not None:
                self._workers[report.worker] = report.states
            yield batch

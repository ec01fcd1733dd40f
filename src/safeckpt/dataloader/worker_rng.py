"""Carrying a loader's workers' random state from one process's life to the next."""

from collections.abc import Callable
from typing import Any

from torch.utils.data import get_worker_info

from safeckpt.core import generators
from safeckpt.core.generators import GLOBALS
from safeckpt.dataloader.owned_generators import generators_in


class _Report:
    """What a worker sends with a batch. Not a container, which torch would search for tensors to pin."""

    def __init__(self, worker: int, made: int, states: list[Any] | None) -> None:
        self.worker = worker
        self.made = made
        self.states = states
        """None for as long as the worker has drawn no random number."""


class WorkerSide:
    """Both ends of a worker's randomness: set when it starts, and reported with each batch."""

    def __init__(self, collate: Callable[[Any], Any], start: Callable[[int], None], *, always: bool = False) -> None:
        """`always` reports a state that the worker has not drawn from, for when its seed cannot be had again."""
        self._always = always
        self._collate = collate
        self._start = start
        self.carried: dict[int, list[Any]] = {}

    def start(self, worker: int) -> None:
        self._start(worker)
        info = get_worker_info()
        assert info is not None
        self._generators = [*GLOBALS, *generators_in(info.dataset, self._collate)]
        self._worker, self._made = worker, 0
        self._untouched: list[Any] | None = None if self._always else generators.states_of(self._generators)
        if worker in self.carried:
            generators.set_states(self._generators, self.carried[worker])

    def __call__(self, items: Any) -> tuple[Any, _Report]:
        batch = self._collate(items)
        states = generators.states_of(self._generators)
        if self._untouched is not None and not generators.are_equal(states, self._untouched):
            self._untouched = None
        self._made += 1
        return batch, _Report(self._worker, self._made, states if self._untouched is None else None)

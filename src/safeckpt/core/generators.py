"""Reading, setting and seeding the random generators of Python, NumPy and torch alike."""

import random
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import xxhash

from safeckpt.core.kinds.torch_values import as_bytes, as_tensor

TYPES = (random.Random, np.random.RandomState, np.random.Generator, torch.Generator)
# The two modules have the methods of their hidden generators.
GLOBALS: tuple[Any, ...] = (random, np.random, torch.default_generator)


def state_of(generator: Any) -> Any:
    """As plain values, which no load moves to a device."""
    if isinstance(generator, torch.Generator):
        return as_bytes(generator.get_state())
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if hasattr(generator, "getstate") else generator.get_state(legacy=False)


def states_of(generators: Sequence[Any]) -> list[Any]:
    return list(map(state_of, generators))


def set_states(generators: Sequence[Any], states: Sequence[Any]) -> None:
    for generator, state in zip(generators, states, strict=True):
        if isinstance(generator, torch.Generator):
            generator.set_state(as_tensor(state))
        elif isinstance(generator, np.random.Generator):
            generator.bit_generator.state = state
        elif hasattr(generator, "setstate"):
            generator.setstate(state)
        else:
            generator.set_state(state)


def derived(*parts: object) -> int:
    """A seed that depends on `parts` alone."""
    return xxhash.xxh3_64_intdigest(repr(parts).encode()) >> 1


def are_equal(first: Any, second: Any) -> bool:
    """For states, which may hold arrays."""
    if isinstance(first, dict):
        return are_equal(list(first.values()), list(second.values()))
    if isinstance(first, list):
        return all(map(are_equal, first, second))
    return bool(np.array_equal(first, second) if isinstance(first, np.ndarray) else first == second)


def seed(generator: Any, value: int) -> None:
    if isinstance(generator, torch.Generator):
        generator.manual_seed(value)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(value).state
    elif hasattr(generator, "setstate"):
        generator.seed(value)
    else:
        generator.seed(divmod(value, 2**32))


def draw_seeds() -> list[int]:
    """One from each global generator. Ranks that share only one of them still share what comes of it."""
    torch_seed = int(torch.randint(2**62, (), device="cpu"))
    return [random.getrandbits(62), int(np.random.randint(2**62, dtype=np.int64)), torch_seed]


class Private:
    """Within the block, `generators` follow a sequence of their own, which the next block goes on with."""

    def __init__(self, generators: Sequence[Any], *, seeds: Sequence[int] = (), states: Sequence[Any] = ()) -> None:
        self._generators = generators
        self._seeds = seeds
        self.states = states

    def __enter__(self) -> None:
        self._outer = states_of(self._generators)
        if self.states:
            set_states(self._generators, self.states)
        else:
            for generator, value in zip(self._generators, self._seeds, strict=True):
                seed(generator, value)

    def __exit__(self, *_: object) -> None:
        self.states = states_of(self._generators)
        set_states(self._generators, self._outer)

"""Finding the random generators that a dataset, a sampler or a transform keeps for itself."""

import contextlib
import functools
import types
from collections import deque
from collections.abc import Iterable
from typing import Any

from safeckpt.core.generators import TYPES

# Generators sit near the top, as in dataset.transform.transforms[2].rng. The data lies in long containers.
_MOST_OBJECTS = 2000
_LONGEST = 64
_PLAIN = (str, int, float, type(None))


def generators_in(*roots: Any) -> list[Any]:
    """In an order that depends only on how the objects were built."""
    return list(generators_by_path(*roots).values())


def generators_by_path(*roots: Any) -> dict[str, Any]:
    """Each under a name that stays the same when another generator is made later."""
    found, queue = {}, deque((str(number), root) for number, root in enumerate(roots))
    seen: set[int] = set()
    while queue and len(seen) < _MOST_OBJECTS:
        path, value = queue.popleft()
        if id(value) not in seen:
            seen.add(id(value))
            if type(value) in TYPES:
                found[path] = value
            else:
                parts = enumerate(_parts(value))
                queue.extend((f"{path}.{n}", part) for n, part in parts if not isinstance(part, _PLAIN))
    return found


def _parts(value: Any) -> Iterable[Any]:
    if type(value) in (list, tuple, dict):
        return () if len(value) > _LONGEST else value.values() if type(value) is dict else value
    if isinstance(value, (type, types.ModuleType)) or type(value).__module__ == "logging":
        return ()
    if isinstance(value, functools.partial):
        return value.func, *value.args, *value.keywords.values()
    if isinstance(value, types.MethodType):
        return (value.__self__,)
    if isinstance(value, types.FunctionType):
        named = (value.__globals__.get(name) for name in value.__code__.co_names)
        return *_enclosed(value), *(value.__defaults__ or ()), *(item for item in named if type(item) in TYPES)
    try:
        return list(object.__getattribute__(value, "__dict__").values())
    except AttributeError:
        return ()


def _enclosed(function: types.FunctionType) -> Iterable[Any]:
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # not assigned yet
            yield cell.cell_contents

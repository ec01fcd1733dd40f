"""The containers that a save looks into, and that a load fills in place."""

import argparse
import copy
import enum
import types
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import numpy as np

from safeckpt.core.kinds import classes, records, registry
from safeckpt.core.kinds.attributes import attributes_of, instance_dict, set_attribute
from safeckpt.format.structure import joined, label_of

SCALARS = frozenset({type(None), bool, int, float, str})
_NEAREST, _NEAREST_IN_ONE = 2000, 100


def has_attributes(value: object) -> bool:
    """Whether it is a container whose items are its attributes."""
    cls = type(value)
    if cls in (argparse.Namespace, types.SimpleNamespace):
        return True
    if classes.kind_of(value) is classes.OBJECT:
        return not classes.has_own_pickling(cls)
    return records.is_record(cls)


def items_of(value: Any) -> dict[Any, Any] | None:
    """By key, by position or by name. None for what is no container, as a stateful or a registered object is not."""
    cls = type(value)
    if cls is dict:
        return value  # type: ignore[no-any-return]
    if cls is list or cls is tuple:
        return dict(enumerate(value))
    if cls in SCALARS or registry.is_registered(value) or classes.is_stateful(value):
        return None
    if isinstance(value, dict):
        return records.items_in(value) if records.is_attribute_dict(cls) else value
    if isinstance(value, tuple) and (fields := classes.fields_of(cls)) is not None:
        return dict(zip(fields, value, strict=True))
    if isinstance(value, (list, tuple, deque)):
        return dict(enumerate(value))
    if cls is np.ndarray:
        return dict(enumerate(value.flat)) if value.dtype == object else None
    return attributes_of(value) if has_attributes(value) else None


def is_only_scalars(value: Any) -> bool:
    """A quick look, which spares a walk through a long log."""
    members = value.values() if type(value) is dict else value if type(value) in (list, tuple, deque) else None
    return members is not None and SCALARS.issuperset(map(type, members))


def reachable_from(value: object, most_in_one: int | None = None) -> Iterator[Any]:
    """It, and all that it holds as items or as attributes, the nearest first. Code is not looked into."""
    waiting: deque[Iterable[Any]] = deque([[value]])
    seen: dict[int, object] = {}
    while waiting:
        for each in waiting.popleft():
            if type(each) in SCALARS:
                yield each
            elif id(each) not in seen and not isinstance(each, (type, types.ModuleType)):
                yield seen.setdefault(id(each), each)
                if isinstance(each, types.MethodType):
                    waiting.append([each.__self__])
                    continue
                waiting.append(attributes_of(each).values())
                if isinstance(each, (dict, list, tuple, deque, set, frozenset)):
                    waiting.append(islice(dict.values(each) if isinstance(each, dict) else each, most_in_one))


def nearest_to(value: object) -> list[Any]:
    """What an object keeps for its own work, and not all of its data."""
    return list(islice(reachable_from(value, _NEAREST_IN_ONE), _NEAREST))


def with_items(container: Any, changes: dict[Any, Any]) -> Any:
    """The container itself with these items set. For a tuple, another."""
    if isinstance(container, tuple):
        items = list(((items_of(container) or {}) | changes).values())
        return classes.new_tuple(type(container), items) if changes else container
    for key, item in changes.items():
        if records.is_attribute_dict(type(container)):
            records.set_item(container, key, item)
            if key in (instance_dict(container) or ()):  # EasyDict keeps each item twice
                set_attribute(container, key, item)
        elif isinstance(container, np.ndarray):
            container[np.unravel_index(key, container.shape)] = item
        elif isinstance(container, (dict, list, deque)):
            container[key] = item
        else:
            set_attribute(container, key, item)
    return container


def with_only(container: Any, model: Any, items: dict[Any, Any]) -> Any:
    """The container itself, with `items` in the place of its own. Where it cannot change, one like `model`.

    Attributes that `items` lack stay, since code counts on them: such as an option that a script has gained.
    """
    if isinstance(container, tuple):
        own = items_of(container) or {}
        is_same = len(own) == len(items) and all(own[key] is item for key, item in items.items())
        return container if is_same else with_items(model, items)
    if records.is_frozen(container):  # it may be a default that others share, or a key
        return with_items(copy.copy(model), items)
    if isinstance(container, deque) and container.maxlen != model.maxlen:
        return with_items(model, items)
    if isinstance(container, np.ndarray) and container.shape != model.shape:
        return with_items(model, items)
    if isinstance(container, (list, deque)):
        container.clear()
        container.extend(items.values())
        return container
    if records.is_attribute_dict(type(container)):
        records.clear(container)
    elif isinstance(container, dict):
        container.clear()
    return with_items(container, items)


def child_path(path: str, key: object, position: int) -> str:
    return joined(path, key.name or f"#{position}" if isinstance(key, enum.Enum) else label_of(key, position))

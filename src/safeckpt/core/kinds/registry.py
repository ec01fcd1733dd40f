"""Users' own types."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch

from safeckpt.core.kinds.base import Kind, Refusal, qualified_name

T = TypeVar("T")

_STRUCTURAL = (type(None), bool, int, float, str, list, tuple, dict, OrderedDict, torch.Tensor)


class _Registration(NamedTuple):
    cls: type
    name: str
    to_state: Callable[[Any], Any]
    from_state: Callable[[Any], Any]


_by_type: dict[type, _Registration] = {}
_by_name: dict[str, _Registration] = {}


def register(
    cls: type[T], to_state: Callable[[T], Any], from_state: Callable[[Any], T], *, name: str | None = None
) -> None:
    """Teach safeckpt a type. Call it in the process that saves and in the one that loads.

    `to_state` turns an instance into anything that safeckpt can save, and `from_state` turns that back.
    It covers `cls` itself and not its subclasses. Files refer to the type by `name`, which defaults to
    `module:class`; give your own, and the class can move. A class may be registered under several names:
    all of them load, and the last one saves.
    """
    if not isinstance(cls, type) or not callable(to_state) or not callable(from_state):
        raise TypeError("register takes a class and two functions: register(cls, to_state, from_state).")
    if cls in _STRUCTURAL:
        raise ValueError(f"{cls.__name__} is built into the format, and cannot be registered.")
    name = qualified_name(cls) if name is None else name
    if type(name) is not str or not name:
        raise TypeError(f"name must be a non-empty string, not {name!r}.")
    # A notebook that runs a cell again defines the class again.
    if name in _by_name and qualified_name(holder := _by_name[name].cls) != qualified_name(cls):
        raise ValueError(f"The name {name!r} is already registered for {qualified_name(holder)}. Choose another.")
    _by_type[cls] = _by_name[name] = _Registration(cls, name, to_state, from_state)


def is_registered(value: object) -> bool:
    return type(value) in _by_type


def is_registered_class(cls: type) -> bool:
    return cls in _by_type


def how_to_register(cls: type) -> str:
    return (
        f"safeckpt.register({cls.__name__}, to_state=lambda value: ..., from_state=lambda state: ...), "
        "where to_state returns tensors, containers and plain values"
    )


def _split(value: object) -> tuple[str, Any]:
    registration = _by_type[type(value)]
    try:
        return registration.name, registration.to_state(value)
    except Exception as error:
        raise Refusal(f"the to_state registered for {registration.name!r} raised {error!r}") from error


def _join(name: str, state: Any) -> Any:
    if name not in _by_name:
        raise Refusal(
            f"no type is registered as {name!r}. Call safeckpt.register(cls, to_state, from_state, "
            f"name={name!r}) before loading"
        )
    try:
        return _by_name[name].from_state(state)
    except Exception as error:
        raise Refusal(f"the from_state registered for {name!r} raised {error!r}") from error


REGISTERED = Kind("registered", (), _split, _join, (str, object), keeps_identity=True)

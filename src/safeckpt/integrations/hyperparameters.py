"""Lightning's hyperparameters as values that a file can hold, and back. `torch.load` needs this without Lightning."""

import dataclasses
from collections.abc import Callable
from typing import Any

from torch import nn

from safeckpt.core import internals
from safeckpt.core.containers import reachable_from
from safeckpt.core.flatten import flatten
from safeckpt.core.kinds import records
from safeckpt.core.kinds.attributes import attributes_of, set_attribute
from safeckpt.core.kinds.base import Refusal
from safeckpt.core.kinds.classes import find_imported
from safeckpt.core.kinds.registry import is_registered
from safeckpt.errors import UnsupportedValueError
from safeckpt.runtime.log import logger

KEYS = ("hyper_parameters", "datamodule_hyper_parameters")
_TYPES = ("hparams_type", "datamodule_hparams_type")
_MODULE = "safeckpt:module"
_LEFT_OUT = "safeckpt:left out"
_CLASS = "safeckpt:class"
"""Only in the files of 0.1.0."""


def encoded(checkpoint: dict[str, Any], *, leave_out: Callable[[str, str], None] | None = None) -> dict[str, Any]:
    """With `leave_out`, a module that cannot be saved is reported to it, by name and cause. Without, it is refused."""
    state = dict(checkpoint)
    for key in (key for key in _TYPES if isinstance(state.get(key), type)):  # only ever one of OmegaConf's
        state[key] = state[key].__name__
    for key in (key for key in KEYS if isinstance(state.get(key), dict)):
        state[key], made = {}, dict[int, Any]()
        for name, value in checkpoint[key].items():
            try:
                state[key][name] = _checked(value, made, key, name)
            except UnsupportedValueError as error:
                if leave_out is None or not isinstance(value, nn.Module):
                    raise error.with_note("Or use save_hyperparameters(ignore=[...]).") from None
                leave_out(name, str(error))
                state[_LEFT_OUT] = [*state.get(_LEFT_OUT, ()), name]
    return state


def _checked(value: Any, made: dict[int, Any], key: str, name: Any) -> Any:
    try:
        plain = _encode(value, made)
    except Refusal as refusal:
        raise refusal.at(f"{key}.{name}") from None
    flatten({key: {name: plain}}, as_pickled=_holds_module(plain))
    return plain


def _holds_module(value: Any) -> bool:
    return any(
        isinstance(each, nn.Module) or (type(each) is dict and _MODULE in each) for each in reachable_from(value)
    )


def _within(value: Any, change: Callable[[Any], Any]) -> Any:
    """`value` itself if nothing in it changes."""
    if isinstance(value, dict) and not is_registered(value):
        items = {key: change(item) for key, item in value.items()}
        return value if all(items[key] is item for key, item in value.items()) else type(value)(items)
    if type(value) in (list, tuple):
        changed = list(map(change, value))
        return value if all(new is old for new, old in zip(changed, value, strict=True)) else type(value)(changed)
    return value


def _check_inert(cls: type, attributes: dict[str, Any]) -> None:
    """A module is rebuilt from its attributes, and none of its code runs on a file's values."""
    records.check_inert(cls, attributes)
    own = {name for base in cls.__mro__[:-1] if not base.__module__.startswith("torch.nn.") for name in vars(base)}
    if own & {"__setstate__", "__reduce__", "__reduce_ex__"} or internals.has_hooks(attributes):
        raise Refusal(f"a {cls.__name__} has hooks, or is more than its attributes")


def _encode(value: Any, made: dict[int, Any]) -> Any:
    if not isinstance(value, nn.Module) or is_registered(value):
        return _within(value, lambda item: _encode(item, made))
    if id(value) not in made:
        _check_inert(type(value), attributes := internals.without_weak_references(attributes_of(value)))
        made[id(value)] = plain = {_MODULE: type(value)}
        plain |= _within(attributes, lambda item: _encode(item, made))
    return made[id(value)]


def decoded(checkpoint: Any) -> Any:
    """In place. Whatever is not Lightning's stays as it is."""
    if type(checkpoint) is not dict:
        return checkpoint
    for key in (key for key in KEYS if key in checkpoint):
        try:
            checkpoint[key] = _decode(checkpoint[key], {})
        except Refusal as refusal:
            raise UnsupportedValueError(f"Cannot load {key!r}: {refusal}.", key=key) from None
    for key in (key for key in _TYPES if str(checkpoint.get(key)) in ("DictConfig", "ListConfig")):
        checkpoint[key] = internals.imported("omegaconf", checkpoint[key])
    for name in checkpoint.pop(_LEFT_OUT, ()):
        logger.warning(
            "The hyperparameter %r was not saved. To build the module, pass it to load_from_checkpoint.", name
        )
    return checkpoint


def _decode(value: Any, made: dict[int, Any]) -> Any:
    if type(value) is not dict or not (_MODULE in value or _CLASS in value):
        return _within(value, lambda item: _decode(item, made))
    if id(value) in made:
        return made[id(value)]
    attributes = {key: _decode(item, made) for key, item in value.items() if key not in (_MODULE, _CLASS)}
    if _CLASS in value:
        return _of_first_release(value[_CLASS], attributes)
    if not isinstance(cls := value[_MODULE], type) or not issubclass(cls, nn.Module):
        raise Refusal(f"{cls!r} is not a class of module")
    _check_inert(cls, attributes)
    made[id(value)] = module = object.__new__(cls)
    for key, item in (vars(nn.Module()) | attributes).items():  # a newer torch may have more
        set_attribute(module, key, item)
    return module


def _of_first_release(name: str, attributes: dict[str, Any]) -> Any:
    cls = find_imported(name)
    if isinstance(cls, type) and cls.__qualname__ == "AttributeDict":
        return cls(attributes)
    if not isinstance(cls, type) or not dataclasses.is_dataclass(cls):
        raise Refusal(f"it needs the dataclass {name}. Import it before loading")
    instance = object.__new__(cls)
    for field in (field for field in dataclasses.fields(cls) if field.name in attributes):
        set_attribute(instance, field.name, attributes[field.name])
    return instance

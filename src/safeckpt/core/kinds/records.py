"""Data classes, pydantic models and attribute dicts.

A file may name any that is imported, so none of their code runs on its values: no constructor, no validator and no
`__setattr__`. The attributes are put in directly.
"""

import dataclasses
from collections import OrderedDict
from typing import Any

from torch import nn

from safeckpt.core import internals
from safeckpt.core.kinds.attributes import attributes_of, instance_dict, set_attribute, set_instance_dict
from safeckpt.core.kinds.base import Kind, Refusal
from safeckpt.core.kinds.classes import find_imported, importable_name, is_safe_global, is_stateful
from safeckpt.core.kinds.registry import how_to_register, is_registered

_MODELS = (("pydantic.main", "BaseModel"), ("pydantic.v1.main", "BaseModel"))
_IMMUTABLE_TYPE, _HEAP_TYPE = 1 << 8, 1 << 9
_MOST_IN_A_KEY = 1000


def _is_model(cls: type) -> bool:
    return any(issubclass(cls, internals.imported(*base) or ()) for base in _MODELS)


def _is_builtin(cls: type) -> bool:
    return cls.__flags__ & (_IMMUTABLE_TYPE | _HEAP_TYPE) != _HEAP_TYPE


def _builtin_base(cls: type) -> Any:
    return next(base for base in cls.__mro__ if _is_builtin(base))


def is_record(cls: type) -> bool:
    return (dataclasses.is_dataclass(cls) or _is_model(cls)) and _builtin_base(cls) is object


def is_attribute_dict(cls: type) -> bool:
    if not issubclass(cls, dict) or _builtin_base(cls) not in (dict, OrderedDict) or _is_builtin(cls):
        return False
    own = {name: item for base in cls.__mro__ if not _is_builtin(base) for name, item in vars(base).items()}
    # One with nothing but a constructor may have made itself its own __dict__.
    methods = {name for name, item in own.items() if callable(item)}
    return bool(methods & {"__getattr__", "__setattr__"}) or methods <= {"__init__"} or dataclasses.is_dataclass(cls)


def set_item(mapping: dict[Any, Any], key: Any, item: Any) -> None:
    _builtin_base(type(mapping)).__setitem__(mapping, key, item)


def clear(mapping: dict[Any, Any]) -> None:
    if (attributes := instance_dict(mapping)) is not None:
        for key in items_in(mapping):
            attributes.pop(key, None)
    _builtin_base(type(mapping)).clear(mapping)


def items_in(mapping: dict[Any, Any]) -> dict[Any, Any]:
    return dict(_builtin_base(type(mapping)).items(mapping))


def is_frozen(value: object) -> bool:
    cls: Any = type(value)
    if (settings := getattr(cls, "__dataclass_params__", None)) is not None:
        return bool(settings.frozen)
    return _is_model(cls) and bool(getattr(cls, "model_config", {}).get("frozen"))


def check_inert(cls: type, attributes: dict[str, Any]) -> None:
    if hasattr(cls, "__del__"):
        raise Refusal(
            f"a {cls.__name__} has a __del__, which would run on a file's values. Call {how_to_register(cls)}"
        )
    fields = {field.name for field in dataclasses.fields(cls)} if dataclasses.is_dataclass(cls) else ()
    for name in attributes:
        if type(name) is not str:
            raise Refusal(f"it has an attribute {name!r}, whose name is no string. Call {how_to_register(cls)}")
        # An attribute dict's key may well be called `items` or `update`.
        if name not in fields and not issubclass(cls, dict) and callable(getattr(cls, name, None)):
            raise Refusal(f"its attribute {name!r} hides a method of {cls.__name__}. Call {how_to_register(cls)}")


def _split_record(value: object) -> tuple[str, dict[str, Any]]:
    check_inert(type(value), attributes := attributes_of(value))
    return importable_name(type(value)), attributes


def _split_attribute_dict(value: dict[Any, Any]) -> tuple[str, dict[Any, Any], dict[str, Any] | None]:
    attributes = None if instance_dict(value) is value else attributes_of(value)
    check_inert(type(value), attributes or {})
    return importable_name(type(value)), items_in(value), attributes


def _new(name: str, fits: Any, what: str, attributes: dict[str, Any]) -> Any:
    cls = find_imported(name)
    if not isinstance(cls, type) or not fits(cls) or issubclass(cls, nn.Module):
        raise Refusal(f"it needs the {what} {name}, and a file cannot import anything. Import it before loading")
    check_inert(cls, attributes)
    value = _builtin_base(cls).__new__(cls)
    for key, item in attributes.items():
        try:
            set_attribute(value, key, item)
        except AttributeError:
            raise Refusal(f"{name} no longer has the field {key!r}. Add it back") from None
    return value


def _defaults(cls: Any, present: dict[str, Any]) -> dict[str, Any]:
    """For the fields that the class has gained since. `dataclasses.MISSING` where there is none."""
    if dataclasses.is_dataclass(cls):
        return {
            field.name: field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
            for field in dataclasses.fields(cls)
            if field.init and field.name not in present
        }
    return {
        name: dataclasses.MISSING
        if field.is_required() or getattr(field, "default_factory_takes_validated_data", False)
        else field.get_default(call_default_factory=True)
        for name, field in getattr(cls, "model_fields", {}).items()
        if name not in present
    }


def _join_record(name: str, attributes: dict[str, Any]) -> Any:
    value = _new(name, is_record, "data class or pydantic model", attributes)
    for key, default in _defaults(type(value), attributes).items():
        if default is dataclasses.MISSING:
            raise Refusal(f"{name} has a field {key!r} that it lacked when it was saved. Give that a default")
        set_attribute(value, key, default)
    return value


def _join_attribute_dict(name: str, items: dict[Any, Any], attributes: dict[str, Any] | None) -> Any:
    value = _new(name, is_attribute_dict, "attribute dict", attributes or {})
    if attributes is None:
        set_instance_dict(value, value)
    for key, item in items.items():
        set_item(value, key, item)
    return value


def check_key(key: Any) -> None:
    """Refuse a dict's key or a set's member that a record's own code would hash, or that would take for ever to."""
    waiting, records = [key], 0
    while waiting:
        cls: Any = type(value := waiting.pop())
        if cls is str or cls is int:
            continue
        if isinstance(value, (tuple, frozenset)):
            waiting += value
        elif kind_of(value) is not None and not is_registered(value) and not is_safe_global(cls):
            if not all(map(_is_given, (cls.__hash__, cls.__eq__))):
                raise Refusal(
                    f"a {cls.__name__} is used as a key, and its own __hash__ or __eq__ would run on a file's values. "
                    f"Call {how_to_register(cls)}"
                )
            if (records := records + 1) > _MOST_IN_A_KEY:
                raise Refusal("a key is made of too many objects. Use a simpler one")
            waiting += attributes_of(value).values()


def _is_given(method: Any) -> bool:
    """Whether Python, `dataclasses` or pydantic wrote it."""
    code = getattr(method, "__code__", None)
    return code is None or code.co_filename == "<string>" or method.__module__.startswith("pydantic.")


RECORD = Kind("record", (), _split_record, _join_record, (str, dict), keeps_identity=True)
ATTRIBUTE_DICT = Kind(
    "attrdict", (), _split_attribute_dict, _join_attribute_dict, (str, dict, (dict, type(None))), keeps_identity=True
)
KINDS = (RECORD, ATTRIBUTE_DICT)


def kind_of(value: object) -> Kind | None:
    cls = type(value)
    kind = RECORD if is_record(cls) else ATTRIBUTE_DICT if is_attribute_dict(cls) else None
    return None if kind is None or is_stateful(value) else kind

"""Classes that a file may name: enums and named tuples already imported, and torch's safe globals.

Nothing here imports a module.
"""

import copyreg
import enum
import sys
from typing import Any

import torch

from safeckpt.core.kinds.base import Kind, Refusal, qualified_name
from safeckpt.core.kinds.registry import how_to_register


def find_imported(name: str) -> Any:
    module, _, path = name.partition(":")
    found: Any = sys.modules.get(module)
    for part in path.split("."):
        found = getattr(found, "__dict__", {}).get(part)  # getattr could make a lazy module import
    return found


def importable_name(cls: type) -> str:
    name = qualified_name(cls)
    if find_imported(name) is not cls:
        raise Refusal(
            f"its class cannot be found again as {name}. Define it under that name at the top level of a "
            f"module, or call {how_to_register(cls)}"
        )
    return name


def _imported_class(name: str, base: type) -> Any:
    cls = find_imported(name)
    if not isinstance(cls, type) or not issubclass(cls, base):
        raise Refusal(
            f"it needs the {base.__name__} class {name}, and a file cannot import anything. Import that class "
            "before loading"
        )
    return cls


def _split_enum(member: enum.Enum) -> tuple[str, Any]:
    # A combination of flags has no name of its own.
    return importable_name(type(member)), member.value if isinstance(member, enum.Flag) else member.name


def _join_enum(name: str, member: str | int) -> Any:
    cls = _imported_class(name, enum.Enum)
    try:
        return cls(member) if issubclass(cls, enum.Flag) else cls.__members__[str(member)]
    except (KeyError, ValueError):
        raise Refusal(f"{name} no longer has the member {member!r}. Add it back, if only as an alias") from None


def fields_of(cls: type) -> tuple[str, ...] | None:
    if cls.__module__ == "torch.return_types":
        return tuple(cls.__match_args__)  # type: ignore[attr-defined]
    return getattr(cls, "_fields", None)


def _split_named_tuple(value: tuple[Any, ...]) -> tuple[str, dict[str, Any]]:
    if getattr(value, "__dict__", None):
        raise Refusal(f"it has attributes beside its fields. Call {how_to_register(type(value))}")
    return importable_name(type(value)), dict(zip(fields_of(type(value)) or (), value, strict=True))


def _join_named_tuple(name: str, values: dict[str, Any]) -> Any:
    cls = _imported_class(name, tuple)
    fields = fields_of(cls)
    if fields is None or set(fields) != set(values):
        raise Refusal(f"{name} has the fields {fields}, and it was saved with {tuple(values)}. Restore those")
    return new_tuple(cls, [values[field] for field in fields])


def new_tuple(cls: Any, items: list[Any]) -> Any:
    return cls(items) if cls.__module__ == "torch.return_types" else tuple.__new__(cls, items)


def _safe_classes() -> list[type]:
    allowed = (item[0] if isinstance(item, tuple) else item for item in torch.serialization.get_safe_globals())
    return [cls for cls in allowed if isinstance(cls, type)]


def is_safe_global(cls: type) -> bool:
    return cls in _safe_classes()


def safe_class(name: str) -> Any:
    matches = [cls for cls in _safe_classes() if qualified_name(cls) == name]
    if not matches:
        raise Refusal(
            f"it needs {name}, which is not among torch's safe globals. Import the library that defines it, "
            "or pass the class to torch.serialization.add_safe_globals, before loading"
        )
    return find_imported(name) if find_imported(name) in matches else matches[0]


def has_own_pickling(cls: type) -> bool:
    """Whether an instance's pickled state may be other than its attributes."""
    methods = {name for base in cls.__mro__[:-1] for name in vars(base)}
    return not methods.isdisjoint({"__getstate__", "__setstate__", "__reduce__", "__reduce_ex__"})


def pickled_state(value: object) -> Any:
    cls = type(value)
    reduced = value.__reduce_ex__(2)
    plain = reduced[:2] == (copyreg.__newobj__, (cls,))  # type: ignore[attr-defined]
    if not plain or any(extra is not None for extra in reduced[3:]):
        raise Refusal(f"a {cls.__name__} is more than its attributes. Call {how_to_register(cls)}")
    return reduced[2] if len(reduced) > 2 else None


def _split_object(value: object) -> tuple[str, Any]:
    return qualified_name(type(value)), pickled_state(value)


def _join_object(name: str, state: Any) -> Any:
    cls = safe_class(name)
    if issubclass(cls, torch.Tensor):
        raise ValueError(f"{name} is a tensor class")
    set_pickled_state(value := cls.__new__(cls), state)
    return value


def set_pickled_state(value: Any, state: Any) -> None:
    if state is not None and hasattr(type(value), "__setstate__"):
        value.__setstate__(state)
    elif state is not None:
        attributes, slots = state if type(state) is tuple else (state, None)
        if attributes:
            vars(value).update(attributes)
        for slot, content in (slots or {}).items():
            object.__setattr__(value, slot, content)


_ENUM = Kind("enum", (), _split_enum, _join_enum, (str, (str, int)))
_NAMED_TUPLE = Kind("namedtuple", (), _split_named_tuple, _join_named_tuple, (str, dict))
OBJECT = Kind("object", (), _split_object, _join_object, (str, object), keeps_identity=True)
KINDS = (_ENUM, _NAMED_TUPLE, OBJECT)


def kind_of(value: object) -> Kind | None:
    if isinstance(value, enum.Enum):
        return _ENUM
    if isinstance(value, tuple) and fields_of(type(value)) is not None:
        return _NAMED_TUPLE
    return OBJECT if is_safe_global(type(value)) and not is_stateful(value) else None


def is_stateful(value: object) -> bool:
    """Whether `value` stands for its `state_dict()`."""
    try:
        # Asking an attribute dict for a key that it lacks may raise anything, or make the key.
        owner = type(value) if isinstance(value, dict) else value
        return not isinstance(value, type) and all(
            callable(getattr(owner, method, None)) for method in ("state_dict", "load_state_dict")
        )
    except KeyError:  # its attributes are the keys of a dict
        return False

"""Reading and setting an object's attributes without running any code of its class."""

import ctypes
import types
from typing import Any

# `vars` would call a property named __dict__, such as Munch has.
_get_dict = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object, ctypes.c_void_p)(
    ("PyObject_GenericGetDict", ctypes.pythonapi)
)
_set_dict = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.py_object, ctypes.c_void_p)(
    ("PyObject_GenericSetDict", ctypes.pythonapi)
)


def instance_dict(value: object) -> dict[str, Any] | None:
    found: dict[str, Any] | None = _get_dict(value, None) if type(value).__dictoffset__ else None
    return found


def set_instance_dict(value: object, attributes: dict[str, Any]) -> None:
    _set_dict(value, attributes, None)


def _slots(cls: type) -> dict[str, Any]:
    return {
        name: member
        for base in reversed(cls.__mro__)
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if type(member) is types.MemberDescriptorType
    }


def attributes_of(value: object) -> dict[str, Any]:
    """Those in its slots too, which is where pydantic keeps extra and private ones."""
    found = dict(instance_dict(value) or {})
    for name, slot in _slots(type(value)).items():
        try:
            found[name] = slot.__get__(value)
        except AttributeError:  # it has not been set
            continue
    return found


def set_attribute(value: object, name: str, item: Any) -> None:
    if (slot := _slots(type(value)).get(name)) is not None:
        slot.__set__(value, item)
    elif (own := instance_dict(value)) is not None:
        own[name] = item
    else:
        raise AttributeError(f"a {type(value).__name__} has no slot {name!r}")

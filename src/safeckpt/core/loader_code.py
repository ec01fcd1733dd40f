"""What the code that loads an object refers to, as far as a look at it shows. Nothing here runs it."""

import builtins
import logging
import types
from collections.abc import Iterable, Iterator
from typing import Any

from safeckpt.core import containers

_ENTRY_POINTS = frozenset({"load_state_dict", "state_dict", "set_extra_state", "_load_from_state_dict"})
# Calls into these act on their arguments, or on the global generators.
_HARMLESS = (
    "builtins",
    "torch",
    "numpy",
    "copy",
    "math",
    "collections",
    "dataclasses",
    "itertools",
    "random",
    "typing",
)
_REACHING_OUT = frozenset({"open", "id", "exec", "eval", "globals", "distributed", "save"})


def _is_harmless(home: object) -> bool:
    return isinstance(home, str) and home.partition(".")[0] in _HARMLESS and "distributed" not in home


def _code_within(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _code_within(inner)


def _names_in(function: types.FunctionType) -> set[str]:
    return {name for code in _code_within(function.__code__) for name in code.co_names}


def _definitions(cls: type, name: str) -> Iterator[types.FunctionType]:
    """The method or property of that name, and those that it overrides for as long as each calls the next."""
    for base in cls.__mro__:
        if name not in vars(base) or _is_harmless(base.__module__):
            continue
        member = vars(base)[name]
        forms = (member, *(getattr(member, form, None) for form in ("__func__", "__wrapped__", "fget", "fset")))
        functions = [each for each in forms if isinstance(each, types.FunctionType)]
        yield from functions
        if not any(name in _names_in(function) for function in functions):
            return


def _methods(objects: Iterable[Any], entry_points: Iterable[str]) -> list[types.FunctionType]:
    """Those of the objects' own classes that loading may call, going by their names."""
    classes = set(map(type, objects))
    found: list[types.FunctionType] = []
    waiting = set(entry_points)
    known = set(waiting)
    while waiting:
        name = waiting.pop()
        for function in (each for cls in classes for each in _definitions(cls, name)):
            found.append(function)
            waiting |= _names_in(function) - known
            known |= waiting
    return found


def keys_read_by(objects: Iterable[Any]) -> set[str]:
    """The strings in their loaders. A loader that names a key has not forgotten it."""
    methods = _methods(objects, _ENTRY_POINTS - {"state_dict"})
    kept = (method for method in methods if method.__name__ != "state_dict")
    constants = [each for method in kept for code in _code_within(method.__code__) for each in code.co_consts]
    flat = (item for each in constants for item in (each if isinstance(each, (tuple, frozenset)) else [each]))
    # Python 3.10 keeps the names of inner functions among the constants.
    return {each for each in flat if type(each) is str and "<locals>" not in each}


def is_self_contained(objects: Iterable[Any]) -> bool:
    """Whether loading copies of them would act on nothing but those: on no global, no closure and no file."""
    for method in _methods(objects, _ENTRY_POINTS):
        names = _names_in(method)
        if set(method.__code__.co_freevars) - {"__class__"} or not names.isdisjoint(_REACHING_OUT):
            return False
        for value in (method.__globals__[name] for name in names - vars(builtins).keys() if name in method.__globals__):
            home = value.__name__ if isinstance(value, types.ModuleType) else getattr(value, "__module__", None)
            is_code = isinstance(value, (type, types.ModuleType, types.FunctionType, types.BuiltinFunctionType))
            is_constant = type(value) in containers.SCALARS or isinstance(value, logging.Logger)
            if not is_constant and not (is_code and _is_harmless(home)):
                return False
    return True

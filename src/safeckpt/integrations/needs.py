"""What every adapter needs of its framework: that it is installed, that it fits, and who is calling."""

import importlib
import inspect
from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import Any

from safeckpt.errors import CheckpointError, some_of


def framework(name: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        raise ImportError(f"This adapter needs {extra}. Run: pip install 'safeckpt[{extra}]'") from error


def check_fit(thing: Any, methods: Mapping[str, str], attributes: str, library: str, tested: str) -> None:
    """`methods` has the names of each one's parameters, which private methods must have exactly."""
    odd = [name for name in attributes.split() if not hasattr(thing, name)]
    for name, wanted in methods.items():
        method = getattr(thing, name, None)
        found = [each for each in inspect.signature(method).parameters if each != "self"] if callable(method) else None
        if found is None or (found if name.startswith("_") else found[: len(wanted.split())]) != wanted.split():
            odd.append(name)
    if odd:
        version = importlib.import_module(library).__version__
        raise CheckpointError(
            f"safeckpt does not fit {library} {version}, in which {some_of(odd, 10)} changed, so nothing was "
            f"attached. Upgrade safeckpt, or install {library} {tested}."
        )


def callers() -> Iterator[Any]:
    """The `self` of each method up the stack, innermost first."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_varnames[:1] == ("self",):
            yield frame.f_locals.get("self")

"""What every adapter needs of its framework: that it is installed, that it fits, and who is calling."""

import importlib
import inspect
from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import Any

from safeckpt.errors import CheckpointError, some_of


class UnsupportedSetupError(CheckpointError):
    """The adapter cannot work here, and has changed nothing."""


def framework(name: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        raise ImportError(f"This adapter needs {extra}. Run: pip install 'safeckpt[{extra}]'") from error


def check_fit(thing: Any, methods: Mapping[str, str], attributes: str, library: str, tested: str) -> None:
    """`methods` has the names of the parameters that each must begin with. It may have gained optional ones."""
    odd = [name for name in attributes.split() if not hasattr(thing, name)]
    odd += [name for name, wanted in methods.items() if not _takes(getattr(thing, name, None), wanted.split())]
    if odd:
        version = importlib.import_module(library).__version__
        raise UnsupportedSetupError(
            f"safeckpt does not fit {library} {version}, in which {some_of(odd, 10)} changed, so nothing was "
            f"attached. Upgrade safeckpt, or install {library} {tested}."
        )


def _takes(method: Any, wanted: list[str]) -> bool:
    if not callable(method):
        return False
    found = [each for each in inspect.signature(method).parameters.values() if each.name != "self"]
    named = [each.name for each in found if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
    try:
        inspect.Signature(found).bind(*wanted)
    except TypeError:
        return False
    return named[: len(wanted)] == wanted[: len(named)]


def callers() -> Iterator[Any]:
    """The `self` of each method up the stack, innermost first."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_varnames[:1] == ("self",):
            yield frame.f_locals.get("self")

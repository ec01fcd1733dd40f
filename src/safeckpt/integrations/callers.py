"""Frameworks tell a callback or a plugin everything but who is calling it."""

import inspect
from collections.abc import Iterator
from typing import Any


def callers() -> Iterator[Any]:
    """The `self` of each method up the stack, innermost first."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_varnames[:1] == ("self",):
            yield frame.f_locals.get("self")

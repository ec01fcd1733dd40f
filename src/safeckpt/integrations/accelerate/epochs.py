"""Which epoch a script takes itself to be in. Accelerate is not told, so this looks at the script's own counter."""

import inspect
import re
import sys
from collections.abc import Iterable, Mapping
from types import FrameType
from typing import Any

_NAME = re.compile(r"_?(cur_|curr_|current_|i_)?(epoch|ep)(_?(i|id|idx|index|no|num))?")
# Enough for a progress bar or a generator, and a function that trains one epoch.
_MOST_FRAMES = 4


def of_the_loop() -> int | None:
    """The value of a variable such as `epoch`, in the code that is asking a loader for a batch."""
    frame, seen = inspect.currentframe(), 0
    while (frame := frame and frame.f_back) and seen < _MOST_FRAMES:
        if not frame.f_globals.get("__name__", "").startswith("safeckpt."):
            seen += 1
            if (found := _in_frame(frame)) is not None:
                return found
    return None


def _in_frame(frame: FrameType) -> int | None:
    code = frame.f_code
    if not code.co_flags & inspect.CO_OPTIMIZED:
        return _among(frame.f_locals)
    if not any(map(_NAME.fullmatch, (*code.co_varnames, *code.co_cellvars, *code.co_freevars))):
        return None
    found = _among(variables := frame.f_locals)
    # Before Python 3.13 this is a copy that the frame keeps, and it would keep the last step's tensors alive.
    if type(variables) is dict and sys.getrefcount(variables) <= 3:
        variables.clear()
    return found


def of_registered(objects: Iterable[Any]) -> int | None:
    """The same, as an attribute of an object that was registered for checkpointing."""
    found = (_among(getattr(each, "__dict__", {})) for each in objects)
    return next((each for each in found if each is not None), None)


def _among(variables: Mapping[Any, Any]) -> int | None:
    named = (value for name, value in list(variables.items()) if type(name) is str and _NAME.fullmatch(name))
    return next((value for value in named if type(value) is int), None)

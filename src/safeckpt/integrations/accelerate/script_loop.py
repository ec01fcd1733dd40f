"""What Accelerate is not told of a script's loop: which epoch it is in, and which loaders it uses between epochs.

Both come from the frames that are asking a loader for a batch. They only settle cases that are otherwise a guess.
"""

import dis
import inspect
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from types import FrameType, FunctionType
from typing import Any

_EPOCH = re.compile(r"_?(cur_|curr_|current_|i_)?(epoch|ep)(_?(i|id|idx|index|no|num))?")
# Enough for a progress bar or a generator, and a function that trains one epoch.
_MOST_FRAMES = 4
_JUMPS = {*dis.hasjrel, *dis.hasjabs}


def _frames() -> Iterator[FrameType]:
    frame, seen = inspect.currentframe(), 0
    while (frame := frame and frame.f_back) and seen < _MOST_FRAMES:
        if not frame.f_globals.get("__name__", "").startswith("safeckpt."):
            seen += 1
            yield frame


def _variables_of(frame: FrameType) -> dict[str, Any]:
    variables = dict(held := frame.f_locals)
    # Before Python 3.13 this is a copy that the frame keeps, and it would keep the last step's tensors alive.
    if frame.f_code.co_flags & inspect.CO_OPTIMIZED and type(held) is dict and sys.getrefcount(held) <= 3:
        held.clear()
    return variables


def epoch() -> int | None:
    """The value of a variable such as `epoch`."""
    for frame in _frames():
        code = frame.f_code
        is_named = any(map(_EPOCH.fullmatch, (*code.co_varnames, *code.co_cellvars, *code.co_freevars, *code.co_names)))
        if is_named and (found := _epoch_among(_variables_of(frame))) is not None:
            return found
    return None


def epoch_of(objects: Iterable[Any]) -> int | None:
    """The same, as an attribute of one of these."""
    found = (_epoch_among(getattr(each, "__dict__", {})) for each in objects)
    return next((each for each in found if each is not None), None)


def _epoch_among(variables: Mapping[Any, Any]) -> int | None:
    named = (value for name, value in variables.items() if type(name) is str and _EPOCH.fullmatch(name))
    return next((value for value in named if type(value) is int), None)


def uses(thing: object) -> bool:
    """Whether the loop, or a function that it calls, names it."""
    for frame in _frames():
        names, variables = _names_in_loop(frame), frame.f_globals | _variables_of(frame)
        values = [variables[name] for name in names if name in variables]
        methods = [inspect.getattr_static(type(value), name, None) for value in values for name in names]
        for function in (inspect.unwrap(each) for each in (*values, *methods) if isinstance(each, FunctionType)):
            names |= {*function.__code__.co_names, *function.__code__.co_freevars}
        values = [variables[name] for name in names if name in variables]
        within = (value if type(value) is dict else getattr(value, "__dict__", {}) for value in values)
        if any(each is thing for each in (*values, *(held.get(name) for held in within for name in names))):
            return True
    return False


def _names_in_loop(frame: FrameType) -> set[str]:
    """In the outermost loop around the line that is running."""
    steps = list(dis.get_instructions(frame.f_code))
    back = [(each.argval, each.offset) for each in steps if each.opcode in _JUMPS and each.argval < each.offset]
    # The handlers of `with` and `try` lie at the end, and jump back as well.
    starts = {each.offset for each in steps if each.opname in ("FOR_ITER", "EXTENDED_ARG")}
    loops = [(start, end) for start, end in back if start <= frame.f_lasti <= end]
    loops = [loop for loop in loops if loop[0] in starts] or loops
    inside = (each.argval for each in steps if any(start <= each.offset <= end for start, end in loops))
    return {name for value in inside for name in (value if type(value) is tuple else [value]) if type(name) is str}

"""JSON as the format writes and reads it."""

import json
import re
import sys
from collections.abc import Callable
from itertools import accumulate
from typing import Any

from safeckpt.format.limits import MAX_NESTING

_MAX_DEPTH = MAX_NESTING + 16  # the envelope and a tensor's own parts
_SAFE_RECURSION_LIMIT = 4000
_SURROGATE = re.compile(r"[\ud800-\udfff]")

dumps = json.JSONEncoder(separators=(",", ":"), allow_nan=False, check_circular=False).encode


def is_unicode(text: str) -> bool:
    """False for a string with surrogates, which Python allows and JSON does not keep."""
    return text.isascii() or not _SURROGATE.search(text)


def loads(text: str, object_hook: Callable[[dict[str, Any]], Any] | None = None) -> Any:
    """Parse `text`, raising ValueError for anything that is wrong with it."""
    # The parser recurses in C, guarded only by a limit that programs raise beyond what the stack holds.
    if sys.getrecursionlimit() > _SAFE_RECURSION_LIMIT and _depth(text) > _MAX_DEPTH:
        raise _too_deep()
    try:
        return json.loads(text, object_hook=object_hook)
    except RecursionError:
        raise _too_deep() from None


def loads_file(content: bytes | bytearray) -> Any:
    """Parse a file that may have been through an editor, which adds a byte order mark, or PowerShell's UTF-16."""
    return loads(content.decode(json.detect_encoding(content)))


def _depth(text: str) -> int:
    outside_strings = "".join(text.replace("\\\\", "").replace('\\"', "").split('"')[::2])
    brackets = re.sub(r"[^\[\]{}]+", "", outside_strings)
    return max(accumulate(1 if bracket in "[{" else -1 for bracket in brackets), default=0)


def _too_deep() -> ValueError:
    return ValueError(f"it is nested more than {MAX_NESTING} levels deep")

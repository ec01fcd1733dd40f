"""What the commands share."""

import functools
import json
import os
from collections.abc import Callable
from typing import Any

import click

from safeckpt.storage.locations import resolve

OK, DAMAGED, COULD_NOT_RUN = 0, 1, 2

_PLACES = ("path", "paths", "run_dir", "a", "b", "src", "dst")


def usual_options(command: Callable[..., int]) -> Callable[..., int]:
    """The command gets its places bound to their stores, and so without credentials in their text."""

    @click.option("-o", "--storage-option", metavar="KEY=VALUE", multiple=True, help="For a URL's store. Repeatable.")
    @click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
    @functools.wraps(command)
    def with_places(storage_option: tuple[str, ...], **given: Any) -> int:
        options = dict(map(_parsed, storage_option))
        for name in given.keys() & _PLACES:
            places = given[name] if name == "paths" else [given[name]]
            bound = [os.path.expanduser(resolve(each, options)) for each in places]
            given[name] = bound if name == "paths" else bound[0]
        return command(**given)

    return with_places


def _parsed(option: str) -> tuple[str, Any]:
    key, mark, value = option.partition("=")
    if not mark:
        raise click.UsageError("--storage-option takes KEY=VALUE.")
    if value.lower() in ("true", "false"):
        return key, value.lower() == "true"
    try:
        return key, json.loads(value) if value.startswith("{") or key in ("port", "timeout") else value
    except ValueError:
        raise click.UsageError(f"The value of the storage option {key} is not valid JSON.") from None


def examples(*lines: str) -> str:
    return "\b\nExamples:\n" + "\n".join(f"  {line}" for line in lines)

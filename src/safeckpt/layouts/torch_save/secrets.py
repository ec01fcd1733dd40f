"""Finding credentials in a pickle without loading it. They are never kept or returned."""

import io
import pickletools

from safeckpt.format.keys import HUB_TOKEN, names_a_secret
from safeckpt.format.sniff import is_zip
from safeckpt.layouts.torch_save.archive import Archive, blaming_the_file
from safeckpt.storage.locations import open_source

# A Trainer's arguments take a few kilobytes.
_MOST_BYTES = 16 << 20


def holds_secret(path: str) -> bool:
    with open_source(path) as source, blaming_the_file(path, "this pickle is damaged"):
        content = bytes(source.read(0, source.extent(_MOST_BYTES)))
        if is_zip(content):
            content = Archive(source).pickle().read(_MOST_BYTES)
        return bool(HUB_TOKEN.search(content.decode("latin1"))) or _has_named_secret(content)


def _has_named_secret(content: bytes) -> bool:
    """A key is followed by its value, with at most a note to remember it between."""
    memo, previous = dict[object, object](), None
    for opcode, argument, _ in pickletools.genops(io.BytesIO(content)):
        if "PUT" in opcode.name or opcode.name == "MEMOIZE":
            memo[len(memo) if argument is None else argument] = previous
            continue
        value = memo.get(argument) if "GET" in opcode.name else argument if "UNICODE" in opcode.name else None
        if value and isinstance(previous, str) and names_a_secret(previous):
            return True
        previous = value
    return False

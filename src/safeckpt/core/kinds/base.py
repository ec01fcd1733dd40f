"""What a kind is: a way to take one type of value apart into simpler ones, and to put it together."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

from numpy.typing import NDArray

from safeckpt.errors import UnsupportedValueError


@dataclass(frozen=True)
class Kind:
    tag: str
    types: tuple[type, ...]
    """The exact types that it saves. Empty for a kind that is chosen in another way."""
    split: Callable[[Any], tuple[Any, ...]]
    join: Callable[..., Any]
    part_types: tuple[Any, ...]
    """What `join` takes, checked before it sees a file's data. A container must be a fresh object unless
    its type here is `object`: a file must not have one large part copied over and over."""
    keeps_identity: bool = False
    """Whether a value that the state holds twice comes back as one object."""


class Blob(NamedTuple):
    """A part that is stored as a tensor, and comes back as a flat array of bytes."""

    array: NDArray[Any]
    dtype: str
    shape: tuple[int, ...]


class Refusal(Exception):
    """The cause and the fix for a value that cannot be saved or rebuilt. Its catcher knows the path."""

    def at(self, path: str) -> UnsupportedValueError:
        error = UnsupportedValueError(f"Cannot save {described(path)}: {self}.", key=path)
        error.refusal = str(self)
        return error

    def in_file(self, file: str, path: str) -> UnsupportedValueError:
        return UnsupportedValueError(f"cannot load {described(path)}: {self}.", path=file, key=path)


@contextmanager
def saving_at(path: str) -> Iterator[None]:
    try:
        yield
    except Refusal as refusal:
        raise refusal.at(path) from None


def described(path: str) -> str:
    return repr(path) if path else "the state"


def qualified_name(cls: Any) -> str:
    # A script's classes live in __mp_main__ in the processes that it spawns.
    return f"{'__main__' if cls.__module__ == '__mp_main__' else cls.__module__}:{cls.__qualname__}"

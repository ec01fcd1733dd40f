"""The errors that safeckpt raises. Failures of the operating system stay `OSError`."""

import errno
import os
from collections.abc import Collection
from itertools import islice
from typing import Any, NamedTuple

RESTORE = "Restore it from a backup, or use an earlier checkpoint."
_LIMITS = (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.EAGAIN, errno.ENOSPC, errno.EDQUOT)
OTHER_TOOL = "other-tool"
"""The code for a checkpoint that may well be whole, in a layout that safeckpt does not read."""
TRUST = "convert it once with `safeckpt convert --trust-pickle OLD NEW`"


class CheckpointError(RuntimeError):
    """The base of safeckpt's errors: a `RuntimeError`, so handlers written for torch still match.

    Its text is "path: reason advice". Code that needs one of those parts reads the field, and never the text.
    """

    def __init__(
        self, *args: object, path: object = None, advice: str = "", code: str = "corrupt", key: str | None = None
    ) -> None:
        self.reason = str(args[0]) if args else ""
        self.path = None if path is None else str(path)
        self.advice = advice
        self.code = code
        """For damage, its kind, as `doctor` names it."""
        self.key = key
        """The dotted path of the value that is at fault, if it is about one."""
        if path is not None or advice:
            args = (self.problem.text, *args[1:])
        super().__init__(*args)

    @property
    def fields(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("path", "advice", "code", "key")}

    @property
    def problem(self) -> "Problem":
        return Problem(self.code, self.path, self.reason, self.advice)

    def with_note(self, note: str) -> "CheckpointError":
        return type(self)(self.reason, **self.fields | {"advice": f"{self.advice} {note}".lstrip()})


class CorruptCheckpointError(CheckpointError):
    """The file is damaged, cut short, or not a checkpoint."""


class MismatchError(CheckpointError):
    """The checkpoint does not fit what it is being loaded into."""


class UnsupportedValueError(CheckpointError, ValueError):
    """A value cannot be saved faithfully, or cannot be rebuilt in this process."""

    refusal = ""
    """Why the value at `key` cannot be saved, for a caller that was loading it."""


class UnsafePickleError(CheckpointError):
    """Reading the file would mean running code that it names."""


class LockLostError(CheckpointError):
    """Another writer may have the folder, so nothing more may be changed in it."""


class Problem(NamedTuple):
    """What a check has found."""

    code: str
    path: str | None
    reason: str
    advice: str = ""
    is_warning: bool = False
    """Whether the checkpoint is valid all the same."""

    @property
    def message(self) -> str:
        """Without the advice, which whoever skips a damaged checkpoint is already following."""
        return self.reason if self.path is None else f"{self.path}: {self.reason}"

    @property
    def text(self) -> str:
        return f"{self.message} {self.advice}".rstrip()

    def error(self, *notes: str) -> CorruptCheckpointError:
        advice = " ".join(notes) or self.advice or RESTORE
        return CorruptCheckpointError(self.reason, path=self.path, advice=advice, code=self.code)


def damaged(path: object, reason: str, code: str = "corrupt") -> CorruptCheckpointError:
    return CorruptCheckpointError(reason, path=path, advice=RESTORE, code=code)


def raise_if_out_of_resources(error: Exception, path: str) -> None:
    """A limit that this process has run into says nothing of the file, and must not pass for damage."""
    for code in _LIMITS:
        is_quoted = type(error) is RuntimeError and os.strerror(code) in str(error)  # as torch reports it
        if is_quoted or (isinstance(error, OSError) and error.errno == code):
            raise OSError(code, f"{os.strerror(code)}. The checkpoint is not at fault", str(path)) from error


def some_of(names: Collection[object], most: int = 5) -> str:
    """The first few of `names`, quoted for a message."""
    shown = ", ".join(map(repr, islice(names, most)))
    return shown if len(names) <= most else f"{shown} and {len(names) - most} more"

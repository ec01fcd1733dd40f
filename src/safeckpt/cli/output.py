"""Writing for people and for programs. Whatever came from a file is only ever text."""

import contextlib
import json
import logging
import math
import os
import sys
import time
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from safeckpt.runtime import progress
from safeckpt.runtime.log import logger

# Through a pipe, a line is never wrapped or cut, so that grep finds it.
_ENDLESS = 1 << 20
_SECONDS_BEFORE_A_BAR = 0.5


def visible(text: object) -> str:
    """With escapes in place of all that a terminal would act on: controls, line breaks, changes of direction."""
    text = str(text)
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def styled(text: object, style: str = "") -> Text:
    return Text(visible(text), style)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """A reader such as `head` has seen enough. The exit status is still to be the command's own."""
        self.quiet = True
        os.dup2(os.open(os.devnull, os.O_WRONLY), self.file.fileno())


def console(*, stderr: bool = False) -> Console:
    stream = sys.stderr if stderr else sys.stdout
    if hasattr(stream, "reconfigure"):
        stream.reconfigure(errors="backslashreplace")
    return _Console(
        file=stream, width=None if stream.isatty() else _ENDLESS, markup=False, emoji=False, highlight=False
    )


def say(*parts: Text | str, stderr: bool = False) -> None:
    """One line, which the terminal wraps, so that a path in it can be copied."""
    line = Text.assemble(*(part if isinstance(part, Text) else styled(part) for part in parts))
    console(stderr=stderr).print(line, soft_wrap=True)


def show_table(rows: Sequence[Sequence[Text]], *, right: Sequence[int] = (), stretchy: Sequence[int] = ()) -> None:
    """Only the `stretchy` columns are wrapped to fit."""
    table, out = Table.grid(padding=(0, 2)), console()
    for number in range(len(rows[0]) if rows else 0):
        table.add_column(
            justify="right" if number in right else "left", no_wrap=number not in stretchy, overflow="fold"
        )
    for row in rows:
        table.add_row(*row)
    for segments in out.render_lines(table, pad=False):
        line = Text.assemble(*(Text(segment.text, segment.style or "") for segment in segments))
        line.rstrip()
        out.print(line, soft_wrap=True)


def show_columns(rows: Sequence[Sequence[str]]) -> None:
    """For thousands of rows, over which a table would take seconds. All but the outer columns hold numbers."""
    cells = [list(map(visible, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = ("  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:-1], widths[1:]), row[-1]]) for row in cells)
    write_raw("".join(f"{line.rstrip()}\n" for line in lines).encode(sys.stdout.encoding, "backslashreplace"))


def write_raw(content: bytes) -> None:
    try:
        sys.stdout.buffer.write(content)
        sys.stdout.buffer.flush()
    except BrokenPipeError:
        console().on_broken_pipe()


def show_json(value: Any) -> None:
    write_raw(json.dumps(_strict(value), indent=2).encode() + b"\n")


def _strict(value: Any) -> Any:
    """JSON has no NaN or infinity, and Python prints no integer of any length."""
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return list(map(_strict, value))
    if isinstance(value, float) and not math.isfinite(value):
        return repr(value)
    return hex(value) if isinstance(value, int) and value.bit_length() > 256 else value


class _Warnings(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        warn(record.getMessage())


def warn(message: object, *_: object, **__: object) -> None:
    say(styled("warning: ", "yellow"), str(message), stderr=True)


@contextlib.contextmanager
def warnings_as_lines() -> Iterator[None]:
    handler = _Warnings(logging.WARNING)
    logger.addHandler(handler)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = warn
            yield
    finally:
        logger.removeHandler(handler)


class _Bar:
    """It appears only once the work has taken a while."""

    def __init__(self, title: str, stack: contextlib.ExitStack) -> None:
        self.total = self.n = 0
        self._title, self._stack = title, stack
        self._due = time.monotonic() + _SECONDS_BEFORE_A_BAR
        self._shown: Any = None

    def update(self, nbytes: int) -> None:
        self.n += nbytes
        if self._shown is None and time.monotonic() > self._due:
            from rich.progress import BarColumn, DownloadColumn, Progress, TransferSpeedColumn

            columns = self._title, BarColumn(), DownloadColumn(), TransferSpeedColumn()
            self._shown = self._stack.enter_context(Progress(*columns, console=console(stderr=True), transient=True))
            self._task = self._shown.add_task("", completed=self.n)
        if self._shown is not None:
            self._shown.update(self._task, completed=self.n, total=max(self.total, self.n))


@contextlib.contextmanager
def working(title: str) -> Iterator[None]:
    """A bar for what the block reads and writes, if standard error is a terminal."""
    with contextlib.ExitStack() as stack, progress.counted_by(_Bar(title, stack) if sys.stderr.isatty() else None):
        yield

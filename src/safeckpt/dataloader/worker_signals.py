"""Keeping a data loader's workers alive through a signal that is meant for the whole job.

torch raises wherever the main thread happens to be when a worker dies, so the step would never end and
its checkpoint never be written. A worker that puts off SIGTERM puts off its parent's too, so it
also ends when a pipe from the parent closes.
"""

import contextlib
import multiprocessing
import os
import signal
import threading
from typing import Any

from safeckpt.core.internals import processes
from safeckpt.runtime.forks import in_forked_child

STOP_SIGNALS = tuple(getattr(signal, name) for name in ("SIGTERM", "SIGUSR1") if hasattr(signal, name))

# Longer than a step takes. A stuck worker that its loader has given up on still goes in the end.
_POSTPONED_SECONDS = 600.0

_ends: tuple[Any, Any] | None = None


def parent_pipe() -> Any:
    """The end that this process's workers hold. The other closes when this process exits or dies."""
    global _ends
    if _ends is None:
        _ends = multiprocessing.Pipe(duplex=False)
        processes.before_children_are_joined(_ends[1].close)
    return _ends[0]


def shield(line: Any, signals: tuple[int, ...] = STOP_SIGNALS) -> None:
    """Call this in a worker, with the pipe from its parent."""
    if os.name == "nt":  # where nothing signals a group
        return

    def end_with_parent() -> None:
        with contextlib.suppress(OSError):
            line.poll(None)
        os._exit(0)

    def postpone(number: int, _: object) -> None:
        if number == signal.SIGTERM:
            timer = threading.Timer(_POSTPONED_SECONDS, os._exit, [0])
            timer.daemon = True
            timer.start()

    threading.Thread(target=end_with_parent, name="safeckpt-parent-watch", daemon=True).start()
    for number in signals:
        # Not SIG_IGN, which the programs that a dataset runs would inherit.
        signal.signal(number, postpone)
        signal.siginterrupt(number, False)


@in_forked_child
def _drop_parents_end() -> None:
    global _ends
    if _ends is not None:
        _ends[1].close()
        _ends = None

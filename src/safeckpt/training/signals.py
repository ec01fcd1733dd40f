"""Turning a request to stop into a flag that the training loop reads at its next step."""

import ctypes
import os
import signal
import threading
import time
from collections.abc import Iterable
from functools import partial
from types import FrameType
from typing import Any

from safeckpt.core.internals import processes
from safeckpt.core.tensors.devices import local_rank
from safeckpt.dataloader.worker_signals import parent_pipe, shield
from safeckpt.runtime.forks import in_forked_child
from safeckpt.runtime.log import logger

# One request often arrives twice: `timeout` signals its child and then the group, and torchrun passes on
# what Slurm has already sent to every process. Within this time, the same signal is not a second one.
_ECHO_SECONDS = 0.1
_ECHO_SECONDS_UNDER_A_LAUNCHER = 2.0

_open: list["SignalWatch"] = []


class SignalWatch:
    def __init__(self, signals: Iterable[int]) -> None:
        self.received: int | None = None
        self._signals = tuple(signals)
        self._earlier: dict[int, list[Any]] = {number: [] for number in self._signals}
        """The handlers that ours replaced, oldest first."""
        self._depth = 0
        self._closed = False
        self._changing = threading.RLock()
        self._echo_seconds = _ECHO_SECONDS if local_rank() is None else _ECHO_SECONDS_UNDER_A_LAUNCHER
        self._echo_until = 0.0
        if self._signals and threading.current_thread() is not threading.main_thread():
            logger.warning("Only the main thread can handle signals, so this run will not save when it is stopped.")
            self._signals = ()
        if self._signals:
            self._parent_pipe = parent_pipe()
            _open.append(self)
        self.take_over()

    def take_over(self) -> None:
        """Get ahead of any handler that was installed since the last call."""
        if self.received is not None or threading.current_thread() is not threading.main_thread():
            return
        for number in self._signals:
            current = signal.getsignal(number)
            if current != self._handle and (not self._earlier[number] or not _is_of_open_watch(current)):
                self._earlier[number].append(current)
                signal.signal(number, self._handle)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if not self._closed and not self._depth and not self._note(number):
            return
        # A handler that replaced ours may call ours in turn, which then goes on to the one before.
        earlier = self._earlier[number]
        handler = earlier[-1 - self._depth] if self._depth < len(earlier) else None
        self._depth += 1
        try:
            if callable(handler):
                handler(number, frame)
            elif self._closed and handler == signal.SIG_DFL and not _open:
                _die(number)
        finally:
            self._depth -= 1

    def _note(self, number: int) -> bool:
        """Whether this is the first request. A second does not return."""
        if self.received is None:
            self.received, self._echo_until = number, time.monotonic() + self._echo_seconds
            timer = threading.Timer(self._echo_seconds, self._let_the_next_one_kill)
            timer.daemon = True
            timer.start()
            return True
        if number != self.received or time.monotonic() > self._echo_until:
            _die(number)
        return False

    def _let_the_next_one_kill(self) -> None:
        """Python's handlers wait for the main thread, which may be stuck in a collective."""
        with self._changing:
            for number in () if self._closed or os.getpid() == 1 else self._signals:
                ctypes.pythonapi.PyOS_setsig(int(number), None)

    def close(self) -> None:
        with self._changing:
            self._closed = True
            if self in _open:
                _open.remove(self)
            # From another thread the handler has to stay, and from now on only passes signals along.
            for number in self._signals if threading.current_thread() is threading.main_thread() else ():
                handler = signal.getsignal(number)
                while isinstance(watch := getattr(handler, "__self__", None), SignalWatch) and watch._closed:
                    handler = watch._earlier[number].pop() if watch._earlier[number] else None
                signal.signal(number, signal.SIG_DFL if handler is None else handler)
            self._signals = ()


def _is_of_open_watch(handler: Any) -> bool:
    return getattr(handler, "__self__", None) in _open


def _die(number: int) -> None:
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)
    os._exit(128 + number)  # a container's first process is not killed by default


@in_forked_child
def _leave_the_run() -> None:
    """The child is not the run: it gets the earlier handlers back, and as a loader's worker outlives the signal."""
    if _open:
        signals = tuple({number for watch in _open for number in watch._signals})
        processes.when_loader_worker_starts(partial(shield, _open[0]._parent_pipe, signals))
    for watch in reversed(list(_open)):
        watch._changing = threading.RLock()
        watch.close()

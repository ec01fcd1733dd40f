"""Private hooks into the start and the end of a process."""

import multiprocessing.util
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any


def when_loader_worker_starts(action: Callable[[], None]) -> None:
    """In a forked child: run `action` if it turns out to be a DataLoader's worker, once torch has set its handlers."""
    from torch.utils.data._utils import signal_handling

    hooks: Any = signal_handling
    original = hooks._set_worker_signal_handlers

    def set_handlers() -> None:
        original()
        action()

    hooks._set_worker_signal_handlers = set_handlers


def stop_persistent_workers(loader: Any) -> None:
    """Now, and not when its iterator is collected."""
    if loader._iterator is not None:
        loader._iterator._shutdown_workers()
        loader._iterator = None


def before_children_are_joined(action: Callable[[], None]) -> None:
    """Unlike an `atexit` handler, this also comes in time in a process that multiprocessing started."""
    multiprocessing.util.Finalize(None, action, exitpriority=0)


def before_thread_pools_end(action: Callable[[], None]) -> None:
    import concurrent.futures.thread  # noqa: F401  # whose handler is registered first, and so runs later

    with suppress(RuntimeError):  # the interpreter is exiting already
        threading._register_atexit(action)  # type: ignore[attr-defined]


def last_in_this_child(action: Callable[[], None]) -> None:
    """In a process that multiprocessing forked, where no `atexit` handler runs."""
    multiprocessing.util.Finalize(None, action, exitpriority=-1000)

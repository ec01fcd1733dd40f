"""The one save that a process may have in flight. Its failure is raised by a later call, or ends the process."""

import atexit
import concurrent.futures
import contextlib
import multiprocessing
import os
import sys
import threading
import traceback
from collections.abc import Callable, Iterator

from safeckpt.core.internals import processes
from safeckpt.runtime.forks import in_forked_child
from safeckpt.runtime.log import logger
from safeckpt.storage.common import syscalls
from safeckpt.tensorio import in_flight
from safeckpt.tensorio.write.snapshot import Snapshots


class Saving(concurrent.futures.Future[None]):
    """A future that knows whether anyone has asked how it ended."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name
        self.set_running_or_notify_cancel()

    def result(self, timeout: float | None = None) -> None:
        if (error := self.exception(timeout)) is not None:
            raise error

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        _lane.unseen.pop(self, None)
        return error

    def has_failed(self) -> bool:
        """Unlike `exception`, this neither waits nor counts as having seen the failure."""
        return self in _lane.unseen


class _Lane:
    def __init__(self) -> None:
        self.turn = threading.RLock()
        self.snapshots = Snapshots()
        self.in_flight: Saving | None = None
        self.unseen: dict[Saving, BaseException] = {}


_lane = _Lane()


def wait_until_idle() -> None:
    while (saving := _lane.in_flight) is not None and not saving.done():
        logger.info("Waiting for the save of %s to finish.", saving.name)
        concurrent.futures.wait([saving])


@contextlib.contextmanager
def turn() -> Iterator[Snapshots]:
    """Wait for the save in flight. The block may then take a snapshot, and `start` the next."""
    with _lane.turn:
        wait_until_idle()
        yield _lane.snapshots


def release_memory() -> None:
    if _lane.turn.acquire(blocking=False):  # otherwise another save is about to use it
        _lane.snapshots.release()  # a save in flight keeps its own hold on it
        _lane.turn.release()


def start(name: str, job: Callable[[], None]) -> Saving:
    saving = Saving(name)
    jobs = [job]  # popped, so that no frame in a failure's traceback keeps the snapshot alive

    def run() -> None:
        try:
            jobs.pop()()
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)
            logger.error("The background save of %s failed: %s", name, error)
            _lane.unseen[saving] = error
            saving.set_exception(error)
        else:
            saving.set_result(None)

    # Not a daemon, so that the interpreter waits for it. Once that wait is over, no thread is safe.
    thread = threading.Thread(target=run, name="safeckpt-background", daemon=False)
    exiting = not threading.main_thread().is_alive()
    if _lane.in_flight is None and multiprocessing.parent_process() is not None:
        processes.last_in_this_child(_exit_if_unseen)
    _lane.in_flight = saving
    in_flight.note(name, saving)
    try:
        if not exiting:
            thread.start()
    except RuntimeError:  # at the system's limit of threads
        exiting = True
    if exiting:
        run()
        saving.result()
    return saving


def finished(name: str) -> Saving:
    """What stands for a save that was done in the foreground after all."""
    saving = Saving(name)
    saving.set_result(None)
    return saving


def _report_unseen() -> bool:
    wait_until_idle()
    unseen, _lane.unseen = _lane.unseen, {}
    for saving, error in unseen.items():
        logger.error("%s was not saved, so this process ends with status 1.", saving.name, exc_info=error)
    return bool(unseen)


# A store's client needs Python's thread pools, which are shut down before the interpreter waits for other threads.
processes.before_thread_pools_end(wait_until_idle)


@atexit.register
def _fail_if_unseen() -> None:
    if _report_unseen():
        syscalls.force_exit_status(1)


def _exit_if_unseen() -> None:
    if _report_unseen():
        sys.stderr.flush()
        sys.stdout.flush()
        os._exit(1)


in_forked_child(lambda: _Lane.__init__(_lane))  # a forked child has no such thread to wait for

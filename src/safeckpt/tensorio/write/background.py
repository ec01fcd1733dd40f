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
from safeckpt.core.tensors import streams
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
        self.written = concurrent.futures.Future[None]()
        """Done once there is nothing left for a reader to wait for, though a user's hook may still be running."""
        self.is_committed = self.is_in_hook = False
        self.ended = threading.Event()
        """Set once the callbacks have run too, which give up the folders of a run that was dropped."""
        self.thread: threading.Thread | None = None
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


def is_own_thread() -> bool:
    """Whether the caller is a hook of the save in flight, which must not wait for that."""
    return _lane.in_flight is not None and _lane.in_flight.thread is threading.current_thread()


def note_committed() -> None:
    if (saving := _lane.in_flight) is not None and is_own_thread():
        saving.is_committed = True


def note_hook() -> None:
    """From here on nobody but its run waits for the save in flight, since the hook may be waiting for them."""
    if (saving := _lane.in_flight) is not None and is_own_thread() and not saving.is_in_hook:
        saving.is_in_hook = True
        saving.written.set_result(None)


def wait_until_released() -> None:
    if (saving := _lane.in_flight) is not None and not is_own_thread():
        saving.ended.wait()


def wait_until_written() -> None:
    if (saving := _lane.in_flight) is not None and not saving.written.done():
        logger.info("Waiting for the save of %s to finish.", saving.name)
        saving.written.result()


def wait_until_idle() -> None:
    while (saving := _lane.in_flight) is not None and not saving.done() and not is_own_thread():
        logger.info("Waiting for the save of %s to finish.", saving.name)
        concurrent.futures.wait([saving])


@contextlib.contextmanager
def turn() -> Iterator[Snapshots | None]:
    """Wait for the save in flight. The block may then take a snapshot, and `start` the next, unless it gets None."""
    with _lane.turn:
        wait_until_written()
        if (saving := _lane.in_flight) is not None and saving.is_in_hook and not saving.done():
            yield None
            return
        wait_until_idle()
        yield _lane.snapshots


def release_memory() -> None:
    if _lane.turn.acquire(blocking=False):  # otherwise another save is about to use it
        _lane.snapshots.release()  # a save in flight keeps its own hold on it
        _lane.turn.release()
    if sys.exc_info()[0] is None:  # it waits for the device, which after a failure may be waiting for a dead rank
        streams.unpin_unused()


def start(name: str, job: Callable[[], None]) -> Saving:
    saving = Saving(name)
    jobs = [job]  # whoever pops it ends the future, and no frame in a failure's traceback keeps the snapshot alive

    def end(error: BaseException | None) -> None:
        if not saving.written.done():
            saving.written.set_result(None)
        try:
            saving.set_result(None) if error is None else saving.set_exception(error)
        finally:
            saving.ended.set()

    def run() -> None:
        try:
            own = [jobs.pop()]
        except IndexError:
            return
        saving.thread = threading.current_thread()
        try:
            own.pop()()
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)
            if saving.is_committed:
                logger.error("%s is saved, and what follows its save failed: %r", name, error)
            else:
                logger.error("The background save of %s failed: %s", name, error)
            _lane.unseen[saving] = error
            end(error)
        else:
            end(None)
        finally:
            saving.thread = None

    # Not a daemon, so that the interpreter waits for it. Once that wait is over, no thread is safe.
    thread = threading.Thread(target=run, name="safeckpt-background", daemon=False)
    exiting = not threading.main_thread().is_alive()
    if _lane.in_flight is None and multiprocessing.parent_process() is not None:
        processes.last_in_this_child(_exit_if_unseen)
    try:
        _lane.in_flight = saving
        in_flight.note(name, saving.written)
        exiting = exiting or not _has_started(thread)
        if exiting:
            run()
    except BaseException as interruption:  # such as Ctrl-C, after which the exit would wait for a save that never began
        with contextlib.suppress(IndexError):
            jobs.pop()
            end(interruption)
        raise
    if exiting:
        saving.result()
    return saving


def _has_started(thread: threading.Thread) -> bool:
    try:
        thread.start()
    except RuntimeError:  # at the system's limit of threads
        return False
    return True


def finished(name: str) -> Saving:
    """What stands for a save that was done in the foreground after all."""
    saving = Saving(name)
    saving.set_result(None)
    return saving


def _report_unseen() -> bool:
    wait_until_idle()
    unseen, _lane.unseen = _lane.unseen, {}
    for saving, error in unseen.items():
        outcome = "is saved, and what follows its save failed" if saving.is_committed else "was not saved"
        logger.error("%s %s, so this process ends with status 1.", saving.name, outcome, exc_info=error)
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


_inherited: list[Snapshots] = []


@in_forked_child
def _start_afresh() -> None:
    """A forked child has no such thread to wait for. Freeing pinned memory calls the device, which would crash it."""
    _inherited.append(_lane.snapshots)
    _Lane.__init__(_lane)

"""A run that is open on every rank: what the Checkpointer and the adapters save and resume through."""

import dataclasses
import logging
import os
import socket
import time
from collections.abc import Mapping, Sequence
from concurrent import futures
from contextlib import ExitStack
from datetime import timedelta
from functools import partial
from typing import Any

from torch import Tensor

from safeckpt.distributed.ranks import Ranks
from safeckpt.engine import background
from safeckpt.engine.progress import shown
from safeckpt.engine.snapshot import Snapshots
from safeckpt.errors import CheckpointError
from safeckpt.storage.base import naming
from safeckpt.storage.publish import make_folder
from safeckpt.storage.run_lock import RunLock, holder_of
from safeckpt.training.committing import Commit
from safeckpt.training.contents import Contents, contents_of
from safeckpt.training.resuming import Resume
from safeckpt.training.retention import Retention
from safeckpt.training.run_folder import RunFolder

logger = logging.getLogger("safeckpt")

# NFS may take this long to show one host what another has made.
_VISIBLE_WITHIN_SECONDS = 60.0


class Run:
    def __init__(self, root: str, retention: Retention, timeout: timedelta, progress: bool | None) -> None:
        self.folder = RunFolder(root)
        self._retention = retention
        self._progress = progress
        self._saving: background.Saving | None = None
        self._went_back_to: int | None = None
        self._pid = os.getpid()
        with ExitStack() as held:
            self.ranks = Ranks(timeout)
            held.callback(self.ranks.close)
            self._writers = Ranks(timeout)  # a save in flight talks while training does
            held.callback(self._writers.close)
            holder = self.ranks.on_first("the start of the run", partial(self._take_root, held))
            patience = min(_VISIBLE_WITHIN_SECONDS, timeout.total_seconds() / 2)
            self._hosts = self.ranks.together("the start of the run", partial(self._see_root, holder, patience))
            held.callback(background.release_memory)
            self._held = held.pop_all()

    def _take_root(self, held: ExitStack) -> str:
        background.wait_until_idle()  # a run that was dropped unclosed keeps its root until then
        with naming(self.folder.root, saving=True):
            make_folder(self.folder.root, durable=True)
            lock = RunLock(self.folder.root)
            held.callback(lock.release)
            self.folder.sweep()
        return lock.holder

    def _see_root(self, holder: str, patience: float) -> str:
        deadline = time.monotonic() + patience
        while self.ranks.rank and holder_of(self.folder.root) != holder:
            if time.monotonic() > deadline:
                raise CheckpointError(
                    f"{self.folder.root}: this is not the folder that rank 0 sees. Give every rank the same root, "
                    "on a file system that they share."
                )
            time.sleep(0.1)
        return socket.gethostname()

    def resume(self, state: Mapping[str, Any], step: int | None) -> int | None:
        self.wait()
        resume = Resume(self.folder, state, self.ranks, self._progress)
        if step is None:
            self._went_back_to = None
            return resume.newest()
        resume.exactly(step)
        self._went_back_to = step
        return step

    def save(
        self,
        state: Mapping[str, Any],
        step: int,
        metrics: Mapping[str, float],
        *,
        masks: Sequence[Tensor] = (),
        in_background: bool,
    ) -> None:
        """`masks` are the parameters that may hold -inf."""
        call = f"the save of step {step}"
        with background.turn() as snapshots:
            self.wait()
            self.ranks.on_first(call, partial(self._clear_the_way, step))
            self._went_back_to = None
            contents = contents_of(state, masks, self.ranks, call)
            commit = partial(Commit, self.folder, self._retention, self._writers, step, metrics)
            if in_background and (copied := self._snapshot(snapshots, contents, call)) is not None:
                self._saving = background.start(self.folder.path(step), commit(copied))
                return
            with shown("Saving", self.folder.path(step), self._progress):
                commit(contents)()

    def _clear_the_way(self, step: int) -> None:
        """A later checkpoint would outrank this one, in a resume and in retention."""
        back = self._went_back_to
        later = [other for other in self.folder.checkpoints() if other > (step if back is None else back)]
        if later and (back is None or step < back):
            raise CheckpointError(
                f"Cannot save step {step}: {self.folder.path(later[0])} is further on. Call resume() before "
                "training, or resume(step=...) to go back, or give a new run another root."
            )
        for other in later:
            place = self.folder.set_aside(other)
            logger.warning("The run went back to step %d, so %s is now %s.", back, self.folder.path(other), place)

    def _snapshot(self, snapshots: Snapshots, contents: Contents, call: str) -> Contents | None:
        """None on all ranks if any lacks the memory, so that they all learn of a failure in the same call."""
        files = []

        def take() -> bool:
            # Where ranks write parts of their own, each of those on this host is about to take as much.
            sharers = self._hosts.count(socket.gethostname()) if self.ranks.rank else 1
            flats = snapshots.take([file.flat for file in contents.files], self.folder.root, sharers=sharers)
            for file, flat in zip(contents.files, flats or (), strict=False):
                files.append(dataclasses.replace(file, flat=flat))
            return flats is not None

        return dataclasses.replace(contents, files=files) if all(self.ranks.together(call, take)) else None

    @property
    def has_failed(self) -> bool:
        """Whether `wait` would raise at once."""
        return self._saving is not None and self._saving.has_failed()

    def wait(self) -> None:
        """Wait for the save in flight, and raise its failure, which is the same on every rank."""
        if self._saving is not None:
            futures.wait([self._saving])
            saving, self._saving = self._saving, None
            saving.result()

    def release(self) -> None:
        """Give up the root as soon as no save is in flight."""
        if self._pid != os.getpid():
            return
        if self._saving is None:
            self._held.close()
        else:
            self._saving.add_done_callback(lambda _: self._held.close())

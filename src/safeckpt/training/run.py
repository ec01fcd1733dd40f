"""A run that is open on every rank: what the Checkpointer and the adapters save through."""

import dataclasses
import logging
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent import futures
from contextlib import ExitStack, contextmanager
from functools import partial

from safeckpt.distributed.rank_groups import RankGroups
from safeckpt.errors import CheckpointError
from safeckpt.runs.base import Folder
from safeckpt.runs.retention import Retention
from safeckpt.runtime.progress import shown
from safeckpt.storage import fs
from safeckpt.storage.common.interface import naming
from safeckpt.storage.common.names import RUN_LOCK
from safeckpt.storage.lock import holder_of
from safeckpt.tensorio.write import background
from safeckpt.tensorio.write.snapshot import Snapshots
from safeckpt.training.mirror import Mirror
from safeckpt.training.request import SaveRequest
from safeckpt.training.save_plan import SavePlan, plan_save
from safeckpt.training.writing import Commit, tidy

logger = logging.getLogger("safeckpt")

# NFS may take this long to show one host what another has made.
_VISIBLE_WITHIN_SECONDS = 60.0
_START = "the start of the run"


class Run:
    def __init__(self, folder: Folder, groups: RankGroups, progress: bool | None, mirror: Mirror | None = None) -> None:
        self.folder = folder
        self._mirror = mirror if groups.ranks.rank == 0 else None
        self.ranks = groups.ranks
        self.went_back_to: int | None = None
        """The step that training goes on from, if later checkpoints are to be set aside at the next save."""
        self._groups = groups
        self._progress = progress
        self._saving: background.Saving | None = None
        self._pid = os.getpid()
        self._releasing = threading.Lock()
        background.wait_until_idle()  # a run that was dropped unclosed keeps its root until then
        with ExitStack() as held:
            self.ranks.node_ranks = groups.writers.node_ranks = self._find_site(held)
            self._hosts = self.ranks.exchange(_START, socket.gethostname())
            self._held = held.pop_all()

    def _find_site(self, held: ExitStack) -> list[int]:
        """The first rank takes the root. Under `each_node`, so does the first that cannot see it, and so on."""
        left, site = list(range(self.ranks.count)), []
        while left:
            first, looking = left[0], self.ranks.rank in left
            claim = self.ranks.run_on_all(_START, partial(self._take_root, held, self.ranks.rank == first))[first]
            sees = self.ranks.run_on_all(_START, partial(self._sees, *claim) if looking else bool)
            if looking and sees[self.ranks.rank]:
                site = [rank for rank in left if sees[rank]]
            left = [rank for rank in left if not sees[rank]]
        return site

    def _take_root(self, held: ExitStack, is_turn: bool) -> tuple[str, str] | None:
        if not is_turn:
            return None
        with naming(self.folder.root, saving=True):
            self.folder = self.folder.taken(held)
        return self.folder.lock.holder, self._relative(self.folder.workroom)

    def _relative(self, path: str) -> str:
        """Ranks may reach the root by different paths."""
        root = self.folder.root
        return path[len(root.rstrip("/")) :].strip("/") if not fs.is_local(root) else os.path.relpath(path, root)

    def _within_root(self, name: str) -> str:
        return fs.absolute(fs.join(self.folder.root, name))

    def _sees(self, holder: str, workroom: str) -> bool:
        workroom = self._within_root(workroom)
        deadline = time.monotonic() + min(_VISIBLE_WITHIN_SECONDS, self._groups.timeout.total_seconds() / 2)
        while holder_of(fs.join(workroom, RUN_LOCK)) != holder:
            if self._groups.each_node:
                return False
            if time.monotonic() > deadline:
                raise CheckpointError(
                    "this is not the folder that rank 0 sees. Give every rank the same root, "
                    "on a file system that they share.",
                    path=self.folder.root,
                )
            time.sleep(0.1)
        self.folder.workroom = workroom
        return True

    @contextmanager
    def staged(self, step: int) -> Iterator[str]:
        """The folder that will become the checkpoint. The block may put files in it, and must end with `commit`."""
        with background.turn() as self._snapshots:
            self.wait()
            name = self.ranks.run_on_first(f"the save of step {step}", partial(self._stage, step))
            self._went_back, self.went_back_to = self.went_back_to, None
            self._step, self._staged = step, self._within_root(name)
            try:
                yield self._staged
            except BaseException:
                if self.ranks.leads and self._saving is None:
                    tidy(self.folder)
                raise

    def _stage(self, step: int) -> str:
        if self._mirror is not None:  # it reads a checkpoint that this save may replace or rotate out
            self._mirror.wait_for_copy()
        self.folder.clear_the_way(step, self.went_back_to)
        with naming(self.folder.path(step), saving=True):
            return self._relative(self.folder.stage(step))

    def commit(
        self, request: SaveRequest, retention: Retention, metrics: Mapping[str, float], *, in_background: bool
    ) -> None:
        call, path = f"the save of step {self._step}", self.folder.path(self._step)
        plan = plan_save(request, self.ranks, call)
        then = partial(self._send_to_mirror, self._step, retention, self._went_back)
        commit = partial(Commit, self.folder, retention, self._groups.writers, self._step, self._staged, metrics, then)
        if in_background and (copied := self._snapshot(self._snapshots, plan, call)) is not None:
            self._saving = background.start(path, commit(copied))
            return
        with shown("Saving", path, self._progress):
            commit(plan)()

    def _send_to_mirror(self, step: int, retention: Retention, went_back_to: int | None) -> None:
        if self._mirror is not None:
            self._mirror.send(self.folder, step, retention, went_back_to)

    def _snapshot(self, snapshots: Snapshots, plan: SavePlan, call: str) -> SavePlan | None:
        """None on all ranks if any lacks the memory, so that they all learn of a failure in the same call."""
        files = []

        def take() -> bool:
            # Where ranks write parts of their own, each of those on this host is about to take as much.
            sharers = self._hosts.count(socket.gethostname()) if plan.places or not self.ranks.leads else 1
            flats = snapshots.take([file.flat for file in plan.files], self.folder.root, sharers=sharers)
            for file, flat in zip(plan.files, flats or (), strict=False):
                files.append(dataclasses.replace(file, flat=flat))
            return flats is not None

        return dataclasses.replace(plan, files=files) if all(self.ranks.run_on_all(call, take)) else None

    @property
    def is_saving(self) -> bool:
        """Whether there is a background save that `wait` has not seen the end of."""
        return self._saving is not None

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

    def wait_while_failing(self) -> bool:
        """For when something more pressing is under way. Logs the save's failure, and says if there was one."""
        try:
            self.wait()
        except Exception as failure:
            logger.error("The last save failed as well: %s", failure)
            return True
        return False

    def release(self, then: Callable[[], None] = lambda: None) -> None:
        """Give up the root as soon as no save is in flight."""

        def close(_: object = None) -> None:
            try:
                with self._releasing:  # or a second caller would return with the root still held
                    self._held.close()
            finally:
                then()

        if self._pid != os.getpid():
            return
        if self._saving is None:
            close()
        else:
            self._saving.add_done_callback(close)

"""Saves to one folder, which one rank on each node has locked: staging, snapshots, and the save in flight."""

import dataclasses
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
from safeckpt.runs.base import SaveDir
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
from safeckpt.training.writing import WriteJob

# NFS may take this long to show one host what another has made.
_VISIBLE_WITHIN_SECONDS = 60.0
_START = "the start of the run"


class Saver:
    def __init__(
        self, folder: SaveDir, groups: RankGroups, progress: bool | None, mirror: Mirror | None = None
    ) -> None:
        self.folder = folder
        self._mirror = mirror if groups.ranks.rank == 0 else None
        self.ranks = groups.ranks
        self._groups = groups
        self._progress = progress
        self._saving: background.Saving | None = None
        self._pid = os.getpid()
        self._releasing = threading.Lock()
        background.wait_until_idle()  # a run that was dropped unclosed keeps its root until then
        with ExitStack() as held:
            self.ranks.node_ranks = groups.writers.node_ranks = self._find_node_ranks(held)
            self._hosts = self.ranks.exchange(_START, socket.gethostname())
            self._held = held.pop_all()

    def _find_node_ranks(self, held: ExitStack) -> list[int]:
        """The first rank takes the root. Under `each_node`, so does the first that cannot see it, and so on."""
        left, here = list(range(self.ranks.count)), []
        while left:
            first, looking = left[0], self.ranks.rank in left
            claim = self.ranks.run_on_all(_START, partial(self._take_root, held, self.ranks.rank == first))[first]
            sees = self.ranks.run_on_all(_START, partial(self._sees, *claim) if looking else bool)
            if looking and sees[self.ranks.rank]:
                here = [rank for rank in left if sees[rank]]
            left = [rank for rank in left if not sees[rank]]
        return here

    def _take_root(self, held: ExitStack, is_turn: bool) -> tuple[str, str] | None:
        if not is_turn:
            return None
        with naming(self.folder.root, saving=True):
            held.enter_context(self.folder.locked())
        return self.folder.committer.lock.holder, fs.relative(self.folder.work_dir, self.folder.root)

    def _within_root(self, name: str) -> str:
        """Ranks may reach the root by different paths."""
        return fs.absolute(fs.join(self.folder.root, name))

    def _sees(self, holder: str, work_dir: str) -> bool:
        work_dir = self._within_root(work_dir)
        deadline = time.monotonic() + min(_VISIBLE_WITHIN_SECONDS, self._groups.timeout.total_seconds() / 2)
        while holder_of(fs.join(work_dir, RUN_LOCK)) != holder:
            if self._groups.each_node:
                return False
            if time.monotonic() > deadline:
                raise CheckpointError(
                    "this is not the folder that rank 0 sees. Give every rank the same root, "
                    "on a file system that they share.",
                    path=self.folder.root,
                )
            time.sleep(0.1)
        self.folder.work_dir = work_dir
        return True

    @contextmanager
    def staged(self, step: int, went_back_to: int | None) -> Iterator[str]:
        with background.turn() as self._snapshots:
            self.wait()
            name = self.ranks.run_on_first(f"the save of step {step}", partial(self._stage, step, went_back_to))
            self._went_back = went_back_to
            self._step, self._staged = step, self._within_root(name)
            try:
                yield self._staged
            except BaseException:
                if self.ranks.leads and self._saving is None:
                    self.folder.clean_up()
                raise

    def _stage(self, step: int, went_back_to: int | None) -> str:
        if self._mirror is not None:  # it reads a checkpoint that this save may replace or rotate out
            self._mirror.wait_for_copy()
        self.folder.make_way(step, went_back_to)
        with naming(self.folder.path(step), saving=True):
            return fs.relative(self.folder.committer.begin(step), self.folder.root)

    def commit(
        self, request: SaveRequest, retention: Retention, metrics: Mapping[str, float], *, in_background: bool
    ) -> None:
        call, path = f"the save of step {self._step}", self.folder.path(self._step)
        plan = plan_save(request, self.ranks, call)
        then = partial(self._send_to_mirror, self._step, retention, self._went_back)
        job = partial(WriteJob, self.folder, retention, self._groups.writers, self._step, self._staged, metrics, then)
        if in_background and (copied := self._snapshot(self._snapshots, plan, call)) is not None:
            self._saving = background.start(path, job(copied))
            return
        with shown("Saving", path, self._progress):
            job(plan)()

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
    def has_failed(self) -> bool:
        return self._saving is not None and self._saving.has_failed()

    def wait(self) -> None:
        if self._saving is not None:
            futures.wait([self._saving])
            saving, self._saving = self._saving, None
            saving.result()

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

"""`Run`: all that the Checkpointer and the adapters call. Every rank makes the same calls."""

import dataclasses
import os
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent import futures
from contextlib import ExitStack, closing, contextmanager, nullcontext
from datetime import timedelta
from functools import partial
from itertools import islice
from typing import Any

from safeckpt.core.rng import GlobalRandomState
from safeckpt.distributed.rank_groups import RankGroups, checked_timeout, on_each, patiently
from safeckpt.distributed.ranks import Ranks
from safeckpt.distributed.snapshots import snapshot_of
from safeckpt.errors import CheckpointError, Problem
from safeckpt.layouts.base import Depth, Layout
from safeckpt.layouts.native import is_committed
from safeckpt.runs.base import SaveDir
from safeckpt.runs.retention import Retention
from safeckpt.runs.run_dir import RunDir
from safeckpt.runtime.log import logger
from safeckpt.runtime.progress import counted_by, shown
from safeckpt.storage import fs
from safeckpt.storage.common.interface import naming
from safeckpt.storage.lock import blaming_a_lost_lock
from safeckpt.tensorio.write import background
from safeckpt.training import resuming
from safeckpt.training.committed import Committed, OnCommit, checked_hook
from safeckpt.training.divergence import Divergence
from safeckpt.training.dry_run import DryRun
from safeckpt.training.incremental import Incremental
from safeckpt.training.loading import Load
from safeckpt.training.locking import START, lock_on_each_node
from safeckpt.training.mirror import Mirror
from safeckpt.training.request import SaveRequest
from safeckpt.training.save_plan import SavePlan, check_savable, plan_save
from safeckpt.training.writing import WriteJob


class RunOptions:
    """As the user gave them. A mirror outlives the runs that use it."""

    def __init__(
        self,
        background: bool,
        timeout: float | timedelta,
        progress: bool | None,
        mirror: Mirror | None = None,
        on_commit: OnCommit | None = None,
        incremental: bool = False,
    ) -> None:
        self.incremental = incremental
        self.background, self.progress, self.mirror = background, progress, mirror
        self.timeout, self.on_commit = checked_timeout(timeout), checked_hook(on_commit)


class Run:
    """It owns the rank groups, the folder's lock, the mirror and the save in flight."""

    def __init__(self, options: RunOptions, *, alone: bool = False, each_node: bool = False) -> None:
        self.options = options
        self.groups = RankGroups(options.timeout, alone=alone, each_node=each_node)
        self.rollback_step: int | None = None
        """The step that training goes on from, if later checkpoints are to be quarantined at the next save."""
        self.dry_run: DryRun | None = None
        """Made before training starts, for `preflight`."""
        self.has_restored = self.has_opened = False
        self.has_committed = False
        """Whether the last save got that far, whatever failed afterwards. Only on rank 0."""
        self.divergence = Divergence()
        self._incremental = Incremental() if options.incremental else None
        self._thread_in_hook: int | None = None
        self._saving: background.Saving | None = None
        self._held, self._unlocking, self._pid = ExitStack(), threading.Lock(), os.getpid()

    def __enter__(self) -> "Run":
        return self

    def __exit__(self, error: object, *_: object) -> None:
        try:
            if error is None and self.has_opened:
                self.wait()
                self.with_mirror(Mirror.wait)
        finally:
            self.wait_while_failing()
            self.close()

    @property
    def ranks(self) -> Ranks:
        return self.groups.ranks

    @contextmanager
    def with_groups(self, groups: RankGroups) -> Iterator[None]:
        """For a save or a load that not all ranks have come to."""
        outer, self.groups = self.groups, groups
        try:
            yield
        finally:
            self.groups = outer

    # Resuming

    def with_mirror(self, action: Callable[[Mirror], object], *, on_each_node: bool = False) -> None:
        """Run `action` on rank 0, if there is a mirror. Its failure is raised on all ranks."""
        if (mirror := self.options.mirror) is not None:
            is_turn = self.groups.checks_files if on_each_node else self.ranks.rank == 0
            on_each(self.ranks, "the call to the mirror", lambda: action(mirror) if is_turn else None)

    def fetch_newest(self, run_dir: RunDir) -> None:
        self.with_mirror(lambda mirror: mirror.fetch_newest(run_dir), on_each_node=True)

    def select_newest(self, root: str, damaged: Mapping[str, Problem] | None = None) -> tuple[int, Layout] | None:
        return resuming.select_newest(root, self.groups, self.options.progress, damaged)

    def validate(self, path: str) -> Layout:
        return resuming.validate(path, self.groups)

    def restore(self, path: str, state: Mapping[str, Any], **options: Any) -> Load:
        """The `options` are those of `Load`. The caller says when the result's random state is due."""
        self.divergence.note_buffers(state)
        load = Load(path, state, self.ranks, **options).run(self.options.progress)
        self.divergence.note_restore(fs.absolute(path), load.manifest)
        self.has_restored, self.dry_run = True, None
        return load

    def resume(self, run_dir: RunDir, state: Mapping[str, Any], step: int | None) -> int | None:
        """`select_newest` and `restore` in one read, for the folder that is open."""

        def fetch(depth: Depth) -> None:
            self.with_mirror(
                lambda mirror: (
                    mirror.fetch_newest(run_dir, depth) if step is None else mirror.fetch(run_dir, step, depth)
                )
            )

        self.wait()
        fetch(Depth.SIDE_FILES)  # the load checks the rest
        repair = partial(fetch, Depth.BYTES) if self.options.mirror else None
        resume = resuming.Resume(run_dir, state, self.ranks, self.options.progress, repair)
        found = resume.newest() if step is None else resume.exactly(step)
        if resume.loaded is not None:
            self.divergence.note_restore(resume.loaded.path, resume.loaded.manifest)
        self.dry_run = DryRun(state) if found is None else None
        self.go_on_from(step)
        return found

    def go_on_from(self, step: int | None) -> None:
        """Set `rollback_step`, for the folder that is open."""
        self.rollback_step = step
        if self.ranks.leads:
            self._folder.lock.announce(step)

    # Saving

    def preflight(self, request: SaveRequest, call: str) -> None:
        """Say after the first step what would otherwise come out at the first save, or at the first resume."""
        check_savable(request, self.dry_run, self.ranks, call)
        self.dry_run = None

    def open(self, folder: SaveDir) -> None:
        """Lock `folder` for saving, until `unlock` or `close`."""
        background.wait_until_released()  # a run that was dropped unclosed keeps its folder until then
        with ExitStack() as held:
            node_ranks, self._fence = lock_on_each_node(folder, self.groups, held)
            self.ranks.node_ranks = self.groups.writers.node_ranks = node_ranks
            self._held, self._folder, self.has_opened = held.pop_all(), folder, True

    def open_mirror(self) -> None:
        if (mirror := self.options.mirror) is not None:
            patiently(self.ranks, START, lambda: self.ranks.rank == 0 and bool(mirror.open(self._folder)))

    @contextmanager
    def saving(self, step: int, since: float | None = None) -> Iterator[str]:
        """The folder that will become the checkpoint. The block may put files in it, and must end with `commit`.

        Training has been waiting `since` then, on the monotonic clock.
        """
        folder, mirror, since = self._folder, self.options.mirror, since or time.monotonic()

        def begin() -> str:
            if mirror is not None:  # it reads a checkpoint that this save may replace or prune
                mirror.wait_for_copy()
            with blaming_a_lost_lock(self._fence), naming(folder.path(step), saving=True):
                self._fence()
                folder.quarantine_later(step, self.rollback_step)
                if mirror is not None and self.ranks.rank == 0:
                    mirror.before_save(folder, None if self.rollback_step is None else min(step, self.rollback_step))
                return fs.relative(folder.committer.begin(step), folder.root)

        self.wait()
        with ExitStack() as self._turn:
            self._snapshots = self._turn.enter_context(background.turn())
            self._since, self.has_committed = since, False
            self._step, self._staged = step, folder.within(self.ranks.run_on_first(f"the save of step {step}", begin))
            self.rollback_step = None
            try:
                yield self._staged
            except BaseException:
                if self.ranks.leads and self._saving is None:
                    background.wait_until_idle()  # Ctrl-C may have come just after it had started
                    folder.clean_up()
                raise

    def commit(
        self,
        request: SaveRequest,
        retention: Retention,
        metrics: Mapping[str, float] | None = None,
        *,
        now: bool = False,
    ) -> None:
        """In the background if the options say so, unless it must be done `now`."""
        folder, step, mirror, since = self._folder, self._step, self.options.mirror, self._since
        call, path = f"the save of step {step}", folder.path(step)
        request = dataclasses.replace(
            request, masks=self.divergence.masks or (), is_incremental=self.options.incremental
        )
        plan = self._laid_out(plan_save(request, self.ranks, call), call)
        serial = self.ranks.exchange(call, mirror.serial_of(folder))[0] if mirror else 0
        job = partial(
            WriteJob,
            folder,
            self._fence,
            retention,
            self.groups.writers,
            step,
            self._staged,
            metrics or {},
            self.divergence,
            serial,
            self._incremental,
        )
        then = partial(self._after_commit, folder, retention)
        if self.options.background and not now and (copied := self._snapshot(plan, call)):
            stall = time.monotonic() - since
            self._saving = background.start(path, job(lambda: stall, then, copied))
            return
        self._turn.close()  # the hook may wait for a thread that saves
        with shown("Saving", path, self.options.progress):
            job(lambda: time.monotonic() - since, then, plan)()

    def _laid_out(self, plan: SavePlan, call: str) -> SavePlan:
        if (incremental := self._incremental) is None:
            return plan
        folder = self._folder

        def last_two() -> list[str]:
            return [os.path.basename(path) for path in islice(filter(is_committed, folder.earlier()), 2)]

        is_first = any(self.ranks.exchange(call, incremental.is_new or None))  # rank 0 may have saved alone
        earlier = [folder.beside(name) for name in self.ranks.run_on_first(call, last_two)[::-1]] if is_first else []
        return on_each(self.ranks, call, partial(incremental.lay_out, plan, earlier))

    def _after_commit(self, folder: SaveDir, retention: Retention, committed: Committed) -> None:
        """Part of the save, so that no later one prunes the checkpoint meanwhile, and all ranks hear of a failure."""
        self.has_committed = True
        logger.info("%s", committed)
        if (mirror := self.options.mirror) is not None:
            mirror.send(folder, committed.step, retention)
        if (hook := self.options.on_commit) is not None:
            background.note_hook()
            with ExitStack() as afterwards:
                if not background.is_own_thread():  # a resumed run will not have made the hook's draws
                    afterwards.callback((random := GlobalRandomState()).load_state_dict, random.state_dict())
                afterwards.enter_context(counted_by(None))
                afterwards.callback(setattr, self, "_thread_in_hook", None)
                self._thread_in_hook = threading.get_ident()
                hook(committed)

    def _refuse_within_hook(self) -> None:
        if self._thread_in_hook == threading.get_ident():
            raise CheckpointError(
                "on_commit is part of a save, so it cannot begin another save of the run, or wait for one. Its "
                "checkpoint is committed already."
            )

    def _snapshot(self, plan: SavePlan, call: str) -> SavePlan | None:
        flats = snapshot_of([file.flat for file in plan.files], self._snapshots, self._folder.root, self.ranks, call)
        if flats is None:
            return None
        files = [dataclasses.replace(file, flat=flat) for file, flat in zip(plan.files, flats, strict=True)]
        return dataclasses.replace(plan, files=files)

    @property
    def has_failed(self) -> bool:
        """Whether `wait` would raise at once."""
        return self._saving is not None and self._saving.has_failed()

    def wait(self) -> None:
        """Wait for the save in flight, and raise its failure, which is the same on every rank."""
        self._refuse_within_hook()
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

    def unlock(self, then: Callable[[], None] = lambda: None) -> None:
        """As soon as no save is in flight."""

        def release(held: ExitStack, _: object = None) -> None:
            try:
                with self._unlocking:  # or a second caller would return with the folder still locked
                    held.close()
            finally:
                then()

        if self._pid != os.getpid():
            return
        if self._saving is None:
            release(self._held)
        else:
            self._saving.add_done_callback(partial(release, self._held))

    def close(self) -> None:
        """As soon as no save is in flight. Then it waits for the mirror."""

        def close_the_rest() -> None:
            with closing(self.options.mirror) if self.options.mirror else nullcontext():
                self.groups.close()

        self.unlock(then=close_the_rest)

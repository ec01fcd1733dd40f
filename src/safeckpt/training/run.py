"""`Run`: all that the Checkpointer and the adapters call. Every rank makes the same calls."""

import dataclasses
import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from torch import Tensor

from safeckpt.core.state_index import StateIndex
from safeckpt.distributed.rank_groups import RankGroups, checked_timeout
from safeckpt.distributed.ranks import Ranks
from safeckpt.layouts.base import Layout
from safeckpt.runs.base import SaveDir
from safeckpt.runs.retention import Retention
from safeckpt.runs.run_dir import RunDir
from safeckpt.storage.locations import StorageOptions
from safeckpt.training import resuming
from safeckpt.training.dry_run import DryRun
from safeckpt.training.loading import Load
from safeckpt.training.mirror import Mirror
from safeckpt.training.request import SaveRequest
from safeckpt.training.save_plan import check_savable
from safeckpt.training.saver import Saver

logger = logging.getLogger("safeckpt")


@dataclass(frozen=True)
class RunOptions:
    background: bool
    timeout: timedelta
    progress: bool | None
    mirror: Mirror | None

    @classmethod
    def checked(
        cls,
        background: bool,
        timeout: float | timedelta,
        progress: bool | None,
        mirror: str | None = None,
        storage_options: StorageOptions = None,
    ) -> "RunOptions":
        timeout = checked_timeout(timeout)
        return cls(background, timeout, progress, None if mirror is None else Mirror(mirror, storage_options))


class Run:
    """It owns the rank groups, the folder's lock, the mirror and the save in flight."""

    def __init__(self, options: RunOptions, *, alone: bool = False, each_node: bool = False) -> None:
        self.options = options
        self.groups = RankGroups(options.timeout, alone=alone, each_node=each_node)
        self.went_back_to: int | None = None
        """The step that training goes on from, if later checkpoints are to be quarantined at the next save."""
        self.dry_run: DryRun | None = None
        """Made before training starts, for `look_ahead`."""
        self.has_restored = False
        self._masks: list[Tensor] | None = None
        self._saver: Saver | None = None

    def __enter__(self) -> "Run":
        return self

    def __exit__(self, error: object, *_: object) -> None:
        try:
            if error is None and self._saver is not None:
                self.wait()
                if self.options.mirror is not None:
                    self.ranks.run_on_all("the last copy to the mirror", self.options.mirror.wait)
        finally:
            self.wait_while_failing()
            self.close()

    @property
    def ranks(self) -> Ranks:
        return self.groups.ranks

    @contextmanager
    def among(self, groups: RankGroups) -> Iterator[None]:
        """For a save or a load that not all ranks have come to."""
        outer, self.groups = self.groups, groups
        try:
            yield
        finally:
            self.groups = outer

    # Resuming

    def with_mirror(self, action: Callable[[Mirror], None], *, on_each_node: bool = False) -> None:
        """Run `action` on rank 0, if there is a mirror. Its failure is raised on all ranks."""
        if (mirror := self.options.mirror) is not None:
            is_turn = self.groups.checks_files if on_each_node else self.ranks.rank == 0
            self.ranks.run_on_all("the call to the mirror", lambda: action(mirror) if is_turn else None)

    def fetch_newest(self, run_dir: RunDir) -> None:
        self.with_mirror(lambda mirror: mirror.fetch_newest(run_dir), on_each_node=True)

    def choose(self, run_dir: RunDir) -> tuple[int, Layout] | None:
        return resuming.choose(run_dir, self.groups, self.options.progress)

    def admit(self, path: str) -> Layout:
        return resuming.admit(path, self.groups)

    def restore(self, path: str, state: Mapping[str, Any], **options: Any) -> Load:
        """The `options` are those of `Load`. The caller says when the result's random state is due."""
        load = Load(path, state, self.ranks, **options).insist(self.options.progress)
        self.has_restored, self.dry_run = True, None
        return load

    def resume(self, run_dir: RunDir, state: Mapping[str, Any], step: int | None) -> int | None:
        """`choose` and `restore` in one read, for the folder that is open."""
        self.wait()
        resume = resuming.Resume(run_dir, state, self.ranks, self.options.progress)
        found = resume.newest() if step is None else resume.exactly(step)
        self.went_back_to, self.dry_run = step, DryRun(state) if found is None else None
        self.has_restored |= found is not None
        return found

    # Saving

    def note_masks(self, state: Mapping[str, Any]) -> None:
        """A parameter that holds -inf at the first call is a mask, and no sign of divergence later."""
        if self._masks is None:
            self._masks = StateIndex(state).masks()

    def look_ahead(self, request: SaveRequest, call: str) -> None:
        """Say after the first step what would otherwise come out at the first save, or at the first resume."""
        check_savable(request, self.dry_run, self.ranks, call)
        self.dry_run = None

    @property
    def is_open(self) -> bool:
        """Whether any folder has been opened."""
        return self._saver is not None

    def open(self, folder: SaveDir) -> None:
        """Lock `folder` for saving, until `unlock` or `close`."""
        self._saver = Saver(folder, self.groups, self.options.progress, self.options.mirror)

    @contextmanager
    def saving(self, step: int) -> Iterator[str]:
        """The folder that will become the checkpoint. The block may put files in it, and must end with `commit`."""
        assert self._saver is not None
        with self._saver.staged(step, self.went_back_to) as folder:
            self.went_back_to = None
            yield folder

    def commit(
        self,
        request: SaveRequest,
        retention: Retention,
        metrics: Mapping[str, float] | None = None,
        *,
        now: bool = False,
    ) -> None:
        assert self._saver is not None
        request = dataclasses.replace(request, masks=self._masks or ())
        self._saver.commit(request, retention, metrics or {}, in_background=self.options.background and not now)

    @property
    def has_failed(self) -> bool:
        """Whether `wait` would raise at once."""
        return self._saver is not None and self._saver.has_failed

    def wait(self) -> None:
        """Wait for the save in flight, and raise its failure, which is the same on every rank."""
        if self._saver is not None:
            self._saver.wait()

    def wait_while_failing(self) -> bool:
        """For when something more pressing is under way. Logs the save's failure, and says if there was one."""
        try:
            self.wait()
        except Exception as failure:
            logger.error("The last save failed as well: %s", failure)
            return True
        return False

    def unlock(self) -> None:
        """As soon as no save is in flight."""
        if self._saver is not None:
            self._saver.release()

    def close(self) -> None:
        """This waits for the mirror, and not for a save in flight."""
        try:
            self.groups.close() if self._saver is None else self._saver.release(then=self.groups.close)
        finally:
            if self.options.mirror is not None:
                self.options.mirror.close()

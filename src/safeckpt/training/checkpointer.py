"""`Checkpointer`."""

import signal
import weakref
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from datetime import timedelta
from typing import Any

from safeckpt.core.parallel import zero
from safeckpt.core.parallel.modules import engines_in
from safeckpt.core.state_index import StateIndex
from safeckpt.core.tensors.devices import rank_and_count
from safeckpt.dataloader.worker_signals import STOP_SIGNALS
from safeckpt.distributed.rank_groups import DEFAULT_TIMEOUT
from safeckpt.layouts.detect import detect
from safeckpt.runs.retention import Retention, whole_number
from safeckpt.runs.run_dir import RunDir
from safeckpt.runs.strays import warn_of_strays
from safeckpt.runtime.log import logger
from safeckpt.storage import fs
from safeckpt.storage.locations import PathOrFile, StorageOptions, folder_path
from safeckpt.training import frozen_base
from safeckpt.training.committed import OnCommit
from safeckpt.training.dry_run import DryRun, refuse_layouts
from safeckpt.training.mirror import Mirror, mirror_at
from safeckpt.training.request import MODEL, SaveRequest, check_state, refuse_stand_ins
from safeckpt.training.run import Run, RunOptions
from safeckpt.training.schedule import Schedule
from safeckpt.training.signals import SignalWatch


class Checkpointer:
    """Saves and resumes a training run, as `root/checkpoint-<step>`. Every rank makes the same calls.

    Use it in a `with` block, which waits for the last save and gives up the root when it ends.

    Args:
        root: The run's folder, or its URL. One live run may use it at a time.
        state: A dict of modules, optimizers, loaders, other stateful objects and plain values. It is read
            at each save and restored in place. The global random state is always saved with it, and so are
            a DeepSpeed engine's optimizer and scheduler.
        every: How often `maybe_save` saves: a number of steps, or a `timedelta`.
        keep_last: Keep this many of the newest checkpoints. With no `keep_` argument, all are kept.
        keep_every: Also keep, for good, those whose step is a multiple of this.
        keep_best: Also keep this many of the best by `metric`.
        metric: A key of the `metrics` that are passed when saving.
        mode: "min" or "max": which end of `metric` is best.
        background: Copy the state to host memory, and write it while training goes on.
        signals: The signals on which to save and exit.
        timeout: How long a rank waits for the others, in seconds or as a `timedelta`.
        progress: As for `save`.
        storage_options: As for `save`, for `root` and `mirror`.
        on_commit: Called on rank 0 once a checkpoint is durable, with a record that has its `step`, `path`, `nbytes`,
            `bytes_written`, `stall_seconds` and `write_seconds`. It is part of the save: it runs in the background
            if that does, the next save waits for it, and its failure is raised as a save's is.
        mirror: A URL or a second folder, to which each checkpoint is copied in the background. `resume` fetches
            from it whatever is newer than `root` has.
        incremental: Write only the tensors that have changed. The others are hard-linked, or copied on the server,
            from an earlier checkpoint, so each checkpoint is still whole.
    """

    def __init__(
        self,
        root: PathOrFile,
        state: Mapping[str, Any],
        *,
        every: int | timedelta | None = None,
        keep_last: int | None = None,
        keep_every: int | None = None,
        keep_best: int | None = None,
        metric: str | None = None,
        mode: str = "min",
        background: bool = True,
        signals: Iterable[int] = STOP_SIGNALS,
        timeout: float | timedelta = DEFAULT_TIMEOUT,
        progress: bool | None = None,
        storage_options: StorageOptions = None,
        on_commit: OnCommit | None = None,
        mirror: PathOrFile | None = None,
        incremental: bool = False,
    ) -> None:
        check_state(state)
        refuse_stand_ins(state)
        self._folder = RunDir(fs.absolute(folder_path(root, storage_options)))
        self._state = state
        self._retention = Retention(keep_last, keep_every, keep_best, metric, mode)
        self._schedule = Schedule(every, keep_every)
        self._options = RunOptions(
            background, timeout, progress, mirror_at(mirror, storage_options), on_commit, incremental
        )
        self._signals = tuple(map(signal.Signals, signals))
        self._run: Run | None = None
        self._saved: int | None = None
        self._seen: int | None = None
        self._moved_on = False
        """Whether the saved step has been passed in again, so that training may have gone on under its number."""
        self._resumed = False
        self._scored = False
        """Whether the saved step has the metric that retention goes by."""
        self._unscored: set[int] | None = set()

    def __enter__(self) -> "Checkpointer":
        self._open()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None or (isinstance(error, SystemExit) and not error.code):
            self.close()
        elif self._run is not None:
            try:
                self._run.wait_while_failing()
            finally:
                self._release()

    def resume(self, step: int | None = None) -> int:
        """Restore the state from the newest valid checkpoint, or from `step`. Returns its step, or 0 if there is none.

        Raises:
            CorruptCheckpointError: There are checkpoints and none is usable, or that of `step` is damaged.
            MismatchError: The checkpoint does not fit the state.
        """
        chosen = None if step is None else whole_number("step", step, 0)
        run = self._open()
        self._saved = found = run.resume(self._folder, self._state, chosen)
        if found is not None and chosen is None:
            run.with_mirror(lambda mirror: mirror.catch_up(self._folder, found, self._retention))
        self._resumed, self._seen = True, None
        self._schedule.go_to(self._saved or 0)
        return self._saved or 0

    def maybe_save(self, step: int, metrics: Mapping[str, Any] | None = None) -> bool:
        """Save if a save is due, and say whether it was. Call it once after each optimizer step.

        After a signal to stop, it saves, waits, and raises `SystemExit` with 128 plus the signal's number.
        """
        return self._step("maybe_save", whole_number("step", step, 0), metrics)

    def save(self, step: int, metrics: Mapping[str, Any] | None = None) -> None:
        """Save now, in place of any checkpoint of this step. After a signal, it exits as `maybe_save` does."""
        self._step("save", whole_number("step", step, 0), metrics)

    def wait(self) -> None:
        """Wait until the last save is committed, and on rank 0 until it is mirrored. Raise its failure if it is not."""
        self._wait_for_save()
        if self._options.mirror is not None:
            self._options.mirror.wait()

    def _wait_for_save(self) -> None:
        if self._run is not None:
            try:
                self._run.wait()
            except Exception:
                self._saved = None
                raise

    def close(self) -> None:
        """What the end of the `with` block does. A signal that no save has answered ends the process here."""
        if self._run is None:
            return
        try:
            self._wait_for_save()
            stop = self._watch.received
            if rank_and_count()[1] == self._run.ranks.count:  # unless the user has destroyed the process group
                stop = next(filter(None, self._run.ranks.exchange("the end of the run", stop)), None)
                self._run.with_mirror(Mirror.wait)
            self.wait()
        finally:
            self._release()
        if stop := stop or self._watch.received:
            raise SystemExit(128 + stop)

    def _open(self) -> Run:
        if self._run is None:
            frozen_base.note(self._state.get(MODEL))
            with ExitStack() as unless_open:
                unless_open.callback((run := Run(self._options)).close)
                run.ranks.run_on_all("the start of the run", lambda: refuse_layouts(self._state))
                run.divergence.note_start(self._state)
                run.dry_run = DryRun(self._state)
                run.open(self._folder)
                run.open_mirror()
                unless_open.pop_all()
            self._run = run
            self._watch = SignalWatch(self._signals)
            self._let_go = weakref.finalize(self, _let_go, run, self._watch)
            self._schedule.restart_clock()
        return self._run

    def _release(self) -> None:
        self._run = None
        self._let_go()

    def _step(self, method: str, step: int, metrics: Mapping[str, Any] | None) -> bool:
        run = self._open()
        self._watch.take_over()
        if self._seen is None:
            self._preflight(run, f"{method}({step})")
        elif method == "maybe_save" and step < self._seen:
            raise ValueError(f"step went back from {self._seen} to {step}. Count steps over the whole run.")
        self._seen = step
        # A score often comes after the step has been saved, once validation has run.
        scores = step == self._saved and not self._scored and self._has_score(metrics)
        own = [self._watch.received or 0, run.has_failed, self._schedule.is_late(), scores]
        stop, failed, late, is_scored = run.ranks.greatest(f"{method}({step})", own)
        if failed or stop:
            self._wait_before(stop)
        reached = self._schedule.reaches(step)
        is_new = step != self._saved or self._moved_on
        due = method == "save" or is_scored or ((reached or late or stop) and is_new)
        self._moved_on = step == self._saved and not due
        if due:
            self._save(run, step, metrics, now=bool(stop))
        if stop:
            run.with_mirror(Mirror.wait)  # a launcher ends all ranks once one has exited
            if run.ranks.rank == 0:
                logger.warning("Stopping on %s. %s is saved.", signal.Signals(stop).name, self._folder.path(step))
            self._release()
            raise SystemExit(128 + stop)
        return bool(due)

    def _preflight(self, run: Run, call: str) -> None:
        run.preflight(SaveRequest(self._state), call)
        if self._resumed:
            return
        run.with_mirror(lambda mirror: mirror.refuse_unfetched(self._folder))
        if run.ranks.rank:
            return
        if found := next((path for _, path in self._folder.checkpoints() if detect(path).has_checkpoint_files), None):
            logger.warning(
                "resume() was not called, and %s exists. This run's saves may replace it or prune it.", found
            )
        else:
            warn_of_strays(self._folder.root)

    def _has_score(self, metrics: Any) -> bool:
        return isinstance(metrics, Mapping) and metrics.get(self._retention.metric) is not None

    def _wait_before(self, stop: int) -> None:
        try:
            self._wait_for_save()
        except Exception as error:
            if not stop:
                raise
            logger.error("The previous save failed, and the final save is tried anyway: %s", error)

    def _save(self, run: Run, step: int, metrics: Mapping[str, Any] | None, *, now: bool) -> None:
        numbers: dict[str, float] = {}
        # Rank 0's count, but a score that only another rank has is still one.
        for theirs in reversed(run.ranks.run_on_all(f"the save of step {step}", lambda: _as_numbers(metrics))):
            numbers |= theirs
        self._scored = self._has_score(numbers) or (self._scored and step == self._saved)
        self._note_score(step, numbers)
        engines = (engine for _, module in StateIndex(self._state).modules for engine in engines_in(module))
        if run.ranks.rank == 0 and any(map(zero.is_accumulating, engines)):
            logger.warning(
                "Step %d is saved while DeepSpeed is accumulating gradients, which a resume will lack. Count "
                "engine.global_steps, and not batches.",
                step,
            )
        self._saved = None
        with run.saving(step):
            run.commit(SaveRequest(self._state), self._retention, numbers, now=now)
        self._saved = step
        self._schedule.restart_clock()

    def _note_score(self, step: int, numbers: Mapping[str, float]) -> None:
        if self._scored or self._retention.metric is None or self._unscored is None:
            self._unscored = None
            return
        self._unscored.add(step)
        if numbers or len(self._unscored) > 1:
            self._unscored = None
            logger.warning(
                "The metrics of step %d lack %r, so keep_best will not count it.", step, self._retention.metric
            )


def _let_go(run: Run, watch: SignalWatch) -> None:
    watch.close()
    run.close()


def _as_numbers(metrics: Mapping[str, Any] | None) -> dict[str, float]:
    if metrics is not None and not isinstance(metrics, Mapping):
        raise TypeError(f"metrics takes a dict of numbers, such as {{'val_loss': 0.3}}, not {metrics!r:.60}.")
    numbers = {}
    for name, value in (metrics or {}).items():
        try:
            if not isinstance(name, str) or isinstance(value, (str, bytes)):
                raise TypeError
            if value is not None:
                numbers[name] = float(value.item() if hasattr(value, "item") else value)
        except (TypeError, ValueError, RuntimeError):
            raise TypeError(f"metrics[{name!r}] is {value!r:.60}. Each metric is one number under a string.") from None
    return numbers

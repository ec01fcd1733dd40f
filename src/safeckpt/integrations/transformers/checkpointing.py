"""One Trainer's saves and resumes, in terms of a `Run`."""

import contextlib
import logging
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import Any

from safeckpt.api.loading import load_into
from safeckpt.core.parallel.modules import plain_model
from safeckpt.core.state_index import StateIndex
from safeckpt.distributed.rank_groups import RankGroups
from safeckpt.errors import CheckpointError, MismatchError
from safeckpt.integrations.transformers import sharding
from safeckpt.integrations.transformers.diagnosing import Diagnosing
from safeckpt.integrations.transformers.position import Position
from safeckpt.integrations.transformers.staging import Staging
from safeckpt.integrations.transformers.stopping import StopRequests
from safeckpt.layouts.check import evident_fault
from safeckpt.layouts.native import current, has_manifest
from safeckpt.runs.retention import Retention
from safeckpt.runs.run_dir import RunFolder
from safeckpt.storage.locations import on_disk
from safeckpt.training import choosing, frozen_base
from safeckpt.training.dry_run import DryRun, refuse_layouts
from safeckpt.training.loading import Load
from safeckpt.training.mirror import USE_A_MIRROR, Mirror
from safeckpt.training.request import MODEL, SaveRequest
from safeckpt.training.run import Run
from safeckpt.training.save_plan import check_savable

logger = logging.getLogger("safeckpt")

_POSITION = "data"


@dataclass(frozen=True)
class Options:
    background: bool
    timeout: timedelta
    progress: bool | None
    mirror: Mirror | None


def _folder_at(root: str) -> RunFolder:
    root = os.path.abspath(on_disk(root, USE_A_MIRROR))
    return RunFolder(root, framework_folder=root)


class Checkpointing:
    def __init__(self, trainer: Any, options: Options) -> None:
        self.trainer = trainer
        self._options = options
        self.position = Position(trainer)
        self.diagnosing = Diagnosing(trainer)
        self.has_stopped = False
        """Whether the Trainer is to take no further step, and to make no further save."""
        self._groups: RankGroups | None = None
        self._run: Run | None = None
        self._stops: StopRequests | None = None
        self._staging: Staging | None = None
        self._masks: list[Any] = []
        self._dry_run: DryRun | None = None
        self._began_at: int | None = None
        self._saved: int | None = None
        self._saved_position: Any = None

    @contextlib.contextmanager
    def _with_groups(self) -> Iterator[RankGroups]:
        """That of `train()`, or else one for this call."""
        if self._groups is not None:
            yield self._groups
            return
        args = self.trainer.args
        self._groups = groups = RankGroups(
            self._options.timeout, alone=args.world_size == 1, each_node=args.save_on_each_node
        )
        try:
            yield groups
            self.wait()
            if (mirror := self._options.mirror) is not None and self._run is not None:
                groups.ranks.run_on_all("the last copy to the mirror", mirror.wait)
        finally:
            run, self._run, self._groups = self._run, None, None
            if run is None:
                groups.close()
            else:
                run.wait_while_failing()
                run.release(then=groups.close)
            if self._options.mirror is not None:
                self._options.mirror.close()

    def fetch_from_mirror(self) -> None:
        """Before the script asks `latest` for a checkpoint."""
        if (mirror := self._options.mirror) is not None:
            with self._with_groups() as groups:
                fetch = partial(mirror.fetch_newest, _folder_at(self.trainer.args.output_dir))
                groups.ranks.run_on_all("the fetch from the mirror", fetch if groups.checks_files else bool)

    @contextlib.contextmanager
    def training(self, root: Callable[[], str], end_epoch_again: Callable[[int], None]) -> Iterator[None]:
        self._root, self._end_epoch_again = root, end_epoch_again
        limit = self.trainer.args.save_total_limit
        self._stops = stops = StopRequests(self.trainer)
        try:
            with self._with_groups(), self.diagnosing.training():
                yield
        finally:
            stops.close()
            self.position.end()
            if self.has_stopped:
                self.trainer.args.save_total_limit = limit
            vars(self).clear()  # what is in here refers back to it, and to the Trainer

    def choose(self, wanted: Any) -> str | None:
        """The checkpoint that `resume_from_checkpoint` stands for, checked."""
        if (mirror := self._options.mirror) is not None:
            with self._with_groups() as groups:
                fetched, mirror.fetched = groups.ranks.exchange("the start of training", mirror.fetched)[0], None
            if fetched and not wanted:
                raise CheckpointError(
                    f"{fetched} has just been fetched from the mirror, and training is to start afresh. Ask "
                    "safeckpt.latest for a checkpoint after the Trainer is built, or give a new run another mirror."
                )
        if wanted is None or wanted is False:
            return None
        with self._with_groups() as groups:
            if wanted is not True:
                path = choosing.admit(on_disk(wanted, USE_A_MIRROR), groups)
            elif found := choosing.newest_for_all(
                _folder_at(self.trainer.args.output_dir), groups, self._options.progress
            ):
                path = found[1]
            else:
                raise ValueError(
                    f"No valid checkpoint found in output directory ({self.trainer.args.output_dir}). To resume only "
                    "if there is one, pass resume_from_checkpoint=safeckpt.latest(output_dir)."
                )
        if "optimizer" not in choosing.entries_of(path):
            raise MismatchError(
                f"{path} has no optimizer state, as with save_only_model, so training cannot go on from it. To start "
                "a new run from its weights, call safeckpt.load_into(model, path)."
            )
        return path

    def begin_training(self) -> None:
        trainer, state = self.trainer, self.trainer.state
        self._began_at, self._saved = state.global_step, None
        self.diagnosing.at_start()
        with self._with_groups() as groups:
            groups.ranks.exchange("the start of training")  # by then, every rank has left its findings
        self.diagnosing.announcer.hear_others()
        # A layout that cannot be saved shows now.
        plain_model(trainer.model_wrapped, MODEL)
        if sharding.has_engine(trainer) and not trainer.args.save_only_model:
            refuse_layouts({"optimizer": trainer.optimizer}, {MODEL: trainer.model_wrapped})
        self._dry_run = None if self._began_at else DryRun(self._entries())
        self._masks = StateIndex({MODEL: trainer.model}).masks()
        frozen_base.note(trainer.model)
        loader = trainer.callback_handler.train_dataloader
        self.position.begin(loader, self._saved_position, resumed=self.position.load is not None)
        if state.best_model_checkpoint is not None or state.best_global_step:
            self._find_best(self._root(), state)
        if trainer.args.save_strategy != "no":  # so that a root which is taken or read-only shows now
            self._run_in(self._root()).went_back_to = self._began_at

    def _find_best(self, root: str, state: Any) -> None:
        """The output folder may have moved."""
        places = (os.path.join(root, f"checkpoint-{state.best_global_step}"), state.best_model_checkpoint)
        found = next((place for place in places if place and os.path.isdir(place)), None)
        if found is None and state.best_model_checkpoint is not None:
            logger.warning("The best checkpoint, %s, is gone.", state.best_model_checkpoint)
        state.best_model_checkpoint = found

    def begin_epoch(self) -> None:
        if (epoch := self.position.unended_epoch) is not None:
            self.position.unended_epoch = None
            self.position.restore_random_state()
            self._end_epoch_again(epoch)
        # The Trainer would take one more step each time that a finished job is started again.
        if self._began_at and self._began_at >= self.trainer.state.max_steps:
            self.has_stopped = self.trainer.control.should_training_stop = True

    def end_epoch(self) -> None:
        self.position.has_epoch_ended = True

    def _run_in(self, root: str) -> Run:
        if self._run is None:
            assert self._groups is not None
            self._run = Run(_folder_at(root), self._groups, self._options.progress, mirror := self._options.mirror)
            if mirror is not None:
                catch_up = partial(mirror.catch_up, self._run.folder, self._began_at or 0, self._retention())
                self._groups.ranks.run_on_all("the start of the run", bool if self._groups.ranks.rank else catch_up)
            self._run.went_back_to = self._began_at
        return self._run

    def staging_at(self, folder: Any) -> Staging | None:
        return self._staging if self._staging and os.fspath(folder) == self._staging.folder else None

    def _optimizing(self) -> dict[str, Any]:
        trainer = self.trainer
        parts = {
            "optimizer": trainer.optimizer,
            "scheduler": trainer.lr_scheduler,
            "scaler": trainer.accelerator.scaler,
        }
        return {name: part for name, part in parts.items() if part is not None}

    def _entries(self) -> dict[str, Any]:
        return {MODEL: self.trainer.model} | ({} if self.trainer.args.save_only_model else self._optimizing())

    def look_ahead(self) -> None:
        """Say after the first step what would otherwise come out at the first save, or at the first resume."""
        dry_run, self._dry_run = self._dry_run, None
        if dry_run is not None and self._groups is not None:
            request = SaveRequest(self._entries(), beside={MODEL: self.trainer.model_wrapped})
            check_savable(request, dry_run, self._groups.ranks, "the dry run")

    def save(self, root: str, let_subclasses_save: Callable[[str], None]) -> str:
        trainer, state, step = self.trainer, self.trainer.state, self.trainer.state.global_step
        path, call = os.path.join(root, f"checkpoint-{step}"), f"the save of step {step}"
        self.look_ahead()
        entries = self._entries() | ({} if trainer.args.save_only_model else {_POSITION: self.position.state()})
        with self._with_groups() as groups, (run := self._run_in(root)).staged(step) as folder:
            best = os.path.join(root, f"checkpoint-{state.best_global_step}")
            if groups.ranks.run_on_first(call, lambda: state.best_global_step == step or os.path.isdir(best)):
                state.best_model_checkpoint = best
            self._staging = staging = Staging(trainer, folder)
            try:
                groups.ranks.run_on_all(call, lambda: let_subclasses_save(folder))
            finally:
                self._staging = None
            weights_folder, editable = groups.ranks.run_on_first(call, staging.finish)
            request = SaveRequest(entries, self._masks, {MODEL: trainer.model_wrapped}, weights_folder, editable)
            run.commit(request, self._retention(), {}, in_background=self._options.background)
        self._saved = step
        return path

    def _retention(self) -> Retention:
        limit, best = self.trainer.args.save_total_limit, self.trainer.state.best_model_checkpoint
        number = os.path.basename(best or "").removeprefix("checkpoint-")
        return Retention(limit if limit and limit > 0 else None, pinned=int(number) if number.isdigit() else None)

    def wait(self) -> None:
        if self._run is not None:
            self._run.wait()

    def wait_for_readers(self) -> None:
        """Before the Trainer removes checkpoints by itself."""
        self.wait()
        if self._options.mirror is not None:
            self._options.mirror.wait_for_copy()

    def around_decisions(self, log_evaluate_and_save: Callable[[], None], save: Callable[[], None]) -> None:
        """At the end of each step and epoch."""
        trainer, step, before = self.trainer, self.trainer.state.global_step, self._saved
        was_due = trainer.control.should_save and trainer.args.save_strategy != "best"
        log_evaluate_and_save()
        if self._groups is None or self._stops is None:
            return
        if self._saved != before and not self._options.background:
            self._groups.ranks.run_on_first(f"the check of step {step}", lambda: self._check_left_whole(step))
        elif was_due and self._saved != step:
            logger.warning(
                "%s saves checkpoints in its own way, so safeckpt does not protect them.", type(trainer).__name__
            )
        if not self._stops.are_heard and not self._options.background:
            return
        has_failed = self._run is not None and self._run.has_failed
        stop, failed = self._groups.ranks.greatest(f"step {step}", [self._stops.any_came(), has_failed])
        if stop:
            self._stop(step, save)
        elif failed:
            self.wait()

    def _check_left_whole(self, step: int) -> None:
        assert self._run is not None
        path = self._run.folder.path(step)
        if os.path.isdir(path) and (fault := evident_fault(path, step, must_be_finite=False)):
            raise CheckpointError(
                f"{fault} A callback or a subclass has changed it since the save, so no resume would take it. Let "
                "that code write to new files or to a subfolder."
            )

    def _stop(self, step: int, save: Callable[[], None]) -> None:
        trainer = self.trainer
        if self._run is not None and self._run.wait_while_failing():
            self._saved = None
        if self._saved != step:
            save()
            self.wait()
            trainer.control = trainer.callback_handler.on_save(trainer.args, trainer.state, trainer.control)
        logger.warning("Stopping on SIGTERM. Step %d is saved.", step)
        self.has_stopped = trainer.control.should_training_stop = True
        trainer.args.save_total_limit = None  # or the Trainer may remove this checkpoint, to keep only the best

    def load_model(self, path: str, model: Any, *, to_train: bool = False) -> None:
        if not choosing.entries_of(current(path)):  # what save_model wrote
            load_into(model, path, progress=self._options.progress, timeout=self._options.timeout)
            return
        with self._with_groups() as groups:
            Load(current(path), {MODEL: model}, groups.ranks, to_train=to_train).insist(self._options.progress)

    def load_rest(self, path: str) -> None:
        trainer = self.trainer
        state: dict[str, Any] = self._optimizing() | ({_POSITION: None} if has_manifest(path) else {})
        # With auto_find_batch_size, the Trainer starts over after steps that have changed the model.
        if self._began_at is not None:
            state[MODEL] = trainer.model
        with self._with_groups() as groups:
            self.position.load = Load(
                path, state, groups.ranks, beside={MODEL: trainer.model_wrapped}, was_touched=True
            )
            self.position.load.insist(self._options.progress).ready_for_training()
        self._saved_position = state.get(_POSITION)

"""One Trainer's saves and resumes, in terms of a `Run`."""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any

from safeckpt.api.loading import load_into
from safeckpt.commit.folders import is_of_other_tool
from safeckpt.core.parallel.modules import plain_model
from safeckpt.errors import CheckpointError, some_of
from safeckpt.format.manifest import OWN_ENTRIES
from safeckpt.integrations.transformers import extra_state, sharding
from safeckpt.integrations.transformers.choosing import Choice
from safeckpt.integrations.transformers.diagnosing import Diagnosing
from safeckpt.integrations.transformers.extra_state import POSITION
from safeckpt.integrations.transformers.position import Position
from safeckpt.integrations.transformers.settings import Settings
from safeckpt.integrations.transformers.staging import Staging
from safeckpt.integrations.transformers.stopping import StopRequests
from safeckpt.layouts.base import Depth, Purpose, Scope
from safeckpt.layouts.check import first_problem
from safeckpt.layouts.detect import detect
from safeckpt.layouts.trainer import trainer_metrics
from safeckpt.runs.retention import Retention
from safeckpt.runs.run_dir import RunDir
from safeckpt.runs.strays import warn_of_strays
from safeckpt.runtime.log import logger
from safeckpt.storage.locations import on_disk
from safeckpt.training import frozen_base
from safeckpt.training.dry_run import DryRun, refuse_layouts
from safeckpt.training.mirror import USE_A_MIRROR
from safeckpt.training.request import MODEL, SaveRequest
from safeckpt.training.resuming import loadable
from safeckpt.training.run import Run


def _folder_at(root: str) -> RunDir:
    root = os.path.abspath(on_disk(root, USE_A_MIRROR))
    return RunDir(root, framework_folder=root)


class Checkpointing:
    def __init__(self, trainer: Any, settings: Settings) -> None:
        self.trainer = trainer
        self._settings, self._options = settings, settings.options
        self.choice: Choice | None = None
        self.position = Position(trainer)
        self.diagnosing = Diagnosing(trainer)
        self.prepared: Any = None
        """What the Trainer has set up under an engine, which it cannot do twice."""
        self.has_stopped = False
        """Whether the Trainer is to take no further step, and to make no further save."""
        self._run: Run | None = None
        self._stops: StopRequests | None = None
        self._staging: Staging | None = None
        self._began_at: int | None = None
        self._saved: int | None = None
        self._saved_position: Any = None
        self._has_lifted_limit = False

    @contextlib.contextmanager
    def _with_run(self) -> Iterator[Run]:
        """That of `train()`, or else one for this call."""
        if self._run is not None:
            yield self._run
            return
        args = self.trainer.args
        try:
            with Run(self._options, alone=args.world_size == 1, each_node=args.save_on_each_node) as self._run:
                yield self._run
        finally:
            self._run = None

    def fetch_from_mirror(self) -> None:
        """Before the script asks `latest` for a checkpoint."""
        if self._options.mirror is not None:
            with self._with_run() as run:
                run.fetch_newest(_folder_at(self.trainer.args.output_dir))

    @contextlib.contextmanager
    def training(self, root: Callable[[], str], end_epoch_again: Callable[[int], None]) -> Iterator[None]:
        self._root, self._end_epoch_again = root, end_epoch_again
        self._stops = stops = StopRequests(self.trainer)
        try:
            with self._with_run(), self.diagnosing.training():
                yield
        finally:
            stops.close()
            self.position.end()
            self.end_training()
            vars(self).clear()  # what is in here refers back to it, and to the Trainer

    def checkpoint_to_resume(self, wanted: Any, *, is_trial: bool, can_start_over: bool) -> str | None:
        assert self._run is not None
        self.choice = Choice(self._run, self.trainer.args.output_dir, can_start_over=can_start_over)
        return self.choice.make(wanted, self._settings, is_trial=is_trial)

    def begin_training(self) -> None:
        trainer, state = self.trainer, self.trainer.state
        self._began_at, self._saved = state.global_step, None
        if self.choice is not None:
            self.choice.settle()
        self.diagnosing.at_start()
        run = self._run
        assert run is not None
        run.ranks.exchange("the start of training")  # by then, every rank has left its findings
        self.diagnosing.announcer.hear_others()
        # A layout that cannot be saved shows now.
        plain_model(trainer.model_wrapped, MODEL)
        if sharding.has_engine(trainer) and not trainer.args.save_only_model:
            refuse_layouts({"optimizer": trainer.optimizer}, {MODEL: trainer.model_wrapped})
        run.dry_run = None if self._began_at else DryRun(self._entries())
        run.divergence.note_start({MODEL: trainer.model})
        frozen_base.note(trainer.model)
        loader = trainer.callback_handler.train_dataloader
        self.position.begin(loader, self._saved_position, resumed=self.position.load is not None)
        if state.best_model_checkpoint is not None or state.best_global_step:
            self._find_best(self._root(), state)
        if trainer.args.save_strategy != "no":  # so that a root which is taken or read-only shows now
            if run.ranks.rank == 0 and not trainer.args.save_only_model:
                extra_state.warn_of_unsaved(trainer)
            self._open(run, self._root())
            run.go_on_from(self._began_at)
            folder, is_new = _folder_at(self._root()), run.ranks.rank == 0 and not self._began_at
            if is_new and all(is_of_other_tool(path) for _, path in folder.checkpoints()):
                warn_of_strays(folder.root, only_sure=True)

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

    def _open(self, run: Run, root: str) -> None:
        if not run.has_opened:
            run.open(folder := _folder_at(root))
            run.open_mirror()
            run.with_mirror(lambda mirror: mirror.catch_up(folder, self._began_at or 0, self._retention()))
            run.go_on_from(self._began_at)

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
        entries = {MODEL: self.trainer.model, **self._settings.state}
        return (
            entries
            if self.trainer.args.save_only_model
            else entries | self._optimizing() | extra_state.to_save(self.trainer)
        )

    def preflight(self) -> None:
        if self._run is not None and self._run.dry_run is not None:
            self._run.preflight(SaveRequest(self._entries(), {MODEL: self.trainer.model_wrapped}), "the dry run")

    def save(self, root: str, let_subclasses_save: Callable[[str], None]) -> str:
        trainer, state, step = self.trainer, self.trainer.state, self.trainer.state.global_step
        path, call = os.path.join(root, f"checkpoint-{step}"), f"the save of step {step}"
        self.preflight()
        entries = self._entries() | ({} if trainer.args.save_only_model else {POSITION: self.position.state()})
        with self._with_run() as run:
            self._open(run, root)
            with run.saving(step) as folder:
                best = os.path.join(root, f"checkpoint-{state.best_global_step}")
                if run.ranks.run_on_first(call, lambda: state.best_global_step == step or os.path.isdir(best)):
                    state.best_model_checkpoint = best
                self._staging = staging = Staging(trainer, folder)
                try:
                    run.ranks.run_on_all(call, lambda: let_subclasses_save(folder))
                finally:
                    self._staging = None
                weights_folder, editable = run.ranks.run_on_first(call, staging.finish)
                request = SaveRequest(entries, {MODEL: trainer.model_wrapped}, weights_folder, editable)
                run.commit(
                    request, self._retention(), trainer_metrics(vars(state)), now=extra_state.writes_after_save(trainer)
                )
        self._saved = step
        return path

    def _retention(self) -> Retention:
        limit, best = self.trainer.args.save_total_limit, self.trainer.state.best_model_checkpoint
        number = os.path.basename(best or "").removeprefix("checkpoint-")
        return Retention(limit if limit and limit > 0 else None, best=int(number) if number.isdigit() else None)

    def wait(self) -> None:
        if self._run is not None:
            self._run.wait()

    def before_clearing_up(self) -> None:
        """With a limit of one, the Trainer would now remove all but its best checkpoint, the newest and pinned too."""
        self.wait()
        if self._stops is not None and self.trainer.args.save_total_limit == 1:
            self.trainer.args.save_total_limit, self._has_lifted_limit = None, True

    def end_training(self) -> None:
        if self._has_lifted_limit:
            self.trainer.args.save_total_limit, self._has_lifted_limit = 1, False

    def around_decisions(self, log_evaluate_and_save: Callable[[], None], save: Callable[[], None]) -> None:
        """At the end of each step and epoch."""
        trainer, step, before = self.trainer, self.trainer.state.global_step, self._saved
        was_due = trainer.control.should_save and trainer.args.save_strategy != "best"
        log_evaluate_and_save()
        if (run := self._run) is None or self._stops is None:
            return
        if self._saved != before and not self._options.background:
            run.ranks.run_on_first(f"the check of step {step}", lambda: self._check_left_whole(step))
        elif was_due and self._saved != step:
            logger.warning(
                "%s saves checkpoints in its own way, so safeckpt does not protect them.", type(trainer).__name__
            )
        if not self._stops.are_heard and not self._options.background:
            return
        stop, failed = run.ranks.greatest(f"step {step}", [self._stops.any_came(), run.has_failed])
        if stop:
            self._stop(step, save)
        elif failed:
            self.wait()

    def _check_left_whole(self, step: int) -> None:
        path = _folder_at(self._root()).path(step)
        if os.path.isdir(path) and (problem := first_problem(path, Scope(Depth.SIZES, Purpose.LOAD, step))):
            raise CheckpointError(
                f"{problem.message} A callback or a subclass has changed it since the save, so no resume would take "
                "it. Let that code write to new files or to a subfolder."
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

    def load_model(self, path: str, model: Any, *, to_train: bool = False) -> None:
        if not (checkpoint := loadable(path)).files:  # what save_model wrote
            load_into(model, path, progress=self._options.progress, timeout=self._options.timeout)
            return
        is_unchecked = (
            self.choice is not None and self.choice.is_open and not (checkpoint.manifest and checkpoint.manifest.places)
        )
        with self._with_run() as run, self._loading(path):
            run.restore(checkpoint.folder, {MODEL: model}, to_train=to_train, verify_unused=is_unchecked)

    def _loading(self, path: str) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext() if self.choice is None else self.choice.loading(path)

    def load_rest(self, path: str) -> None:
        trainer, users, checkpoint = self.trainer, self._settings.state, detect(path)
        state: dict[str, Any] = {
            **users,
            **self._optimizing(),
            **extra_state.to_restore(trainer, path, checkpoint.files),
        }
        if checkpoint.has_manifest and POSITION in checkpoint.files:
            state[POSITION] = None
        unused = [key for key in checkpoint.files if key not in (*state, *extra_state.OWN, *OWN_ENTRIES)]
        if unused and checkpoint.has_manifest and trainer.is_world_process_zero():
            logger.warning(
                "%s holds %s, which the callback's state lacks, so that is not restored.", path, some_of(unused)
            )
        # With auto_find_batch_size, the Trainer starts over after steps that have changed the model.
        if self._began_at is not None:
            state[MODEL] = trainer.model
        with self._with_run() as run, self._loading(path):
            self.position.load = run.restore(path, state, beside={MODEL: trainer.model_wrapped}, was_touched=True)
            self.position.load.ready_for_training()
        self._saved_position = state.get(POSITION)
        extra_state.hand_over(trainer, state)
        if replaced := {key: state[key] for key in users if state[key] is not users[key]}:
            users.update(replaced)  # type: ignore[attr-defined]

"""`save_state` and `load_state`, in terms of a `Run`."""

import os
import re
import time
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

from safeckpt.core.parallel.modules import is_sharded
from safeckpt.distributed.buckets import wrapper_of
from safeckpt.errors import CheckpointError, CorruptCheckpointError, MismatchError, Problem, some_of
from safeckpt.format.manifest import SECOND_PLACE
from safeckpt.integrations.accelerate import registries
from safeckpt.integrations.accelerate.hooks import after_hooks
from safeckpt.integrations.accelerate.loaders import STEM, Loaders
from safeckpt.integrations.accelerate.participation import Participation
from safeckpt.integrations.accelerate.passes import Habits
from safeckpt.layouts.base import Depth, Layout
from safeckpt.layouts.huggingface import holds_weights
from safeckpt.restore.postcheck import PARTLY_WRITTEN
from safeckpt.runs.base import SaveDir
from safeckpt.runs.named_dir import NamedDir
from safeckpt.runs.retention import Retention
from safeckpt.runs.run_dir import RunDir
from safeckpt.runtime.log import logger
from safeckpt.storage import fs
from safeckpt.storage.locations import on_disk
from safeckpt.training.dry_run import DryRun, refuse_layouts
from safeckpt.training.mirror import USE_A_MIRROR, Mirror
from safeckpt.training.request import MODEL, SaveRequest, implied_by_engines
from safeckpt.training.run import Run, RunOptions

_OWN = "accelerator"


class States:
    def __init__(self, accelerator: Any, options: RunOptions, *, is_automatic: bool) -> None:
        self._accelerator, settings = accelerator, accelerator.project_configuration
        self._run = Run(options, alone=accelerator.num_processes == 1, each_node=settings.save_on_each_node)
        self.loaders = Loaders(accelerator, is_unaware=is_automatic)
        self._participation = Participation(self._run.groups)
        self._mentioned_gradients = False
        if (mirror := options.mirror) is not None and settings.automatic_checkpoint_naming:
            self._run.fetch_newest(self._automatic_folder())
        elif mirror is not None and self._run.ranks.rank == 0 and (held := fs.names_in(mirror.root)):
            logger.warning(
                "%s holds %s. load_state fetches the one of the name that it is given.", mirror.root, some_of(held)
            )

    @property
    def _is_new(self) -> bool:
        return not self._run.has_opened and not self._run.has_restored

    def note_models(self) -> None:
        self._run.divergence.note_buffers(registries.numbered(MODEL, registries.models(self._accelerator)))

    def begin_training(self) -> None:
        """Refuse now what no save could hold."""
        state = registries.all_but_models_and_loaders(self._accelerator)
        refuse_layouts(state, registries.numbered(MODEL, registries.models(self._accelerator)))
        if self._is_new:
            self._run.dry_run = DryRun(state)

    def wait(self) -> None:
        try:
            self._run.wait()
        finally:
            self._run.unlock()

    def close(self) -> None:
        try:
            self.wait()
        finally:
            self.loaders.stop()
            self._run.close()
        if self._run.options.mirror is not None:
            self._run.options.mirror.wait()

    def _automatic_folder(self) -> RunDir:
        project = os.path.abspath(_local(self._accelerator.project_dir))
        root = os.path.join(project, "checkpoints")
        # Accelerate takes every name in the root for a checkpoint, so our own files go beside it where they can.
        beside = root if os.path.ismount(real := os.path.realpath(root)) else os.path.dirname(real)
        return RunDir(root, "checkpoint_", framework_folder=beside)

    def save(self, output_dir: Any) -> Path:
        since = time.monotonic()
        self.wait()
        settings = self._accelerator.project_configuration
        folder: SaveDir
        if settings.automatic_checkpoint_naming:
            # One that has loaded alone has counted on alone.
            settings.iteration = max(self._run.ranks.exchange("save_state()", settings.iteration))
            folder, step = self._automatic_folder(), settings.iteration
            path, limit = os.path.join(settings.project_dir, "checkpoints", f"checkpoint_{step}"), settings.total_limit
        elif output_dir is None:
            raise ValueError("Pass save_state a folder, or set automatic_checkpoint_naming in a ProjectConfiguration.")
        else:
            folder, path, limit = NamedDir(_local(output_dir)), output_dir, None
            step = int(number[0]) if (number := re.search(r"\d+$", folder.root)) else 0
        is_collective = isinstance(folder, RunDir) or self._needs_all()
        if groups := self._run.groups if is_collective else self._participation.to_save(_local(path)):
            self._run.has_committed = False
            try:
                with self._run.with_groups(groups):
                    self._save(folder, step, Retention(None if limit is None else max(1, limit)), since)
            except Exception:
                settings.iteration += self._run.has_committed  # as when only `on_commit` has failed
                raise
        settings.iteration += 1
        return Path(path)

    def _needs_all(self) -> bool:
        accelerator = self._accelerator
        return registries.has_engine(accelerator) or any(map(is_sharded, registries.models(accelerator)))

    def _save(self, folder: SaveDir, step: int, retention: Retention, since: float) -> None:
        """The folder is locked only for as long as the save takes, since the next may go to another."""
        accelerator, models = self._accelerator, registries.numbered(MODEL, registries.models(self._accelerator))
        run = self._run
        is_first = all(run.ranks.exchange("save_state()", self._is_new))  # rank 0 may have saved or loaded alone
        if not isinstance(folder, RunDir):
            run.with_mirror(lambda mirror: mirror.check_named(folder, has_loaded=run.has_restored))
        elif run.rollback_step is None:
            run.ranks.run_on_first("save_state()", lambda: _refuse_taken(folder, step))
        run.divergence.note_start(models)
        run.open(folder)
        if accelerator.step % accelerator.gradient_accumulation_steps and not self._mentioned_gradients:
            self._mentioned_gradients = True
            logger.warning("Accumulated gradients are not saved. Call save_state only if accelerator.sync_gradients.")
        try:
            with run.saving(step, since) as staged:
                weights = after_hooks(accelerator, run.ranks, models, staged)
                state = weights | registries.all_but_models_and_loaders(accelerator) | self.loaders.by_entry()
                habits = {key: tracker.habits_to_save() for key, tracker in self.loaders.by_entry().items()}
                state[_OWN] = {"step": accelerator.step, "habits": habits}
                is_taken = run.ranks.run_on_first("save_state()", lambda: holds_weights(staged))
                request = SaveRequest(state, _wrapped(models.values()), SECOND_PLACE * is_taken, with_base=True)
                if is_first:
                    run.dry_run = run.dry_run or DryRun(state)
                    run.preflight(request, "save_state()")
                run.commit(request, retention)
        finally:
            run.unlock()

    def load(self, input_dir: Any, *, strict: bool) -> None:
        self.wait()
        is_collective = input_dir is None or self._needs_all()
        with self._run.with_groups(
            self._run.groups if is_collective else self._participation.to_load(_local(input_dir))
        ):
            self._load_newest(strict) if input_dir is None else self._load_named(_local(input_dir), strict)

    @property
    def _checks_by_loading(self) -> bool:
        """So that a valid checkpoint is read once. A hook may read its files too, and checks nothing."""
        return not any(self._run.ranks.exchange("load_state()", bool(registries.load_hooks(self._accelerator)) or None))

    def _load_named(self, name: str, strict: bool) -> None:
        """If the load finds damage, the mirror is asked for a whole copy."""
        for depth in (Depth.SIDE_FILES, Depth.BYTES) if self._checks_by_loading else (Depth.BYTES,):
            self._run.with_mirror(partial(Mirror.fetch_named, path=name, depth=depth), on_each_node=True)
            if not os.path.isdir(name):
                raise ValueError(f"Tried to find {name} but folder does not exist")
            try:
                self._load(self._run.validate(name), strict)
                return
            except CorruptCheckpointError:
                if self._run.options.mirror is None or depth is Depth.BYTES:
                    raise

    def _load_newest(self, strict: bool) -> None:
        if not self._accelerator.project_configuration.automatic_checkpoint_naming:
            raise ValueError("No input_dir provided and automatic checkpoint naming is disabled.")
        root, damaged = self._automatic_folder().root, dict[str, Problem]() if self._checks_by_loading else None
        while True:
            try:
                found = self._run.select_newest(root, damaged)
            except CorruptCheckpointError as error:
                raise error.with_note(PARTLY_WRITTEN) if damaged else error from None
            if found is None:
                raise FileNotFoundError(
                    f"{root} holds no checkpoint. To load only if there is one, look for a checkpoint_N in it first."
                )
            try:
                self._load_chosen(*found, strict)
                return
            except CorruptCheckpointError as error:  # which all ranks get
                if damaged is None:
                    raise
                damaged[found[1].path] = error.problem

    def _load_chosen(self, step: int, checkpoint: Layout, strict: bool) -> None:
        if (name := os.path.basename(checkpoint.path)).startswith("checkpoint-"):
            raise CheckpointError(
                f"it holds {name}, which would outrank every checkpoint_N that this run saves. Move it elsewhere, "
                "and pass its path to load_state to go on from it.",
                path=self._automatic_folder().root,
            )
        self._run.rollback_step = step
        self._load(checkpoint, strict, is_chosen=True)

    def _load(self, checkpoint: Layout, strict: bool, *, is_chosen: bool = False) -> None:
        self._count_on_from(checkpoint)
        accelerator, run, path, entries = self._accelerator, self._run, checkpoint.folder, list(checkpoint.files)
        models = registries.models(accelerator)
        state = registries.all_but_models_and_loaders(accelerator)
        saved, registered = ([key for key in keys if key.startswith(registries.CUSTOM)] for keys in (entries, state))
        if len(saved) != len(registered):
            raise MismatchError(
                f"{path} holds {len(saved)} custom objects, and {len(registered)} are registered. Pass the same "
                "ones to register_for_checkpointing before load_state."
            )
        left = list(models)

        def call_hooks() -> None:
            for hook in registries.load_hooks(accelerator):
                hook([] if registries.has_engine(accelerator) else left, path)

        run.ranks.run_on_all("load_state()", call_hooks)
        was_hooked = len(left) < len(models)
        state |= registries.numbered(MODEL, left)
        known = {*state, *implied_by_engines(state)}
        unused = [key for key in entries if key not in known and _is_training_state(key, was_hooked)]
        if unused and not models:
            raise MismatchError(f"{path} holds {some_of(unused)}, and no model is prepared. Call prepare() first.")
        trackers = self.loaders.by_entry()
        # Loaders are told apart only by their order, which in another script, as for evaluation, means nothing.
        if unused:
            unused, trackers = unused + [key for key in entries if key.startswith(STEM)], {}
        if unused and run.ranks.rank == 0:
            logger.warning("%s: %s have no counterpart here, and are not restored.", path, some_of(unused))
        for key, tracker in trackers.items():
            if key in entries:
                state[key] = tracker
            elif (own := key.replace(STEM, "dl_state_dict")) in entries:
                state[own] = None
        state |= {_OWN: None} if _OWN in entries else {}
        # After a hook has taken some, the numbers of the rest no longer say which model is which.
        beside = _wrapped(models) if not left or len(left) == len(models) else {}
        load = run.restore(path, state, beside=beside, strict=strict, was_touched=was_hooked, verify_unused=is_chosen)
        for key, tracker in trackers.items():
            if (own_state := state.get(key.replace(STEM, "dl_state_dict"))) is not None:
                tracker.loader.load_state_dict(own_state)
        accelerator.step = (state.get(_OWN) or load.framework_random_state).get("step", accelerator.step)
        load.ready_for_training()
        load.restore_random_state()
        saved_habits = (state.get(_OWN) or {}).get("habits", {})
        habits = {key: Habits(**saved_habits.get(key, {})) for key in trackers if key in state}
        # Ranks must come to the same verdict on the loop, since starting a pass may be collective.
        ahead = run.ranks.exchange("load_state()", {key: each.most_ahead for key, each in habits.items()})
        for key, each in habits.items():
            each.most_ahead = max(of_rank.get(key, 0) for of_rank in ahead)
        self.loaders.after_load(habits)

    def _count_on_from(self, checkpoint: Layout) -> None:
        run, settings = self._run, self._accelerator.project_configuration
        if settings.automatic_checkpoint_naming:  # count on from the newest
            held = self._automatic_folder().checkpoints()
            is_own = any(os.path.realpath(path) == os.path.realpath(checkpoint.path) for _, path in held)
            newest = max(run.ranks.exchange("load_state()", held[0][0] if is_own else -1))
            settings.iteration = max(settings.iteration, newest + 1)


def _local(folder: Any) -> str:
    return on_disk(folder, USE_A_MIRROR)


def _is_training_state(key: str, was_hooked: bool) -> bool:
    return key.startswith(("optimizer", "scheduler", "scaler")) or (key.startswith(MODEL) and not was_hooked)


def _wrapped(models: Iterable[Any]) -> dict[str, Any]:
    return registries.numbered(MODEL, map(wrapper_of, models))


def _refuse_taken(folder: RunDir, step: int) -> None:
    if later := folder.checkpoints(above=step - 1):
        raise ValueError(
            f"Checkpoint directory {later[0][1]} already exists. Call load_state() to go on from there, or choose "
            "another project_dir."
        )

"""`save_state` and `load_state`, in terms of a `Run`."""

import logging
import os
import re
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

from safeckpt.core.parallel.modules import is_sharded
from safeckpt.core.state_index import StateIndex
from safeckpt.distributed.buckets import wrapper_of
from safeckpt.distributed.rank_groups import RankGroups
from safeckpt.errors import MismatchError, some_of
from safeckpt.format.manifest import SECOND_PLACE
from safeckpt.integrations.accelerate import registries
from safeckpt.integrations.accelerate.hooks import after_hooks
from safeckpt.integrations.accelerate.loaders import STEM, Loaders
from safeckpt.integrations.accelerate.participation import Participation
from safeckpt.runs.base import Folder
from safeckpt.runs.named_dir import SingleFolder
from safeckpt.runs.retention import Retention
from safeckpt.runs.run_dir import RunFolder
from safeckpt.storage import fs
from safeckpt.storage.locations import on_disk
from safeckpt.training import choosing
from safeckpt.training.dry_run import DryRun, refuse_layouts
from safeckpt.training.loading import Load
from safeckpt.training.mirror import USE_A_MIRROR, Mirror
from safeckpt.training.request import MODEL, SaveRequest, holds_weights, implied_by_engines
from safeckpt.training.run import Run
from safeckpt.training.save_plan import check_savable

logger = logging.getLogger("safeckpt")

_OWN = "accelerator"


class States:
    def __init__(
        self, accelerator: Any, groups: RankGroups, *, background: bool, progress: bool | None, mirror: Mirror | None
    ) -> None:
        self._mirror = mirror
        self._accelerator = accelerator
        self._groups = groups
        self._background = background
        self._progress = progress
        self.loaders = Loaders(accelerator)
        self._run: Run | None = None
        self._masks: list[Any] | None = None
        self._dry_run: DryRun | None = None
        self._went_back_to: int | None = None
        self._participation = Participation(groups)
        self._mentioned_gradients = self._has_loaded = False
        if mirror is not None and accelerator.project_configuration.automatic_checkpoint_naming:
            fetch = partial(mirror.fetch_newest, self._automatic_folder())
            groups.ranks.run_on_all("the fetch from the mirror", fetch if groups.checks_files else bool)
        elif mirror is not None and groups.ranks.rank == 0 and (held := fs.names_in(mirror.root)):
            logger.warning(
                "%s holds %s. load_state fetches the one of the name that it is given.", mirror.root, some_of(held)
            )

    def begin_training(self) -> None:
        """Refuse now what no save could hold."""
        state = registries.all_but_models_and_loaders(self._accelerator)
        refuse_layouts(state, registries.numbered(MODEL, registries.models(self._accelerator)))
        if self._masks is None and not self._has_loaded:  # nothing has been saved yet
            self._dry_run = DryRun(state)

    def wait(self) -> None:
        run, self._run = self._run, None
        if run is not None:
            try:
                run.wait()
            finally:
                run.release()

    def close(self) -> None:
        try:
            self.wait()
            if self._mirror is not None:
                self._mirror.close()
                self._mirror.wait()
        finally:
            self.loaders.stop()
            self._groups.close()

    def _automatic_folder(self) -> RunFolder:
        project = os.path.abspath(_local(self._accelerator.project_dir))
        root = os.path.join(project, "checkpoints")
        # Stock code takes every name in the root for a checkpoint, so our own files go beside it where they can.
        beside = root if os.path.ismount(real := os.path.realpath(root)) else os.path.dirname(real)
        return RunFolder(root, "checkpoint_", framework_folder=beside)

    def save(self, output_dir: Any) -> Path:
        self.wait()
        settings = self._accelerator.project_configuration
        folder: Folder
        if settings.automatic_checkpoint_naming:
            # One that has loaded alone has counted on alone.
            settings.iteration = max(self._groups.ranks.exchange("save_state()", settings.iteration))
            folder, step = self._automatic_folder(), settings.iteration
            path, limit = os.path.join(settings.project_dir, "checkpoints", f"checkpoint_{step}"), settings.total_limit
        elif output_dir is None:
            raise ValueError("Pass save_state a folder, or set automatic_checkpoint_naming in a ProjectConfiguration.")
        else:
            folder, path, limit = SingleFolder(_local(output_dir)), output_dir, None
            step = int(number[0]) if (number := re.search(r"\d+$", folder.root)) else 0
        groups = (
            self._groups
            if isinstance(folder, RunFolder) or self._needs_all()
            else self._participation.to_save(_local(path))
        )
        if groups is not None:
            if isinstance(folder, RunFolder) and self._went_back_to is None:
                groups.ranks.run_on_first("save_state()", lambda: _refuse_taken(folder, step))
            if self._mirror is not None and isinstance(folder, SingleFolder):
                check = partial(self._mirror.check_named, folder, has_loaded=self._has_loaded)
                groups.ranks.run_on_all("save_state()", bool if groups.ranks.rank else check)
            self._save(
                Run(folder, groups, self._progress, self._mirror),
                step,
                Retention(None if limit is None else max(1, limit)),
            )
        settings.iteration += 1
        return Path(path)

    def _needs_all(self) -> bool:
        accelerator = self._accelerator
        return registries.has_engine(accelerator) or any(map(is_sharded, registries.models(accelerator)))

    def _save(self, run: Run, step: int, retention: Retention) -> None:
        accelerator, models = self._accelerator, registries.numbered(MODEL, registries.models(self._accelerator))
        run.went_back_to, self._run = self._went_back_to, run
        is_first = self._masks is None
        if self._masks is None:
            self._masks = StateIndex(models).masks()
        if accelerator.step % accelerator.gradient_accumulation_steps and not self._mentioned_gradients:
            self._mentioned_gradients = True
            logger.warning("Accumulated gradients are not saved. Call save_state only if accelerator.sync_gradients.")
        try:
            with run.staged(step) as staged:
                self._went_back_to = None
                weights = after_hooks(accelerator, run.ranks, models, staged)
                state = weights | registries.all_but_models_and_loaders(accelerator) | self.loaders.by_entry()
                state[_OWN] = {"step": accelerator.step}
                is_taken = run.ranks.run_on_first("save_state()", lambda: holds_weights(staged))
                request = SaveRequest(
                    state, self._masks, _wrapped(models.values()), SECOND_PLACE if is_taken else "", with_base=True
                )
                if is_first and not self._has_loaded:
                    dry_run, self._dry_run = self._dry_run or DryRun(state), None
                    check_savable(request, dry_run, run.ranks, "save_state()")
                run.commit(request, retention, {}, in_background=self._background)
        finally:
            if not run.is_saving:
                self.wait()
        run.release()  # once the save in flight has ended

    def load(self, input_dir: Any, *, strict: bool) -> None:
        self.wait()
        accelerator = self._accelerator
        groups = (
            self._groups if input_dir is None or self._needs_all() else self._participation.to_load(_local(input_dir))
        )
        path = self._choose(input_dir, groups)
        entries, models = choosing.entries_of(path), registries.models(accelerator)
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

        groups.ranks.run_on_all("load_state()", call_hooks)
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
        if unused and groups.ranks.rank == 0:
            logger.warning("%s: %s have no counterpart here, and are not restored.", path, some_of(unused))
        for key, tracker in trackers.items():
            if key in entries:
                state[key] = tracker
            elif (own := key.replace(STEM, "dl_state_dict")) in entries:
                state[own] = None
        state |= {_OWN: None} if _OWN in entries else {}
        # After a hook has taken some, the numbers of the rest no longer say which model is which.
        beside = _wrapped(models) if not left or len(left) == len(models) else {}
        load = Load(path, state, groups.ranks, beside=beside, strict=strict, was_touched=was_hooked).insist(
            self._progress
        )
        for key, tracker in trackers.items():
            if (own_state := state.get(key.replace(STEM, "dl_state_dict"))) is not None:
                tracker.loader.load_state_dict(own_state)
        accelerator.step = (state.get(_OWN) or load.stock_random_state).get("step", accelerator.step)
        self.loaders.watch_for_skipping()
        load.ready_for_training()
        load.restore_random_state()
        self._has_loaded = True

    def _choose(self, input_dir: Any, groups: RankGroups) -> str:
        settings = self._accelerator.project_configuration
        if input_dir is not None:
            name = _local(input_dir)
            if self._mirror is not None:
                groups.ranks.run_on_all(
                    "load_state()", partial(self._mirror.fetch_named, name) if groups.checks_files else bool
                )
            if not os.path.isdir(name):
                raise ValueError(f"Tried to find {name} but folder does not exist")
            path = choosing.admit(name, groups)
        elif not settings.automatic_checkpoint_naming:
            raise ValueError("No input_dir provided and automatic checkpoint naming is disabled.")
        elif found := choosing.newest_for_all(self._automatic_folder(), self._groups, self._progress):
            self._went_back_to, path = found
        else:
            raise FileNotFoundError(
                f"{self._automatic_folder().root} holds no checkpoint. To load only if there is one, ask "
                "safeckpt.latest first."
            )
        if settings.automatic_checkpoint_naming:
            self._count_on(path, groups)
        return path

    def _count_on(self, path: str, groups: RankGroups) -> None:
        folder, settings = self._automatic_folder(), self._accelerator.project_configuration
        held = folder.checkpoints() if os.path.isdir(folder.root) else {}
        is_own = any(os.path.realpath(place) == os.path.realpath(path) for place in held.values())
        newest = max(groups.ranks.exchange("load_state()", max(held) if is_own else -1))
        settings.iteration = max(settings.iteration, newest + 1)


def _local(folder: Any) -> str:
    return on_disk(folder, USE_A_MIRROR)


def _is_training_state(key: str, was_hooked: bool) -> bool:
    return key.startswith(("optimizer", "scheduler", "scaler")) or (key.startswith(MODEL) and not was_hooked)


def _wrapped(models: Iterable[Any]) -> dict[str, Any]:
    return registries.numbered(MODEL, map(wrapper_of, models))


def _refuse_taken(folder: RunFolder, step: int) -> None:
    held = folder.checkpoints() if os.path.isdir(folder.root) else {}
    if later := [path for other, path in held.items() if other >= step]:
        raise ValueError(
            f"Checkpoint directory {later[0]} already exists. Call load_state() to go on from there, or choose "
            "another project_dir."
        )

"""`save_state` and `load_state`, in terms of a `Run`."""

import collections
import logging
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from safeckpt.distributed.buckets import wrapper_of
from safeckpt.distributed.team import Team
from safeckpt.errors import CheckpointError, MismatchError, some_of
from safeckpt.format.manifest import SECOND_PLACE
from safeckpt.integrations.accelerate import registries
from safeckpt.integrations.accelerate.loaders import STEM, Loaders
from safeckpt.training import choosing
from safeckpt.training.contents import AS_THE_FIRST, MODEL, Parcel, holds_weights
from safeckpt.training.folders.base import Folder
from safeckpt.training.folders.numbered import RunFolder
from safeckpt.training.folders.single import SingleFolder
from safeckpt.training.latest import root_path
from safeckpt.training.loading import Load
from safeckpt.training.retention import Retention
from safeckpt.training.run import Run
from safeckpt.training.survey import Survey

logger = logging.getLogger("safeckpt")

_OWN = "accelerator"
# Many scripts call save_state on the main process alone. This is how long that waits for another to call it too.
_PATIENCE_SECONDS = 20.0


class States:
    def __init__(self, accelerator: Any, team: Team, *, background: bool, progress: bool | None) -> None:
        self._accelerator = accelerator
        self._team = team
        self._background = background
        self._progress = progress
        self.loaders = Loaders(accelerator)
        self._run: Run | None = None
        self._masks: list[Any] | None = None
        self._went_back_to: int | None = None
        self._calls: collections.Counter[str] = collections.Counter()
        self._saves_alone = False
        self._mentioned_gradients = False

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
        finally:
            self.loaders.stop()
            self._team.close()

    def _automatic_folder(self) -> RunFolder:
        project = os.path.abspath(self._accelerator.project_dir)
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
            settings.iteration = max(self._team.ranks.exchange("save_state()", settings.iteration))
            folder, step = self._automatic_folder(), settings.iteration
            path, limit = os.path.join(settings.project_dir, "checkpoints", f"checkpoint_{step}"), settings.total_limit
        elif output_dir is None:
            raise ValueError("Pass save_state a folder, or set automatic_checkpoint_naming in a ProjectConfiguration.")
        else:
            folder, path, limit = SingleFolder(root_path(output_dir)), output_dir, None
            step = int(number[0]) if (number := re.search(r"\d+$", folder.root)) else 0
        if (team := self._team_for(os.path.normpath(path))) is not None:
            if isinstance(folder, RunFolder) and self._went_back_to is None:
                team.ranks.on_first("save_state()", lambda: _refuse_taken(folder, step))
            self._save(Run(folder, team, self._progress), step, Retention(None if limit is None else max(1, limit)))
        settings.iteration += 1
        return Path(path)

    def _team_for(self, path: str) -> Team | None:
        """None for a rank that comes after rank 0 has given up waiting."""
        team = self._team
        if (
            team.ranks.count == 1
            or team.each_node
            or self._accelerator.project_configuration.automatic_checkpoint_naming
        ):
            return team
        self._calls[path] += 1
        patience = 0 if self._saves_alone else min(_PATIENCE_SECONDS, team.timeout.total_seconds())
        if team.ranks.others_come(f"{path} {self._calls[path]}", patience):
            self._saves_alone = False
            return team
        if team.ranks.rank or not self._saves_alone:
            logger.warning(
                "Only the main process called save_state in time, so %s lacks the other ranks' random state, and a "
                "resume will not be exact. Call it on every process.",
                path,
            )
        self._saves_alone = True
        return None if team.ranks.rank else team.of_this_rank()

    def _save(self, run: Run, step: int, retention: Retention) -> None:
        accelerator, models = self._accelerator, registries.numbered(MODEL, registries.models(self._accelerator))
        run.went_back_to, self._run = self._went_back_to, run
        if self._masks is None:
            self._masks = Survey(models).masks()
        if accelerator.step % accelerator.gradient_accumulation_steps and not self._mentioned_gradients:
            self._mentioned_gradients = True
            logger.warning("Accumulated gradients are not saved. Call save_state only if accelerator.sync_gradients.")
        try:
            with run.staged(step) as staged:
                self._went_back_to = None
                weights = self._after_hooks(run, models, staged)
                state = weights | registries.all_but_models_and_loaders(accelerator) | self.loaders.by_entry()
                state[_OWN] = {"step": accelerator.step}
                is_taken = run.ranks.on_first("save_state()", lambda: holds_weights(staged))
                parcel = Parcel(
                    state, self._masks, _wrapped(models.values()), SECOND_PLACE if is_taken else "", with_base=True
                )
                run.commit(parcel, retention, {}, in_background=self._background)
        finally:
            if not run.is_saving:
                self.wait()
        run.release()  # once the save in flight has ended

    def _after_hooks(self, run: Run, models: Mapping[str, Any], staged: str) -> dict[str, Any]:
        """The models, or what the user's hooks have made of their weights."""
        if not (hooks := registries.save_hooks(self._accelerator)):
            return dict(models)
        given = [model.state_dict() for model in models.values()]
        weights, originals = list(given), [dict(state) for state in given]

        def live_or_changed(state: Any) -> Any:
            for model, mine, original in zip(models.values(), given, originals, strict=True):
                if state is mine and list(state) == list(original) and all(state[k] is v for k, v in original.items()):
                    return model
            return state

        def call_hooks() -> int:
            for hook in hooks:
                hook(list(models.values()), weights, staged)
            return len(weights)

        # Hooks often act on the main process only, whose weights are the ones that count.
        counts = run.ranks.together("save_state()", call_hooks)
        kept = [live_or_changed(state) for state in weights]
        if len(set(counts)) > 1 or len(set(map(str, run.ranks.exchange("save_state()", _shape_of(kept))))) > 1:
            kept = kept if run.ranks.leads else [AS_THE_FIRST] * counts[0]
        return registries.numbered(MODEL, kept)

    def load(self, input_dir: Any, *, strict: bool) -> None:
        self.wait()
        accelerator, team = self._accelerator, self._team_to_load(input_dir)
        path = self._choose(input_dir, team)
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
                hook(left, path)

        team.ranks.together("load_state()", call_hooks)
        was_hooked = len(left) < len(models)
        state |= registries.numbered(MODEL, left)
        unused = [key for key in entries if key not in state and _is_training_state(key, was_hooked)]
        if unused and not models:
            raise MismatchError(f"{path} holds {some_of(unused)}, and no model is prepared. Call prepare() first.")
        followers = self.loaders.by_entry()
        saved_loaders = [key for key in entries if key.startswith(STEM)]
        # Loaders are told apart only by their order, which in another script, as for evaluation, means nothing.
        if unused or (saved_loaders and len(saved_loaders) > len(followers)):
            unused, followers = unused + saved_loaders, {}
        if unused and team.ranks.rank == 0:
            logger.warning("%s: %s have no counterpart here, and are not restored.", path, some_of(unused))
        for key, follower in followers.items():
            if key in entries:
                state[key] = follower
            elif (own := key.replace(STEM, "dl_state_dict")) in entries:
                state[own] = None
        state |= {_OWN: None} if _OWN in entries else {}
        # After a hook has taken some, the numbers of the rest no longer say which model is which.
        beside = _wrapped(models) if not left or len(left) == len(models) else {}
        load = Load(path, state, team.ranks, beside=beside, strict=strict).insist(self._progress)
        for key, follower in followers.items():
            if (own_state := state.get(key.replace(STEM, "dl_state_dict"))) is not None:
                follower.loader.load_state_dict(own_state)
        accelerator.step = (state.get(_OWN) or load.stock_random_state).get("step", accelerator.step)
        self.loaders.watch_for_skipping()
        load.ready_for_training()
        load.restore_random_state()

    def _team_to_load(self, input_dir: Any) -> Team:
        """Scripts often load their best checkpoint on the main process alone, to export it."""
        team = self._team
        if team.ranks.count == 1 or team.each_node or input_dir is None:
            return team
        self._calls[call := f"load {os.path.normpath(input_dir)}"] += 1
        patience = min(3 * _PATIENCE_SECONDS, team.timeout.total_seconds())
        if team.ranks.others_come(f"{call} {self._calls[call]}", patience):
            return team
        if team.ranks.rank:
            raise CheckpointError(
                f"Rank 0 waited {patience:g} seconds for another rank, and has loaded {input_dir} alone. Call "
                "accelerator.wait_for_everyone() before load_state."
            )
        return team.of_this_rank()

    def _choose(self, input_dir: Any, team: Team) -> str:
        settings = self._accelerator.project_configuration
        if input_dir is not None:
            if not os.path.isdir(name := root_path(input_dir)):
                raise ValueError(f"Tried to find {name} but folder does not exist")
            path = choosing.admit(name, team)
        elif not settings.automatic_checkpoint_naming:
            raise ValueError("No input_dir provided and automatic checkpoint naming is disabled.")
        elif found := choosing.newest_for_all(self._automatic_folder(), self._team, self._progress):
            self._went_back_to, path = found
        else:
            raise FileNotFoundError(
                f"{self._automatic_folder().root} holds no checkpoint. To load only if there is one, ask "
                "safeckpt.latest first."
            )
        if settings.automatic_checkpoint_naming:
            self._count_on(path, team)
        return path

    def _count_on(self, path: str, team: Team) -> None:
        folder, settings = self._automatic_folder(), self._accelerator.project_configuration
        held = folder.checkpoints() if os.path.isdir(folder.root) else {}
        is_own = any(os.path.realpath(place) == os.path.realpath(path) for place in held.values())
        newest = max(team.ranks.exchange("load_state()", max(held) if is_own else -1))
        settings.iteration = max(settings.iteration, newest + 1)


def _is_training_state(key: str, was_hooked: bool) -> bool:
    return key.startswith(("optimizer", "scheduler", "scaler")) or (key.startswith(MODEL) and not was_hooked)


def _wrapped(models: Iterable[Any]) -> dict[str, Any]:
    return registries.numbered(MODEL, map(wrapper_of, models))


def _shape_of(weights: list[Any]) -> list[int]:
    return [len(state) if isinstance(state, Mapping) else -1 for state in weights]


def _refuse_taken(folder: RunFolder, step: int) -> None:
    if os.path.isdir(folder.root) and (
        later := [path for other, path in folder.checkpoints().items() if other >= step]
    ):
        raise ValueError(
            f"Checkpoint directory {later[0]} already exists. Call load_state() to go on from there, or choose "
            "another project_dir."
        )

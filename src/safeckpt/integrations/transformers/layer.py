"""The Trainer's methods that safeckpt takes over, and the check that they are what it expects.

The layer goes right above `Trainer`, below any subclass. So a user's overrides still run, and their `super()`
calls arrive here.
"""

import contextlib
import functools
import os
from collections.abc import Iterator
from typing import Any

import transformers.trainer
from transformers import Trainer
from transformers.utils.import_utils import is_sagemaker_mp_enabled, is_torch_xla_available

from safeckpt.integrations.needs import UnsupportedSetupError, check_fit
from safeckpt.integrations.transformers import exporting, sharding
from safeckpt.integrations.transformers.checkpointing import Checkpointing
from safeckpt.integrations.transformers.choosing import FallBack
from safeckpt.integrations.transformers.settings import Settings
from safeckpt.layouts.detect import detect

_Stock: Any = Trainer

_AFTER_RESUME = ("trial", "ignore_keys_for_eval")

METHODS = {
    "train": "resume_from_checkpoint trial ignore_keys_for_eval",
    "save_model": "output_dir _internal_call",
    "get_batch_samples": "epoch_iterator num_batches device",
    "get_eval_dataloader": "eval_dataset",
    "log": "logs",
    "store_flos": "",
    "_determine_best_metric": "metrics trial",
    "_get_output_dir": "trial",
    "_inner_training_loop": "batch_size args resume_from_checkpoint",
    "_load_best_model": "",
    "_load_from_checkpoint": "resume_from_checkpoint model",
    "_load_optimizer_and_scheduler": "checkpoint",
    "_load_rng_state": "checkpoint",
    "_load_scaler": "checkpoint",
    "_maybe_log_save_evaluate": "tr_loss grad_norm model trial epoch ignore_keys_for_eval start_time learning_rate",
    "_push_from_checkpoint": "checkpoint_folder",
    "_save": "output_dir state_dict",
    "_save_checkpoint": "model trial",
    "_save_optimizer_and_scheduler": "output_dir",
    "_save_rng_state": "output_dir",
    "_save_scaler": "output_dir",
}


class Layer(_Stock):  # type: ignore[misc]
    _safeckpt_settings: Settings
    _safeckpt_at_work: Checkpointing | None = None
    control: Any

    @property
    def _safeckpt(self) -> Checkpointing:
        """Outside `train()`, nothing of ours refers to the Trainer, so it is freed as soon as it is dropped."""
        return self._safeckpt_at_work or Checkpointing(self, self._safeckpt_settings)

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        _refuse_unsupported(self)
        trial, ignore_keys = (
            kwargs.get(name, given) for name, given in zip(_AFTER_RESUME, (*args, None, None), strict=False)
        )
        end_epoch = functools.partial(self._end_epoch_again, trial=trial, ignore_keys=ignore_keys)
        self._safeckpt_at_work = ours = Checkpointing(self, self._safeckpt_settings)
        try:
            with (
                ours.training(lambda: self._get_output_dir(trial), end_epoch),
                _hearing(self.callback_handler, ours),
                sharding.deepspeed_loading_through(self, self._load_from_checkpoint),
            ):
                path = ours.checkpoint_to_resume(
                    resume_from_checkpoint, is_trial=trial is not None, can_start_over=self._can_start_over()
                )
                return super().train(path, *args, **kwargs)
        finally:
            self._safeckpt_at_work = None

    def _can_start_over(self) -> bool:
        """An engine cannot be set up twice, and only transformers 5 has a method for that step alone."""
        if self._overrides("_inner_training_loop", "_load_from_checkpoint"):
            return False
        keeps_engine = sharding.HAS_OWN_SET_UP and not self._overrides("_prepare_for_training")
        return not sharding.has_engine(self) or (keeps_engine and not self.args.auto_find_batch_size)

    def _inner_training_loop(
        self, batch_size: Any = None, args: Any = None, resume_from_checkpoint: Any = None, *rest: Any, **kwargs: Any
    ) -> Any:
        choice = self._safeckpt.choice
        while choice is not None and choice.path is not None:
            with contextlib.suppress(FallBack), sharding.keeping(self.accelerator, self._safeckpt.prepared):
                if (older := choice.fall_back()) and not sharding.loads_late(self):
                    self._safeckpt_load(older, self.model, to_train=True)
                return super()._inner_training_loop(batch_size, args, choice.path, *rest, **kwargs)
        return super()._inner_training_loop(batch_size, args, resume_from_checkpoint, *rest, **kwargs)

    def _prepare_for_training(self, max_steps: int, train_dataloader: Any, resume_from_checkpoint: Any) -> Any:
        ours, path = self._safeckpt, resume_from_checkpoint
        if path is None or ours.choice is None or not ours.choice.is_open or not sharding.has_engine(self):
            return super()._prepare_for_training(max_steps, train_dataloader, path)
        ours.prepared = ours.prepared or super()._prepare_for_training(max_steps, train_dataloader, None)
        if sharding.loads_late(self):
            self._safeckpt_load(path, self.model if self.is_deepspeed_enabled else self.model_wrapped, to_train=True)
        self._load_optimizer_and_scheduler(path)
        self._load_scaler(path)
        return ours.prepared

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Its class has no name by which pickle could find it."""
        return _new_layered, (self._safeckpt_class,), vars(self) | {"_safeckpt_at_work": None}

    def _save_checkpoint(self, model: Any, trial: Any, *_: Any, **__: Any) -> None:
        if self.hp_search_backend is None and trial is None:
            self.store_flos()
        outer, self._safeckpt_at_work = self._safeckpt_at_work, self._safeckpt
        try:
            path = self._safeckpt.save(self._get_output_dir(trial), self._let_subclasses_save)
        finally:
            self._safeckpt_at_work = outer
        if self.args.push_to_hub:
            self._safeckpt.wait()
            self._push_from_checkpoint(path)

    def _let_subclasses_save(self, folder: str) -> None:
        self.save_model(folder, _internal_call=True)
        if not self.args.save_only_model:
            self._save_optimizer_and_scheduler(folder)
            self._save_scaler(folder)
            self._save_rng_state(folder)

    def save_model(self, output_dir: Any = None, _internal_call: bool = False, *args: Any, **kwargs: Any) -> None:
        if not sharding.has_engine(self):
            super().save_model(output_dir, _internal_call, *args, **kwargs)
            return
        folder = os.fspath(self.args.output_dir if output_dir is None else output_dir)
        is_staging = self._safeckpt.staging_at(folder) is not None
        # Code of a subclass or of the model expects whole weights. Ours takes them a window at a time.
        wants_whole = self._overrides("save_model") if is_staging else exporting.has_own_format(self)
        state = None
        if sharding.has_sharded_weights(self) and (wants_whole or self._overrides("_save")):
            state = sharding.weights_on_first_rank(self, self._safeckpt_settings.options.timeout)
        if self.args.should_save or sharding.ALL_RANKS_SAVE or (state is None and not self._overrides("_save")):
            self._save(folder, state_dict=state)
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def _save(self, output_dir: Any = None, state_dict: Any = None, *_: Any, **__: Any) -> None:
        folder = os.fspath(self.args.output_dir if output_dir is None else output_dir)
        is_sharded = state_dict is None and sharding.has_sharded_weights(self)
        if (staging := self._safeckpt.staging_at(folder)) is None:
            if self.args.should_save or is_sharded:
                exporting.save_model(self, folder, state_dict, self._safeckpt_settings.options.timeout)
        elif self.args.should_save:
            staging.add_model(state_dict, will_be_looked_at=not is_sharded and self._overrides("save_model", "_save"))

    def _overrides(self, *names: str) -> bool:
        return any(getattr(type(self), name) is not getattr(Layer, name) or name in vars(self) for name in names)

    def _save_optimizer_and_scheduler(self, output_dir: str, *args: Any, **kwargs: Any) -> None:
        if self._safeckpt.staging_at(output_dir) is None:
            super()._save_optimizer_and_scheduler(output_dir, *args, **kwargs)

    def _save_scaler(self, output_dir: str, *args: Any, **kwargs: Any) -> None:
        if self._safeckpt.staging_at(output_dir) is None:
            super()._save_scaler(output_dir, *args, **kwargs)

    def _save_rng_state(self, output_dir: str, *args: Any, **kwargs: Any) -> None:
        if self._safeckpt.staging_at(output_dir) is None:
            super()._save_rng_state(output_dir, *args, **kwargs)

    def _push_from_checkpoint(self, checkpoint_folder: str, *_: Any, **__: Any) -> None:
        exporting.push_checkpoint(self, checkpoint_folder)

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        trial = kwargs["trial"] if "trial" in kwargs else args[3]
        if self.args.save_strategy != "no" and not self._overrides("_save_checkpoint"):
            self._safeckpt.preflight()
        if not self._safeckpt.has_stopped:
            self._safeckpt.around_decisions(
                functools.partial(super()._maybe_log_save_evaluate, *args, **kwargs),
                save=lambda: self._save_checkpoint(self.model_wrapped, trial),
            )

    def _end_epoch_again(self, epoch: int, trial: Any = None, ignore_keys: Any = None) -> None:
        self.control.should_log = self.control.should_evaluate = self.control.should_save = False
        self.control = self.callback_handler.on_epoch_end(self.args, self.state, self.control)
        self._maybe_log_save_evaluate(None, None, self.model_wrapped, trial, epoch, ignore_keys, None)

    def _determine_best_metric(self, metrics: Any, trial: Any, *args: Any, **kwargs: Any) -> Any:
        is_best = super()._determine_best_metric(metrics, trial, *args, **kwargs)
        if is_best and self.args.save_strategy == "best":  # which transformers 4 forgets
            self.state.best_global_step = self.state.global_step
        return is_best

    def log(self, logs: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        if "train_runtime" in logs:  # the last word before the Trainer clears up its checkpoints
            self._safeckpt.before_clearing_up()
        super().log(logs, *args, **kwargs)

    def _load_from_checkpoint(self, resume_from_checkpoint: Any, model: Any = None, *_: Any, **__: Any) -> None:
        with contextlib.suppress(FallBack):  # which comes in `_inner_training_loop`
            path = os.fspath(resume_from_checkpoint)
            self._safeckpt_load(path, self.model if model is None else model, to_train=True)

    def _load_best_model(self, *_: Any, **__: Any) -> None:
        self._safeckpt.wait()
        self._safeckpt_load(self.state.best_model_checkpoint, self.model, to_train=False)

    def _safeckpt_load(self, path: str, model: Any, *, to_train: bool) -> None:
        self._safeckpt.load_model(path, model, to_train=to_train)

    def _load_optimizer_and_scheduler(self, checkpoint: Any, *_: Any, **__: Any) -> None:
        if checkpoint is not None:
            self._safeckpt.load_rest(os.fspath(checkpoint))

    def _load_scaler(self, checkpoint: Any, *_: Any, **__: Any) -> None:
        """It comes with the optimizer."""

    def _load_rng_state(self, checkpoint: Any, *_: Any, **__: Any) -> None:
        if checkpoint is not None and not self._safeckpt.has_stopped:
            self._safeckpt.position.check_was_restored()
            self._safeckpt.position.restore_random_state()

    def get_batch_samples(self, epoch_iterator: Any, *args: Any, **kwargs: Any) -> Any:
        ours = self._safeckpt
        batches = iter(()) if ours.has_stopped else ours.position.batches_for(epoch_iterator)
        samples = super().get_batch_samples(batches, *args, **kwargs)
        ours.diagnosing.note(samples[0])
        return samples

    def get_eval_dataloader(self, *args: Any, **kwargs: Any) -> Any:
        loader = super().get_eval_dataloader(*args, **kwargs)
        self._safeckpt.position.note_eval_loaders(vars(self).get("_eval_dataloaders", {}))
        return loader


@contextlib.contextmanager
def _hearing(handler: Any, checkpointing: Checkpointing) -> Iterator[None]:
    """Hear of these events before any callback, in whatever order the callbacks are."""
    events = {
        "on_train_begin": checkpointing.begin_training,
        "on_epoch_begin": checkpointing.begin_epoch,
        "on_epoch_end": checkpointing.end_epoch,
        "on_train_end": checkpointing.end_training,
    }

    def relay(event: str, args: Any, state: Any, control: Any, **kwargs: Any) -> Any:
        events[event]()
        return getattr(type(handler), event)(handler, args, state, checkpointing.trainer.control, **kwargs)

    vars(handler).update({event: functools.partial(relay, event) for event in events})
    try:
        yield
    finally:
        for event in events:
            vars(handler).pop(event, None)


def _refuse_unsupported(trainer: Any) -> None:
    engines = {"XLA": is_torch_xla_available(), "SageMaker's model parallelism": is_sagemaker_mp_enabled()}
    for name in (name for name, in_use in engines.items() if in_use):
        raise UnsupportedSetupError(
            f"The SafeCheckpointCallback cannot save a run under {name}. Leave the callback out."
        )


@functools.cache
def _layered(cls: type) -> type:
    namespace = {"__module__": cls.__module__, "__qualname__": cls.__qualname__, "__doc__": cls.__doc__}
    layer = next((_above_embeddings(base) for base in reversed(cls.__mro__) if _saves_embeddings(base)), Layer)
    bases = (layer,) if issubclass(layer, cls) else (cls, layer)
    return type(cls)(cls.__name__, bases, namespace | {"_safeckpt_class": cls})


def _new_layered(cls: type) -> Any:
    return object.__new__(_layered(cls))


def _saves_embeddings(cls: type) -> bool:
    return cls.__module__.startswith("sentence_transformers.") and "_save" in vars(cls)


def _above_embeddings(base: type) -> type:
    """sentence-transformers overrides these only to get its own layout, which ours has too."""

    def load_best_model(trainer: Any, *_: Any, **__: Any) -> None:  # its own would only log a failure
        Layer._load_best_model(trainer)
        trainer.model.model_card_data.set_best_model_step(trainer.state.best_global_step)

    def load(trainer: Any, path: str, model: Any, *, to_train: bool) -> None:
        if detect(path).has_manifest:
            Layer._safeckpt_load(trainer, path, model, to_train=to_train)
        else:  # only the library knows which module each of its own files belongs to
            vars(base)["_load_from_checkpoint"](trainer, path)

    ours = {name: vars(Layer)[name] for name in ("_save", "_load_from_checkpoint", "_push_from_checkpoint")}
    return type(base)(
        base.__name__, (base, Layer), ours | {"_load_best_model": load_best_model, "_safeckpt_load": load}
    )


def install(trainer: Any, settings: Settings) -> None:
    check_fit(Trainer, METHODS, "", "transformers", "4.57 or 5.27")
    check_fit(
        transformers.trainer, {sharding.LOADER: "deepspeed_engine checkpoint_path"}, "", "transformers", "4.57 or 5.27"
    )
    if sharding.HAS_OWN_SET_UP:
        set_up = {"_prepare_for_training": "max_steps train_dataloader resume_from_checkpoint"}
        check_fit(Trainer, set_up, "", "transformers", "4.57 or 5.27")
    _refuse_unsupported(trainer)
    if not isinstance(trainer, Layer):
        cls: Any = type(trainer)
        trainer.__class__ = _layered(cls)
    trainer._safeckpt_settings = settings.over(vars(trainer).get("_safeckpt_installed"))
    trainer._safeckpt.fetch_from_mirror()

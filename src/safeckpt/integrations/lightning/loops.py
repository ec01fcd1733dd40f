"""Going on with Lightning's loops from the very point of a save. Their private names are here.

Lightning's own restart leaves out what was still to come of a batch or an epoch, such as a validation. So its counters
are put back as they were, and that rest is run.
"""

import contextlib
import copy
import functools
import importlib
import types
from collections.abc import Callable
from typing import Any

from torch import Tensor

from safeckpt.core.rng import GlobalRandomState
from safeckpt.distributed.buckets import bucket_orders, restore_buckets
from safeckpt.integrations.lightning.data import Data
from safeckpt.integrations.lightning.metrics import Metrics
from safeckpt.integrations.lightning.packages import is_a
from safeckpt.integrations.needs import callers, check_fit
from safeckpt.runtime.log import logger

# How far the latest batch or epoch had got. These are stored in checkpoints.
_IN_BATCH, _TRAINED, _VALIDATED, _BATCH_DONE = "in batch", "trained", "validated", "batch done"
_EPOCH_ENDING, _EPOCH_DONE = "epoch ending", "epoch done"


def _package(trainer: Any) -> str:
    return str(type(trainer.fit_loop).__module__.partition(".loops")[0])


def check(trainer: Any) -> None:
    fit, epoch, library = trainer.fit_loop, trainer.fit_loop.epoch_loop, _package(trainer).partition(".")[0]
    needs: list[tuple[Any, dict[str, str], str]] = [
        (
            fit,
            dict.fromkeys(("on_run_start", "on_advance_end", "on_iteration_done", "_load_combined_loader_states"), ""),
            "_restart_stage _combined_loader _data_fetcher _last_train_dl_reload_epoch _combined_loader_states_to_load",
        ),
        (
            epoch,
            {"reset": "", "on_run_start": "data_fetcher", "on_advance_end": "data_fetcher", "_on_before_fetch": ""}
            | {"update_lr_schedulers": "interval update_plateau_schedulers", "_should_accumulate": ""},
            "_batches_that_stepped _results _num_ready_batches_reached",
        ),
        (trainer._checkpoint_connector, {"resume_start": "checkpoint_path"}, "_loaded_checkpoint dump_checkpoint"),
        (trainer, {"_run_sanity_check": ""}, ""),
        (trainer._logger_connector, {}, "_callback_metrics"),
    ]
    for thing, methods, attributes in needs:
        check_fit(thing, methods, attributes, library, "2.5 or 2.6")


class _Around:
    def __init__(self, ours: Callable[..., Any], stock: Any) -> None:
        self._ours, self._stock = ours, stock

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._ours(self._stock, *args, **kwargs)

    def __reduce__(self) -> Any:
        """A copy of the owner gets the plain method."""
        if isinstance(self._stock, types.MethodType):
            return functools.partial, (self._stock.__func__, self._stock.__self__)
        return functools.partial, (self._stock,)


def _around(held: contextlib.ExitStack, owner: Any, name: str, ours: Callable[..., Any]) -> None:
    """Until `held` is closed, `ours` is called with the method and its arguments."""
    if name in vars(owner):
        held.callback(vars(owner).__setitem__, name, vars(owner)[name])
    else:
        held.callback(vars(owner).pop, name, None)
    vars(owner)[name] = _Around(ours, getattr(owner, name))


def when_given_no_checkpoint(trainer: Any, held: contextlib.ExitStack, choose: Callable[..., None]) -> None:
    connector = trainer._checkpoint_connector

    def resume_start(stock: Callable[..., None], checkpoint_path: Any = None, *args: Any, **kwargs: Any) -> None:
        def start_from(path: Any) -> Any:
            connector._loaded_checkpoint = {}
            stock(path, *args, **kwargs)
            return connector._loaded_checkpoint

        start_from(checkpoint_path) if checkpoint_path else choose(start_from)

    _around(held, connector, "resume_start", resume_start)


class Loops:
    def __init__(self, trainer: Any, held: contextlib.ExitStack) -> None:
        self._trainer, self._fit, self._epoch = trainer, trainer.fit_loop, trainer.fit_loop.epoch_loop
        self._data, self._metrics = Data(self._fit), Metrics(trainer)
        self._has_begun = False
        self._saved: dict[str, Any] | None = None
        """From the load until training has gone on."""
        self._gradients: dict[str, Tensor] = {}
        self._last: dict[str, Any] | None = None
        """Where training stood when it stopped, which what Lightning does afterwards must not change."""
        self._batch_end: tuple[Any, ...] | None = None
        self._once = contextlib.ExitStack()
        held.callback(self._data.stop)
        held.callback(self._once.close)
        _around(held, trainer, "_run_sanity_check", lambda stock: None if self._saved else stock())
        _around(held, self._fit, "_load_combined_loader_states", self._follow_loaders)
        _around(held, self._fit, "on_run_start", self._start_training)
        _around(held, self._fit, "on_advance_end", self._end_epoch)
        _around(held, self._fit, "on_run_end", self._end_training)
        _around(held, self._epoch, "reset", lambda stock: None if self._saved else stock())
        _around(held, self._epoch, "on_run_start", self._start_epoch)
        _around(held, self._epoch, "on_advance_end", self._end_batch)
        _around(held, self._epoch, "_on_before_fetch", self._before_fetch)
        _around(held, trainer._checkpoint_connector, "dump_checkpoint", self._dump)

    # Saving

    def _phase(self) -> str:
        epochs, batches = self._fit.epoch_progress.total, self._epoch.batch_progress.total
        if epochs.processed == epochs.started:
            return _EPOCH_DONE if epochs.completed == epochs.processed else _EPOCH_ENDING
        if batches.ready != batches.processed:
            return _IN_BATCH
        if batches.completed != batches.processed:
            return _TRAINED
        checks = self._epoch.val_loop.batch_progress
        if self._trainer.validating:
            return _VALIDATED if checks.is_last_batch and checks.current.completed == checks.current.ready else _TRAINED
        return _BATCH_DONE

    def state(self, phase: str | None = None) -> dict[str, Any] | None:
        """This rank's. None before training has begun."""
        if self._last is not None or self._saved is not None or not self._has_begun or self._fit._data_fetcher is None:
            return self._last or self._saved
        phase, trainer = phase or self._phase(), self._trainer
        within_epoch = phase not in (_EPOCH_ENDING, _EPOCH_DONE)
        progress = self._fit.state_dict()
        progress["state_dict"].pop("combined_loader", None)
        return {
            "phase": phase,
            "progress": progress,
            "random": GlobalRandomState().state_dict(),
            "data": self._data.state(within_epoch=within_epoch),
            "metrics": self._metrics.state(within_epoch=within_epoch),
            "is_accumulating": within_epoch and self._is_accumulating(),
            "buckets": bucket_orders([("", trainer.strategy.model)]),
            "saved_at": {each.state_key: self._last_saved_by(each) for each in self._savers()},
        }

    def _savers(self) -> list[Any]:
        return [each for each in self._trainer.callbacks if hasattr(each, "_last_global_step_saved")]

    def _last_saved_by(self, saver: Any) -> int:
        is_saving = any(each is saver for each in callers())
        return int(self._trainer.global_step if is_saving else saver._last_global_step_saved)

    def _is_accumulating(self) -> bool:
        is_automatic = self._trainer.lightning_module.automatic_optimization
        return bool(is_automatic and self._epoch.batch_progress.current.ready and self._epoch._should_accumulate())

    def gradients(self) -> dict[str, Tensor] | None:
        """Those of a step that is half accumulated. With manual optimization, any may be."""
        module, state = self._trainer.lightning_module, self._last or self._saved
        if state is None:
            is_accumulating = self._phase() not in (_EPOCH_ENDING, _EPOCH_DONE) and self._is_accumulating()
        else:
            is_accumulating = state["is_accumulating"]
        if module.automatic_optimization and not is_accumulating:
            return None
        return self._gradients or {name: each.grad for name, each in module.named_parameters() if each.grad is not None}

    def keep_last_state(self) -> None:
        """For a save after an exception. DDP's buckets are not asked for, since that is collective."""
        if self._trainer.world_size <= 2:
            self._last = self.state()
        self._has_begun = False

    def note_batch_end(self, arguments: tuple[Any, ...]) -> None:
        self._batch_end = arguments

    def _dump(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """A ModelCheckpoint saves before the module's `on_train_batch_end`, which may update an EMA. Run it now."""
        arguments, self._batch_end, module = self._batch_end, None, self._trainer.lightning_module
        is_own = not _is_lightnings(type(module).on_train_batch_end)
        if arguments and is_own and self._phase() == _TRAINED and any(is_a(each, "Checkpoint") for each in callers()):
            call = importlib.import_module(f"{_package(self._trainer)}.trainer.call")
            call._call_lightning_module_hook(self._trainer, "on_train_batch_end", *arguments)
            _around(self._once, module, "on_train_batch_end", lambda *_, **__: self._once.close())
        return stock(*args, **kwargs)

    def _before_fetch(self, stock: Callable[[], None]) -> None:
        self._data.note_fetch()
        stock()

    def _end_batch(self, stock: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        self._batch_end, self._last = None, None
        self._metrics.merge()
        is_within = not self._epoch._num_ready_batches_reached()
        stopping = (
            self.state(_TRAINED) if is_within and self._trainer.should_stop else None
        )  # which validates once more
        self._last = stopping if self._fit._can_stop_early else None
        stock(*args, **kwargs)
        if is_within and self._last is None and self._epoch.done:
            self._last = self.state(_BATCH_DONE)

    def _end_epoch(self, stock: Callable[[], None]) -> None:
        self._metrics.end_epoch()
        try:
            stock()
        finally:
            self._once.close()

    def _end_training(self, stock: Callable[[], None]) -> None:
        self._last = self.state()
        stock()

    # Resuming

    def prepare(
        self, checkpoint: dict[str, Any], own: dict[str, Any] | None, gradients: dict[str, Tensor] | None
    ) -> None:
        """Before Lightning restores its loops from `checkpoint`. Without `own`, it resumes in its own way."""
        self._saved, self._gradients, self._last = own, gradients or {}, None
        if own is None or "fit_loop" not in checkpoint.get("loops", {}):
            self._saved = None
            return
        theirs = checkpoint["loops"]["fit_loop"]
        if _counts(theirs) != _counts(own["progress"]):  # a hook or the user has edited them
            self._saved = None
            return
        # Lightning counts an epoch that was stopped midway as done.
        theirs["epoch_progress"] = copy.deepcopy(own["progress"]["epoch_progress"])

    def _follow_loaders(self, stock: Callable[[], None]) -> None:
        self._data.follow()
        if self._saved is not None and not self._data.fits(self._saved["data"]):
            logger.warning("The resume is not exact: the training loaders are not those of the checkpoint.")
            self._saved = None
        if self._saved is not None:
            self._fit._combined_loader_states_to_load = []  # which are only rank 0's
        stock()
        self._data.note_start()

    def _start_training(self, stock: Callable[[], None]) -> None:
        self._has_begun, self._last = True, None
        stock()
        if (saved := self._saved) is None:
            return
        fit, trainer, phase = self._fit, self._trainer, saved["phase"]
        fit.load_state_dict(copy.deepcopy(saved["progress"]))
        for loop in (fit, self._epoch, self._epoch.val_loop):
            loop.on_iteration_done()
        within_epoch = phase not in (_EPOCH_ENDING, _EPOCH_DONE)
        self._data.restore(saved["data"], within_epoch=within_epoch)
        self._metrics.restore(saved["metrics"])
        restore_buckets([("", trainer.strategy.model)], saved["buckets"])
        trainer.lightning_module.zero_grad()
        self._restore_gradients(saved["is_accumulating"])
        for each in self._savers():
            each._last_global_step_saved = saved["saved_at"].get(each.state_key, each._last_global_step_saved)
        if within_epoch:
            fit._restart_stage = importlib.import_module(type(fit).__module__).RestartStage.RESTARTED_MID_EPOCH
            return
        self._saved = None
        GlobalRandomState().load_state_dict(saved["random"])
        epochs = fit.epoch_progress
        epochs.total.ready, epochs.current.ready = epochs.total.started, epochs.current.started
        if phase == _EPOCH_ENDING:
            if self._epoch._num_ready_batches_reached():
                self._epoch.update_lr_schedulers("epoch", update_plateau_schedulers=True)
            epochs.increment_completed()

    def _start_epoch(self, stock: Callable[..., None], data_fetcher: Any) -> None:
        if (saved := self._saved) is None:
            if self._trainer.current_epoch:
                self._data.note_start()
            stock(data_fetcher)
            return
        trainer, loop, progress, phase = self._trainer, self._epoch, self._epoch.batch_progress, saved["phase"]
        for each in (each for each in trainer.callbacks if is_a(each, "GradientAccumulationScheduler")):
            each.on_train_epoch_start(trainer, trainer.lightning_module)
        if phase == _IN_BATCH:
            logger.warning(
                "The resume is not exact: the checkpoint was saved in the middle of a batch, which is left out."
            )
            for counts in (progress.total, progress.current):
                counts.started = counts.processed = counts.ready
        self._data.go_on(saved["data"], progress.current.ready)
        data_fetcher._start_profiler, data_fetcher._stop_profiler = loop._on_before_fetch, loop._on_after_fetch
        GlobalRandomState().load_state_dict(saved["random"])
        self._saved = None
        if loop._num_ready_batches_reached():
            _around(self._once, trainer.lightning_module, "on_train_epoch_end", _with_no_batches)
        if progress.total.completed < progress.total.processed:
            progress.increment_completed()
        if phase == _VALIDATED:
            loop.update_lr_schedulers("step", update_plateau_schedulers=True)
            loop._batches_that_stepped += not loop._should_accumulate()
        elif phase != _BATCH_DONE:
            loop.on_advance_end(data_fetcher)

    def _restore_gradients(self, were_accumulating: bool) -> None:
        gradients, self._gradients = self._gradients, {}
        if were_accumulating and not gradients and self._trainer.is_global_zero:
            logger.warning(
                "The resume is not exact: the checkpoint was saved between two batches of one step, and with several "
                "ranks their gradients are not saved. Save with every_n_train_steps."
            )
        for name, parameter in self._trainer.lightning_module.named_parameters():
            if name in gradients:
                parameter.grad = (
                    parameter.detach().clone().copy_(gradients[name])
                    if not gradients[name].is_sparse
                    else gradients[name].to(parameter.device)
                )


def _is_lightnings(method: Any) -> bool:
    return bool(getattr(method, "__qualname__", "").startswith("ModelHooks."))


def _counts(progress: dict[str, Any]) -> Any:
    keys = ("epoch_loop.automatic_optimization.optim_progress", "epoch_loop.manual_optimization.optim_step_progress")
    return [
        *(progress.get(key) for key in keys),
        progress["epoch_progress"]["total"]["started"],
        progress["epoch_progress"]["current"]["started"],
    ]


def _with_no_batches(hook: Callable[[], None]) -> None:
    """Lightning would not call this hook at all here. One that sums up a list of the epoch's outputs finds it empty."""
    try:
        hook()
    except (ArithmeticError, LookupError, RuntimeError, ValueError, TypeError, AttributeError) as error:
        if isinstance(error, RuntimeError) and type(error) is not RuntimeError:  # such as one of memory, or of a rank
            raise
        logger.warning(
            "on_train_epoch_end raised %r for the resumed epoch, which has no batch left, and is passed over. If it "
            "needs what earlier batches collected, save that in on_save_checkpoint.",
            error,
        )

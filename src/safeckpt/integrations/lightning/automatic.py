"""Every Lightning Trainer gets the plugin and the callback, under `install`."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch

from safeckpt.core.flatten import flatten
from safeckpt.errors import UnsupportedValueError
from safeckpt.integrations import hyperparameters, torch_functions
from safeckpt.integrations.automatic import or_left_alone
from safeckpt.integrations.lightning import loops
from safeckpt.integrations.lightning.callback import SafeCheckpointCallback
from safeckpt.integrations.lightning.packages import is_a
from safeckpt.integrations.lightning.plugin import SafeCheckpointIO
from safeckpt.integrations.needs import UnsupportedSetupError
from safeckpt.runtime.log import logger
from safeckpt.storage.locations import PathOrFile


class _FallingBack(SafeCheckpointIO):
    """As with `torch.save` under `install`, what needs a pickle gets one, and a pickle loads as it did."""

    def __init__(self, stock: Any, settings: Mapping[str, Any]) -> None:
        super().__init__(
            **{key: settings[key] for key in ("background", "progress", "storage_options") if key in settings}
        )
        self._stock, self._is_strict = stock, bool(settings.get("strict"))

    def check_early(self, checkpoint: dict[str, Any], *, writes_folders: bool) -> None:
        if self._is_strict or writes_folders:
            super().check_early(checkpoint, writes_folders=writes_folders)

    def _write(self, checkpoint: dict[str, Any], path: PathOrFile) -> None:
        try:
            flatten(hyperparameters.encoded(checkpoint), as_pickled=True)
        except UnsupportedValueError as refusal:
            write = functools.partial(torch.serialization.save, checkpoint)
            torch_functions.save_pickle(write, path, refusal, {"strict": self._is_strict})
        else:
            super()._write(checkpoint, path)

    def load_checkpoint(self, path: PathOrFile, *args: Any, **kwargs: Any) -> Any:
        self._settle()
        return self._stock.load_checkpoint(path, *args, **kwargs)  # which reads our files too


def build_trainer(
    stock: Callable[..., None], settings: Mapping[str, Any], _: str, trainer: Any, /, *args: Any, **kwargs: Any
) -> None:
    stock(trainer, *args, **kwargs)
    with or_left_alone(settings):
        loops.check(trainer)
        plugin = trainer.strategy.checkpoint_io
        if type(plugin).__name__ == "TorchCheckpointIO":
            trainer.strategy.checkpoint_io = _FallingBack(plugin, settings)
        elif not isinstance(plugin, SafeCheckpointIO):
            raise UnsupportedSetupError(f"This Trainer has a {type(plugin).__name__}. Leave that out for safeckpt's.")
        if (unserved := [name for name in ("mirror", "on_commit") if settings.get(name)]) and trainer.is_global_zero:
            logger.warning(
                "Lightning's checkpoints get no %s. To keep them in a store, make dirpath a URL.",
                " and no ".join(unserved),
            )
        if settings.get("incremental") and trainer.is_global_zero:
            logger.warning("Lightning's checkpoints are not incremental. Each is written in full.")
        callback = next((each for each in trainer.callbacks if isinstance(each, SafeCheckpointCallback)), None)
        if callback is None:
            before_saving = sum(not is_a(each, "Checkpoint") for each in trainer.callbacks)
            trainer.callbacks.insert(before_saving, callback := SafeCheckpointCallback())
        callback.add_installed(settings)

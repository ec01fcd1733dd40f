"""Every Trainer gets the callback, under `install`."""

from collections.abc import Callable, Mapping
from typing import Any

from safeckpt.integrations.automatic import or_left_alone, run_options
from safeckpt.integrations.transformers.callback import SafeCheckpointCallback
from safeckpt.integrations.transformers.settings import Settings


def build_trainer(
    stock: Callable[..., None], settings: Mapping[str, Any], _: str, trainer: Any, /, *args: Any, **kwargs: Any
) -> None:
    trainer._safeckpt_installed = Settings(
        run_options(settings), {}, settings.get("resume", False), settings.get("resumes_once", False)
    )
    stock(trainer, *args, **kwargs)
    if not any(isinstance(each, SafeCheckpointCallback) for each in trainer.callback_handler.callbacks):
        with or_left_alone(settings):
            SafeCheckpointCallback().attach(trainer)

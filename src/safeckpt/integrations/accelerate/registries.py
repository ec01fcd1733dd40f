"""What an Accelerator keeps track of, under the names that its own checkpoints use. Its private names are here."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from accelerate import Accelerator

from safeckpt.integrations.needs import UnsupportedSetupError, check_fit

METHODS = {
    "save_state": "output_dir safe_serialization",
    "load_state": "input_dir load_kwargs",
    "save_model": "model save_directory max_shard_size safe_serialization",
    "save": "obj f safe_serialization",
    "prepare": "",
    "backward": "loss",
    "prepare_data_loader": "data_loader",
    "skip_first_batches": "dataloader num_batches",
}
_ATTRIBUTES = (
    "_models _optimizers _schedulers _dataloaders _custom_objects _save_model_state_pre_hook "
    "_load_model_state_pre_hook scaler step project_configuration"
)
CUSTOM = "custom_checkpoint_"


def check(accelerator: Any) -> None:
    if not isinstance(accelerator, Accelerator):
        raise TypeError(f"attach takes an Accelerator, not a {type(accelerator).__name__}.")
    check_fit(Accelerator, METHODS, "", "accelerate", "1.10 to 1.16")
    check_fit(accelerator, {}, _ATTRIBUTES, "accelerate", "1.10 to 1.16")
    if (engine := accelerator.distributed_type.value) in ("MEGATRON_LM", "XLA"):
        raise UnsupportedSetupError(f"The SafeCheckpointPlugin cannot save a run under {engine}. Leave the plugin out.")


def has_engine(accelerator: Any) -> bool:
    """Whether Accelerate keeps the models from its hooks, and needs every process to save and to load."""
    return accelerator.distributed_type.value in ("DEEPSPEED", "FSDP")


def numbered(stem: str, things: Iterable[Any]) -> dict[str, Any]:
    return {f"{stem}_{number}" if number else stem: thing for number, thing in enumerate(things)}


def models(accelerator: Any) -> list[Any]:
    return list(accelerator._models)


def optimizers(accelerator: Any) -> list[Any]:
    return list(accelerator._optimizers)


def takes_hooks(optimizer: Any) -> bool:
    """A wrapper may be an Optimizer by its class alone."""
    return isinstance(optimizer, torch.optim.Optimizer) and hasattr(optimizer, "_optimizer_step_pre_hooks")


def custom_objects(accelerator: Any) -> list[Any]:
    return list(accelerator._custom_objects)


def loaders(accelerator: Any) -> list[Any]:
    return list(accelerator._dataloaders)


def save_hooks(accelerator: Any) -> list[Callable[..., None]]:
    return list(accelerator._save_model_state_pre_hook.values())


def load_hooks(accelerator: Any) -> list[Callable[..., None]]:
    return list(accelerator._load_model_state_pre_hook.values())


def all_but_models_and_loaders(accelerator: Any) -> dict[str, Any]:
    return {
        **numbered("optimizer", accelerator._optimizers),
        **numbered("scheduler", accelerator._schedulers),
        **({} if accelerator.scaler is None else {"scaler": accelerator.scaler}),
        **{f"{CUSTOM}{number}": thing for number, thing in enumerate(accelerator._custom_objects)},
    }

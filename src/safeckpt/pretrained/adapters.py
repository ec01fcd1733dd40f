"""PEFT's adapter files, whose keys leave out the adapter's name and the frozen base."""

from collections.abc import Mapping
from typing import Any, Literal

from torch import nn

from safeckpt.core import internals
from safeckpt.core.internals import libraries

_PREFIX = "base_model.model."


def has_adapters(model: nn.Module) -> bool:
    return internals.is_instance(model, *internals.PEFT_MODEL) or libraries.has_own_adapters(model)


def file_key(model: nn.Module, key: str) -> str:
    """Files are keyed as for a PeftModel, which has the base model below it."""
    return _PREFIX + key if libraries.has_own_adapters(model) else key


def adapter_state(
    model: Any, state: Mapping[str, Any], name: str, *, embeddings: Literal[False, "auto"] = "auto"
) -> dict[str, Any]:
    from peft import get_peft_model_state_dict

    adapter = get_peft_model_state_dict(model, dict(state), name, save_embedding_layers=embeddings)
    return {file_key(model, key): value for key, value in adapter.items()}


def trained_beside(model: Any, state: Mapping[str, Any]) -> dict[str, Any]:
    """What training changes in the base, and PEFT's own files lose: unfrozen weights, running statistics."""
    changing = [name for name, parameter in model.named_parameters() if parameter.requires_grad]
    for prefix, module in model.named_modules():
        if getattr(module, "track_running_stats", False):
            changing += [name for name, _ in module.named_buffers(prefix, recurse=False)]
    adapter_names = set(model.peft_config)
    return {
        file_key(model, name): state[name]
        for name in changing
        if name in state and adapter_names.isdisjoint(name.split("."))
    }


def frozen_base_keys(model: Any) -> set[str]:
    adapter_names, named = set(model.peft_config), model.named_parameters(remove_duplicate=False)
    return {name for name, each in named if not each.requires_grad and adapter_names.isdisjoint(name.split("."))}


def load_adapter(model: Any, values: Mapping[str, Any], name: str) -> None:
    from peft import set_peft_model_state_dict

    prefix = file_key(model, "")
    set_peft_model_state_dict(model, {key.removeprefix(prefix): value for key, value in values.items()}, name)

"""Private names of transformers, huggingface_hub and OmegaConf."""

from collections.abc import Iterator
from typing import Any

from torch import nn

from safeckpt.core.internals import imported


def ignorable_keys(model: Any) -> tuple[list[str], list[str]]:
    """Patterns for the keys that a transformers model may lack in a file, and may find there in excess."""
    return list(model._keys_to_ignore_on_load_missing or ()), list(model._keys_to_ignore_on_load_unexpected or ())


def unsaved_keys(model: Any) -> set[str]:
    """Those that save_pretrained leaves out."""
    return set(model._keys_to_ignore_on_save or ())


def kept_in_float32(model: Any, dtype: str) -> list[str]:
    """Patterns for the keys that from_pretrained does not narrow to `dtype`."""
    strict = model._keep_in_fp32_modules_strict if dtype in ("float16", "bfloat16") else None
    names = [*(strict or ()), *((model._keep_in_fp32_modules or ()) if dtype == "float16" else ())]
    if imported("transformers", "__version__").startswith("4."):  # there "gate" does not match gate_proj
        return [rf"(^|\.){name}($|\.)" for name in names]
    return [name.replace("*", ".*") for name in names]


def has_own_adapters(model: nn.Module) -> bool:
    """Whether a transformers model was given PEFT adapters through its own `add_adapter`."""
    return bool(vars(model).get("_hf_peft_config_loaded"))


def has_remote_code(model: Any) -> bool:
    return model._auto_class is not None


def mixin_config(model: Any) -> Any:
    """The arguments that a PyTorchModelHubMixin model was built with, or None."""
    return model._hub_mixin_config


def config_root(config: Any) -> Any:
    """The whole OmegaConf config that `config` is part of."""
    return config._get_root()


def config_parts(config: Any, keys: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Any, dict[str, Any]]]:
    """Each dict and list in an OmegaConf config, with the keys that lead to it and the flags set on it."""
    yield keys, config, dict(config._metadata.flags)
    content = config._content
    if isinstance(content, (dict, list)):
        for key, node in content.items() if isinstance(content, dict) else enumerate(content):
            if "_content" in vars(node):
                yield from config_parts(node, (*keys, key))


def in_original_format(model: Any, state: dict[str, Any]) -> dict[str, Any]:
    """A transformers model's state under the keys of its family's Hub files, as save_pretrained writes it."""
    revert = imported("transformers.modeling_utils", "revert_weight_conversion")  # not in transformers 4
    reverted: dict[str, Any] = state if revert is None else revert(model, dict(state))
    return reverted

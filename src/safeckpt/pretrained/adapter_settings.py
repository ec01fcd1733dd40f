"""Comparing the config that a PEFT adapter was saved with to the target's."""

import json
import re
from collections.abc import Mapping
from typing import Any

# These change what an adapter computes from its weights, and may leave their shapes as they are.
_OF_MEANING = re.compile(
    r"(?!regularization_).*(alpha|scaling|temperature).*|peft_type|use_(rslora|dora|qalora)|qalora_group_size|layer_replication"
    r"|alora_invocation_tokens|(trainable_)?token_indices|feedforward_modules|coft|block_share|.*cayley_neumann.*|apply_GS"
    r"|variant|group_size|decomposition_method|para|act_fn|poly_type|topk|top_k_lora|enable_softmax.*|wavelet_family"
    r"|use_idwt|random_loc_seed|psoft_orth|config_[A-E_]+|gralora_k|stride_A|weight_tying|boft_n_butterfly_factor"
)
# These seed what the adapter draws at random, unless the setting beside them has that saved.
_SEEDS = {
    "projection_prng_key": "save_projection",
    "projection_seed": "save_projection",
    "sparse": "save_projection",
    "very_sparse": "save_projection",
    "proj_seed": "save_indices",
}
# Starts that change the base, or the form of the layer.
_LASTING_STARTS = ("pissa", "olora", "corda", "loftq", "lora_ga", "astra", "bat", "mini")
# These show in the keys and shapes, or matter only to how it is set up or trained.
_OF_NO_CONCERN = re.compile(
    r".*(dropout|init|modules|tokenizer|runtime|megatron).*|layers_.*|r|rank_pattern|bias|fan_in_fan_out|target_parameters"
    r"|adapters|task_type|inference_mode|base_model_name_or_path|revision|auto_mapping|peft_version"
)


def differences(saved: Mapping[str, Any], own: Mapping[str, Any]) -> tuple[list[str], list[str]]:
    """Those that change what the weights mean, and those that may. `saved` comes from JSON."""
    own = json.loads(json.dumps(own, default=lambda value: sorted(value) if isinstance(value, set) else str(value)))
    certain, possible = [], []
    for key in (key for key in saved if key in own and _normal(saved[key]) != _normal(own[key])):
        text = f"{key}={saved[key]!r} in the checkpoint and {own[key]!r} in the target"
        is_lasting = key.startswith("init_") and _start(saved[key]) != _start(own[key])
        is_drawn = key in _SEEDS and not saved.get(_SEEDS[key], True)
        if _OF_MEANING.fullmatch(key) or is_lasting or is_drawn or (key == "eps" and saved.get("coft")):
            certain.append(text)
        elif key not in _SEEDS and not _OF_NO_CONCERN.fullmatch(key):
            possible.append(text)
    return certain, possible


def _normal(value: Any) -> Any:
    """Lists of names were sets."""
    return (
        sorted(value)
        if isinstance(value, list) and all(type(each) is str for each in value) and value
        else value or None
    )


def _start(setting: Any) -> str | None:
    return next((each for each in _LASTING_STARTS if str(setting).lower().startswith(each)), None)

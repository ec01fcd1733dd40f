"""A PEFT adapter, under the keys of its own files or folded into its base. PEFT does both."""

import importlib
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from safeckpt.conversion.weights import Weights
from safeckpt.core.computed import values_of
from safeckpt.errors import CheckpointError, MismatchError, some_of
from safeckpt.format.keys import without_wrappers
from safeckpt.pretrained import adapters, conversion

_NAME = "default"
_BY_TASK = {
    "CAUSAL_LM": "AutoModelForCausalLM",
    "SEQ_2_SEQ_LM": "AutoModelForSeq2SeqLM",
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
    "FEATURE_EXTRACTION": "AutoModel",
}
_SAVED_WHOLE = rf"(\.base_layer|\.modules_to_save\.{_NAME})?\.weight"
_CLASSIFIER = re.compile(rf".*\.(score|classifier|out_proj)(\.modules_to_save\.{_NAME})?(\.out_proj)?\.weight")


def looks_like_adapter(weights: Weights) -> bool:
    return any("base_model.model." in name or ".lora_" in name for name in weights.tensors)


def has_live_keys(weights: Weights) -> bool:
    """As under DeepSpeed. PEFT's files leave out the adapter's name."""
    return any(_NAME in name.split(".") for name in weights.tensors)


def _class_and_config(weights: Weights, settings: dict[str, Any], base: str) -> tuple[Any, Any]:
    transformers: Any = importlib.import_module("transformers")
    config = transformers.AutoConfig.from_pretrained(base, trust_remote_code=False)
    if getattr(config, "quantization_config", None):
        advice = "Pass base= with the model as it was before it was quantized."
        raise CheckpointError(f"its base model, {base}, is quantized.", path=weights.checkpoint.name, advice=advice)
    if settings.get("task_type") in ("SEQ_CLS", "TOKEN_CLS"):
        heads = [each.shape[0] for name, each in weights.tensors.items() if _CLASSIFIER.fullmatch(name)]
        config.num_labels = heads[-1] if heads else config.num_labels
    named = (settings.get("auto_mapping") or {}).get("base_model_class"), _BY_TASK.get(settings.get("task_type", ""))
    if named[1] == "AutoModelForCausalLM" and config.get_text_config() is not config and _is_of_whole(weights):
        named = named[0], None
    names = (name for name in (*named, *(config.architectures or ())) if name and hasattr(transformers, name))
    return getattr(transformers, next(names, "AutoModel")), config


def _is_of_whole(weights: Weights) -> bool:
    """Of a model with several towers, and not only of its language model."""
    return any(".language_model." in name for name in weights.tensors)


def _with_adapter(model: Any, weights: Weights, settings: dict[str, Any]) -> Any:
    import peft

    own = next(name for name, module in model.named_modules() if module is model.get_input_embeddings())
    is_embedding = re.compile(rf".*\b{re.escape(own)}{_SAVED_WHOLE}").fullmatch
    for rows in {each.shape[0] for name, each in weights.tensors.items() if is_embedding(name)}:
        model.resize_token_embeddings(rows, mean_resizing=False)  # for tokens that were added
    return peft.get_peft_model(model, peft.PeftConfig.from_peft_type(**settings))


def merged(
    weights: Weights,
    settings: dict[str, Any],
    base: str,
    dtype: torch.dtype | None,
    load: Callable[[nn.Module], object],
) -> Any:
    """The base model with the adapter folded in. `load` puts the checkpoint into a PEFT model."""
    cls, config = _class_and_config(weights, settings, base)
    with torch.random.fork_rng(devices=[]), conversion.quiet():
        # A narrower dtype is for the result only.
        wide = dtype if dtype is not None and dtype.itemsize > 2 else "auto"
        model, report = cls.from_pretrained(base, config=config, dtype=wide, output_loading_info=True)
        model = _with_adapter(model, weights, settings)
    held = {re.sub(rf"\.(base_layer|modules_to_save\.{_NAME})", "", without_wrappers(name)) for name in weights.tensors}
    if unfilled := [name for name in report["missing_keys"] if not any(each.endswith(name) for each in held)]:
        reason = f"neither it nor its base model, {base}, has {some_of(sorted(unfilled))}, which would be random."
        raise MismatchError(
            reason, path=weights.checkpoint.name, advice="Pass base= with the model that it was trained on."
        )
    if model.active_peft_config.is_prompt_learning:
        advice = "Export it without merge_adapter."
        raise CheckpointError(
            "a learnt prompt cannot be merged into weights.", path=weights.checkpoint.name, advice=advice
        )
    load(model)
    return model.merge_and_unload(safe_merge=True)


def under_file_keys(weights: Weights, settings: dict[str, Any], base: str) -> dict[str, Any]:
    """Of the base model, only the config is read."""
    cls, config = _class_and_config(weights, settings, base)
    with torch.device("meta"), conversion.quiet():
        empty = cls.from_config(config) if hasattr(cls, "from_config") else cls(config)
        model = _with_adapter(empty, weights, settings | _without_start(settings))
    live = model.state_dict()
    saved = {name[max(0, name.find("base_model.")) :]: each for name, each in weights.tensors.items()}
    saved = {without_wrappers(name): each for name, each in saved.items()}
    own = [name for name in live if _NAME in name.split(".")]
    if odd := [name for name in own if name not in saved] + [name for name in saved if name not in live]:
        reason = f"it does not fit its adapter_config.json and {base}, as in {some_of(odd)}."
        raise MismatchError(reason, path=weights.checkpoint.name, advice="Pass base= and config= with the right ones.")
    # Where the frozen base was left out, whatever else is there has been trained.
    firsts = {name for name, _ in model.named_parameters() if name in saved and name not in own}
    beside = sorted(firsts) if saved.keys() != live.keys() else []
    state = {name: values_of(saved[name], 0, saved[name].numel).view(saved[name].shape) for name in (*own, *beside)}
    return adapters.adapter_state(model, live | state, _NAME, embeddings=False) | {name: state[name] for name in beside}


def _without_start(settings: dict[str, Any]) -> dict[str, Any]:
    """One such as PiSSA would want the base's values."""
    return {"init_lora_weights": True} if "init_lora_weights" in settings else {}

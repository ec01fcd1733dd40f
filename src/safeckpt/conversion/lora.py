"""A PEFT adapter, under the keys of its own files or folded into its base. PEFT does both."""

import contextlib
import importlib
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from safeckpt.conversion.weights import Weights
from safeckpt.core.computed import tensor_of
from safeckpt.core.tensors.devices import Placement
from safeckpt.errors import CheckpointError, MismatchError, some_of
from safeckpt.pretrained import adapters, conversion
from safeckpt.restore.plan import Plan
from safeckpt.restore.targets import plan_target

_DEFAULT = "default"
_BY_TASK = {
    "CAUSAL_LM": "AutoModelForCausalLM",
    "SEQ_2_SEQ_LM": "AutoModelForSeq2SeqLM",
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
    "FEATURE_EXTRACTION": "AutoModel",
}
_LORA_KEY = re.compile(r"(?P<layer>base_model\..*\.lora_[AB])\.(?P<name>[^.]+)\.weight")
_PEFTS_PARTS = re.compile(r"\.(base_layer|modules_to_save\.[^.]+)(?=\.)")
_CLASSIFIER = re.compile(r".*\.(score|classifier)(\.out_proj)?\.weight")


def looks_like_adapter(weights: Weights) -> bool:
    return any("base_model.model." in name or ".lora_" in name for name in weights.tensors)


def adapter_names(weights: Weights) -> list[str]:
    """Those in a live model's keys, as under DeepSpeed. PEFT's files leave the name out."""
    if any(_DEFAULT in key.split(".") for key in weights.tensors):
        return [_DEFAULT]
    return list(dict.fromkeys(match["name"] for match in map(_LORA_KEY.search, weights.tensors) if match))


def _shapes(weights: Weights) -> dict[str, tuple[int, ...]]:
    """By keys that end as the base model's do."""
    return {_PEFTS_PARTS.sub("", key): each.shape for key, each in weights.tensors.items()}


def _empty_base(weights: Weights, settings: dict[str, Any], base: str) -> Any:
    transformers: Any = importlib.import_module("transformers")
    config = transformers.AutoConfig.from_pretrained(base, trust_remote_code=False)
    if getattr(config, "quantization_config", None):
        advice = "Pass base= with the model as it was before it was quantized."
        raise CheckpointError(f"its base model, {base}, is quantized.", path=weights.checkpoint.name, advice=advice)
    for labels in [shape[0] for key, shape in _shapes(weights).items() if _CLASSIFIER.fullmatch(key)][-1:]:
        config.num_labels = labels
    # For a model of several towers, a task's class may be only its language model.
    by_task = None if any(".language_model." in key for key in weights.tensors) else settings.get("task_type")
    names = [(settings.get("auto_mapping") or {}).get("base_model_class"), _BY_TASK.get(by_task or "")]
    for name in filter(None, (*names, *(config.architectures or ()), "AutoModel")):
        # An auto class raises for a family that has no model for its task.
        with torch.device("meta"), conversion.quiet(), contextlib.suppress(*[ValueError] * name.startswith("Auto")):
            if (cls := getattr(transformers, name, None)) is not None:
                return cls.from_config(config) if name.startswith("Auto") else cls(config)
    advice = "Load it with PEFT, and call merge_and_unload or save_pretrained."
    raise CheckpointError(f"transformers has no class for {base}.", path=weights.checkpoint.name, advice=advice)


def _with_adapter(model: Any, weights: Weights, settings: dict[str, Any]) -> Any:
    import peft

    embeddings = (name for name, module in model.named_modules() if isinstance(module, nn.Embedding))
    for own in (name for name in embeddings if model.get_submodule(name) is _input_embeddings(model)):
        for rows in {shape[0] for key, shape in _shapes(weights).items() if key.endswith(f".{own}.weight")}:
            model.resize_token_embeddings(rows, mean_resizing=False)  # for tokens that were added
    name = next(iter(adapter_names(weights)), _DEFAULT)
    return peft.get_peft_model(model, peft.PeftConfig.from_peft_type(**settings), name)


def _input_embeddings(model: Any) -> Any:
    with contextlib.suppress(NotImplementedError):  # in a model that takes no tokens
        return model.get_input_embeddings()


def merged(weights: Weights, settings: dict[str, Any], base: str, dtype: torch.dtype | None) -> Any:
    """The base model with the adapter folded in."""
    empty, source = _empty_base(weights, settings, base), weights.checkpoint.name
    options = {"config": empty.config, "ignore_mismatched_sizes": True, "output_loading_info": True}
    with torch.random.fork_rng(devices=[]), conversion.quiet():
        # A narrower dtype is for the result only.
        wide = dtype if dtype is not None and dtype.itemsize > 2 else "auto"
        model, report = type(empty).from_pretrained(base, dtype=wide, **options)
        model = _with_adapter(model, weights, settings)
    resized = (each if isinstance(each, str) else each[0] for each in report["mismatched_keys"])
    held = _shapes(weights)
    if unfilled := [key for key in (*report["missing_keys"], *resized) if not any(k.endswith(key) for k in held)]:
        reason = f"neither it nor its base model, {base}, has {some_of(sorted(unfilled))}, which would be random."
        raise MismatchError(reason, path=source, advice="Pass base= with the model that it was trained on.")
    if model.active_peft_config.is_prompt_learning:
        advice = "Export it without merge_adapter."
        raise CheckpointError("a learnt prompt cannot be merged into weights.", path=source, advice=advice)
    for name, parameter in model.named_parameters():  # what was saved beside the adapter has been trained
        parameter.requires_grad |= name in weights.tensors and parameter.is_floating_point()
    _load(model, weights)
    return model.merge_and_unload(safe_merge=True)


def _load(model: nn.Module, weights: Weights) -> None:
    with contextlib.ExitStack() as files:
        plan_target(plan := Plan(weights.checkpoint, Placement("cpu"), files, strict=True), model, weights.subtree)
        plan.check(lenient_way="Pass base= and config= with the ones that it was trained with.")
        plan.read()
        plan.complete()
        plan.confirm()


def under_file_keys(weights: Weights, settings: dict[str, Any], find_base: Callable[[], str]) -> dict[str, Any]:
    """Of the base model, at most the config is read."""
    saved = {key[max(0, key.find("base_model.")) :]: each for key, each in weights.tensors.items()}
    name, source = adapter_names(weights)[0], weights.checkpoint.name
    if all((match := _LORA_KEY.fullmatch(key)) and match["name"] == name for key in saved):
        return {_LORA_KEY.sub(r"\g<layer>.weight", key): each for key, each in saved.items()}
    empty = _empty_base(weights, settings, base := find_base())
    with torch.device("meta"), conversion.quiet():
        # A start such as PiSSA would want the base's values.
        plain = {"init_lora_weights": True} if "init_lora_weights" in settings else {}
        model = _with_adapter(empty, weights, settings | plain)
    live = model.state_dict()
    own = [key for key in live if name in key.split(".")]
    if odd := [key for key in own if key not in saved] + [key for key in saved if key not in live]:
        reason = f"it does not fit its adapter_config.json and {base}, as in {some_of(odd)}."
        raise MismatchError(reason, path=source, advice="Pass base= and config= with the right ones.")
    if model.active_peft_config.is_prompt_learning:
        advice = "Load it into the PEFT model with load_into, and call save_pretrained."
        raise CheckpointError("only the live model can compute a learnt prompt.", path=source, advice=advice)
    # Where the frozen base was left out, whatever else is there has been trained.
    is_whole = saved.keys() == live.keys()
    beside = [key for key, _ in model.named_parameters() if key in saved and key not in own and not is_whole]
    values = {key: tensor_of(saved[key]) for key in own}
    state = adapters.adapter_state(model, live | values, name, embeddings="auto" if is_whole else False)
    by_identity = {id(each): saved[key] for key, each in live.items() if key in saved}
    state = {key: by_identity.get(id(each), each) for key, each in state.items()}
    return state | {key: saved[key] for key in beside}

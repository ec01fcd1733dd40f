"""What to write for a live model so that its library's `from_pretrained` opens the folder."""

import copy
import dataclasses
import functools
import json
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor, nn

from safeckpt.core import internals
from safeckpt.core.capture import state_of
from safeckpt.core.flat import Flat
from safeckpt.core.flatten import every_name, flatten
from safeckpt.core.internals import libraries
from safeckpt.core.kinds.base import Refusal
from safeckpt.core.kinds.tensors import holds_values_alone
from safeckpt.core.parallel import dtensors
from safeckpt.core.parallel.modules import plain_model
from safeckpt.core.parallel.pipeline import stages_in
from safeckpt.core.sharing import storage_key, view_key
from safeckpt.core.tensors.sharded import ShardedUseError
from safeckpt.format.index import ADAPTER_WEIGHTS, DIFFUSERS_WEIGHTS, SAVED_BESIDE, WEIGHT_NAMES, WEIGHTS
from safeckpt.format.manifest import SECOND_PLACE, checksum_of
from safeckpt.pretrained import adapters, conversion, embeddings
from safeckpt.runtime.log import logger


@dataclass
class Export:
    state: Any
    in_full: Callable[[str], bool] = every_name
    configs: dict[str, bytes] = field(default_factory=dict)
    name: str = WEIGHTS
    subfolder: str = ""
    single_file_for: str | None = None
    """The library that could not read shards, if there is one."""
    beside: dict[str, bytes] = field(default_factory=dict)
    """More files, for the top of the folder."""
    name_prefix: str = ""
    """Of the keys, and not of the names that other readers see."""

    def flattened(self, **options: Any) -> Flat:
        options.setdefault("in_full", self.in_full)
        return flatten(self.state, name_prefix=self.name_prefix, **options)


def has_own_layout(model: nn.Module) -> bool:
    """Whether its folder is other than a `model.safetensors` with all of its keys."""
    is_diffusers = internals.is_instance(model, *internals.DIFFUSERS_MODEL)
    return is_diffusers or adapters.has_adapters(model) or embeddings.is_embedding_model(model)


def exports_of(obj: Any, given: dict[str, Any] | None = None, *, original_format: bool = False) -> list[Export]:
    """`given` stands in for a module's own state. The first export is the one that safeckpt loads.

    `original_format` is for publishing: it gives the keys of the family's Hub files, or a model card.
    """
    if stages := stages_in(obj):
        return [_of_stages(obj, plain_model(stages[0].submod))]
    if not isinstance(obj, nn.Module):
        return [Export(obj)]
    model: Any = plain_model(obj)
    if adapters.has_adapters(model):
        state = state_of(obj) if given is None else given
        return [_adapter(model, state, name) for name in model.peft_config]
    if internals.is_instance(model, *internals.PRETRAINED_MODEL):
        state = state_of(obj) if given is None else given
        return [_transformers(model, _in_original_format(model, state) if original_format else state)]
    if embeddings.is_embedding_model(model):
        return _embedding_model(model, state_of(obj) if given is None else given, with_card=original_format)
    if internals.is_instance(model, *internals.DIFFUSERS_MODEL):
        state = state_of(obj) if given is None else given
        return [Export(state, configs=_files_of(model.save_config), name=DIFFUSERS_WEIGHTS)]
    obj = obj if given is None else given
    if internals.is_instance(model, *internals.HUB_MIXIN):
        return [Export(obj, configs=_mixin_configs(model), single_file_for="PyTorchModelHubMixin")]
    return [Export(obj)]


def _of_stages(stages: Any, part: nn.Module) -> Export:
    """A transformers model of which layers were taken out still has the whole one's config."""
    if not conversion.is_pretrained(part) or next(part.parameters(), None) is None:
        return Export(stages)
    return Export(stages, functools.partial(_is_not_among, set(conversion.ties_as_built(part))), _configs_of(part))


@functools.cache
def _mention_own_keys(family: str) -> None:
    logger.warning(
        "This family's Hub files split weights that are sharded here, so %s is saved under its own keys. "
        "transformers 5 opens that. For other readers, load it with from_pretrained and call save_pretrained.",
        family,
    )


def _in_original_format(model: Any, state: dict[str, Any]) -> dict[str, Any]:
    try:
        return libraries.in_original_format(model, state)
    except ShardedUseError:
        _mention_own_keys(type(model).__name__)
        return state


def _files_of(write: Callable[[str], object]) -> dict[str, bytes]:
    with tempfile.TemporaryDirectory() as folder:
        write(folder)
        paths = sorted(path for path in Path(folder).rglob("*") if path.is_file())
        return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def _embedding_model(model: Any, state: dict[str, Any], *, with_card: bool) -> list[Export]:
    """One file has the whole state, so that it loads like any other. The first module's library reads that one."""
    parts: list[embeddings.Part] = []
    configs = _files_of(
        lambda folder: parts.extend(embeddings.write_all_but_weights(model, folder, with_card=with_card))
    )
    whole, others = Export(state, configs=configs, single_file_for="sentence-transformers"), []
    for subfolder, prefix, module in parts:
        own = {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}
        export = (
            _transformers(module, own) if internals.is_instance(module, *internals.PRETRAINED_MODEL) else Export(own)
        )
        if subfolder:
            others.append(dataclasses.replace(export, subfolder=subfolder, single_file_for=whole.single_file_for))
        else:
            dropped = {prefix + key for key in own if not export.in_full(key)}
            whole.name_prefix, whole.in_full = prefix, functools.partial(_is_not_among, dropped)
            configs |= export.configs
    # The first module may have written weights in its own way.
    first = f"{next(iter(dict(model.named_children())))}."
    if WEIGHTS in configs and all(first + name in state for name in safetensors.torch.load(configs[WEIGHTS])):
        whole.name_prefix = first
        del configs[WEIGHTS]
    elif theirs := next((name for name in WEIGHT_NAMES if name in configs), None):
        whole.subfolder, whole.beside = SECOND_PLACE, configs
        whole.configs = {SAVED_BESIDE: checksum_of(configs[theirs]).encode()}
    return [whole, *others]


def _is_not_among(names: set[str], name: str) -> bool:
    return name not in names


def _transformers(model: Any, state: dict[str, Any]) -> Export:
    for name, value in state.items():
        if isinstance(value, Tensor) and type(value) is not Tensor and not dtensors.is_distributed(value):
            raise Refusal(
                f"from_pretrained would not find a {type(value).__name__} in the parts that safeckpt stores. Save "
                "to a single file, or use the model's own save_pretrained"
            ).at(name)
    declared = _declared_ties(model, state)
    return Export(state, lambda name: name not in declared, _configs_of(model))


def _configs_of(model: Any) -> dict[str, bytes]:
    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__]
    config.dtype = str(model.dtype).removeprefix("torch.")

    def write(folder: str) -> None:
        if libraries.has_remote_code(model):
            from transformers.dynamic_module_utils import custom_object_save

            custom_object_save(model, folder, config=config)
        config.save_pretrained(folder)
        if model.can_generate():
            model.generation_config.save_pretrained(folder)

    return _files_of(write)


def _declared_ties(model: Any, state: dict[str, Any]) -> set[str]:
    """The names that from_pretrained will tie by itself, to a tensor that they really are tied to."""

    def identity(name: str) -> object:
        tensor = state.get(name)
        plain = holds_values_alone(tensor)
        return (storage_key(tensor), view_key(tensor)) if plain else name  # type: ignore[arg-type]

    ties = conversion.declared_ties(model)
    return {name for name, source in ties.items() if source not in ties and identity(name) == identity(source)}


def _adapter(model: Any, state: dict[str, Any], name: str) -> Export:
    config = copy.deepcopy(model.peft_config[name])
    config.inference_mode = True
    base = model.get_base_model() if hasattr(model, "get_base_model") else model
    config.base_model_name_or_path = config.base_model_name_or_path or getattr(base, "name_or_path", None) or None
    # Without a task, this is how AutoPeftModel finds the base model's class.
    origin = None if config.task_type else {"base_model_class": type(base).__name__, "parent_library": base.__module__}
    return Export(
        adapters.adapter_state(model, state, name) | adapters.trained_beside(model, state),
        configs=_files_of(lambda folder: config.save_pretrained(folder, auto_mapping_dict=origin)),
        name=ADAPTER_WEIGHTS,
        subfolder="" if name == "default" else name,
        single_file_for="PEFT",
    )


def _mixin_configs(model: Any) -> dict[str, bytes]:
    config = libraries.mixin_config(model)
    if config is None:
        return {}
    values = config if isinstance(config, dict) else dataclasses.asdict(config)
    return {"config.json": json.dumps(values, indent=2, sort_keys=True).encode()}

"""`export`."""

import os
import re
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch

from safeckpt.api.converting import convert_modules
from safeckpt.api.saving import folder_of
from safeckpt.conversion import lora, model_files
from safeckpt.conversion.destination import (
    refuse_overwriting,
    refuse_shadowing,
    refuse_training_checkpoint,
    write_folder,
)
from safeckpt.conversion.differences import check_copy
from safeckpt.conversion.embeddings import holds_embedding_model
from safeckpt.conversion.extract import CASTABLE, checked_dtype, extract
from safeckpt.conversion.model_files import ADAPTER_CONFIG, CONFIG, GENERATION_CONFIG
from safeckpt.conversion.publishing import empty_models, published
from safeckpt.conversion.weights import Weights, open_weights, weights_at
from safeckpt.core.flatten import flatten
from safeckpt.core.kinds.torch_values import name_of
from safeckpt.errors import CheckpointError
from safeckpt.format.index import parse_size
from safeckpt.layouts import hub
from safeckpt.pretrained.export import exports_of
from safeckpt.restore.locating import Subtree
from safeckpt.runtime.log import logger
from safeckpt.runtime.progress import shown
from safeckpt.storage import fs
from safeckpt.storage.locations import PathOrFile, StorageOptions, folder_path, path_of, resolve
from safeckpt.tensorio.read.checkpoint import Checkpoint
from safeckpt.tensorio.read.in_memory import as_checkpoint

_SHARD_SIZE = "50GB"  # as in transformers 5
_USUAL_STEMS = ("model.safetensors", "model-0", "pytorch_model", "diffusion_pytorch_model")
_SUPPLY = "Pass config= (--config) with a folder that has it, or with hf://owner/name."


def export(
    src: PathOrFile,
    dst: PathOrFile,
    *,
    entry: str | None = None,
    dtype: torch.dtype | str | None = None,
    max_shard_size: int | str | None = None,
    merge_adapter: bool = False,
    config: PathOrFile | None = None,
    base: PathOrFile | None = None,
    progress: bool | None = None,
    storage_options: StorageOptions = None,
) -> None:
    """Write the model in any readable checkpoint as a folder that is ready to serve or upload.

    It gets the keys that `save_pretrained` would write, the configs, the tokenizer, the chat template and the
    processor, and nothing of the training state. What is written is read again and checked.

    Args:
        src: As for `load`.
        dst: The folder, on a disk or in a store.
        entry: The dotted path of the weights. By default it is the model.
        dtype: As for `convert`. The config gets it too.
        max_shard_size: As for `save`. By default 50GB.
        merge_adapter: Fold a LoRA adapter into its base model, which is held in memory for that.
        config: A folder or `hf://owner/name` with the config, and with any other file that the source lacks.
        base: An adapter's base model, as a folder or a name on the Hub. By default the one that its config names.
        progress: As for `save`.
        storage_options: As for `convert`.

    Raises:
        MismatchError: The weights are not those of the model that the config describes. Nothing has been written.
    """
    src, folder = resolve(src, storage_options), folder_path(dst, storage_options)
    cast = checked_dtype(dtype)
    shard_size: int | None = parse_size(_SHARD_SIZE if max_shard_size is None else max_shard_size)
    folder_of(folder, shard_size)  # which refuses a file
    given = None if config is None else model_files.folder_with_files(_text_of(resolve(config, storage_options)))
    with shown("Exporting", src, progress), open_weights(src, entry, cast, takes_live_keys=True) as weights:
        source = weights.checkpoint
        refuse_overwriting(source, folder, folder)
        refuse_shadowing(source, folder, folder, is_same=False)
        refuse_training_checkpoint(folder)
        if holds_embedding_model(source.folder) and not merge_adapter and entry in (None, "model"):
            convert_modules(source, folder, {}, cast, trust_pickle=False)
            return
        files, kept = _files_for(src, weights, given), set[str]()
        if ADAPTER_CONFIG in files and (CONFIG not in files or lora.looks_like_adapter(weights)):
            settings = model_files.parsed(files, ADAPTER_CONFIG, source.name)
            if merge_adapter:
                model = lora.merged(weights, settings, name := _base_of(source, settings, base), cast)
                weights, files = _weights_of(source.name, model.state_dict()), _files_of_merged(model, name, files)
                state, files, kept = _as_model(weights, files, cast, is_own_config=True)
            else:
                state, files = _as_adapter(weights, settings, base), _without(files, CONFIG, GENERATION_CONFIG)
                shard_size = None if max_shard_size is None else shard_size
        elif lora.looks_like_adapter(weights):
            raise CheckpointError(f"it is an adapter, and has no {ADAPTER_CONFIG}.", path=source.name, advice=_SUPPLY)
        elif merge_adapter:
            raise CheckpointError("it has no adapter to merge.", path=source.name, advice="Leave merge_adapter out.")
        else:
            state, files, kept = _as_model(weights, _without(files, ADAPTER_CONFIG), cast, is_own_config=given is None)
        result = as_checkpoint(source.name, "safeckpt", flatten(state, unpickled={}))
        flat = extract(result, result.root, every_name=True, dtype=cast, kept=kept)
        check_copy(result, result.root, write_folder(None, flat, folder, {}, files, shard_size), cast)


def _files_for(src: PathOrFile, weights: Weights, given: str | None) -> dict[str, bytes]:
    """The source's own tokenizer may have tokens that were added, so only the configs of `given` come first."""
    source = weights.checkpoint
    if hub.is_named_by(src):
        places = [model_files.folder_with_files(str(src))]
    elif (path := path_of(src)) is None:
        places = []
    else:
        folder = source.folder or fs.parent(fs.absolute(path))
        first = source.parts[0].name
        # An adapter that is not called `default` has a subfolder. verl has one for the configs.
        places = [*[fs.parent(fs.absolute(first))] * fs.is_file(first), folder, fs.join(folder, "huggingface")]
        places += [fs.join(folder, name) for name in lora.adapter_names(weights)[:1]]
        if fs.is_file(fs.join(outer := fs.parent(fs.absolute(folder)), "trainer_state.json")):
            places += [outer] * (not fs.is_file(fs.join(folder, "trainer_state.json")) and not source.manifest)
    files = model_files.model_files([*places, *filter(None, [given])])
    is_saved_model = source.manifest or os.path.basename(source.parts[0].name).startswith(_USUAL_STEMS)
    if not is_saved_model and not re.search(rb'"(model_type|_diffusers_version)"', files.get(CONFIG, b"")):
        files = _without(files, CONFIG)  # the settings of a training script, most likely
    theirs = model_files.model_files([given]) if given else {}
    return files | {name: theirs[name] for name in (CONFIG, ADAPTER_CONFIG) if name in theirs}


def _text_of(place: PathOrFile) -> str:
    if (text := str(place) if hub.is_named_by(place) else path_of(place)) is None:
        raise TypeError(f"config and base take a folder or a name on the Hub, not a {type(place).__name__}.")
    return text


def _without(files: Mapping[str, bytes], *names: str) -> dict[str, bytes]:
    return {name: content for name, content in files.items() if name not in names}


def _weights_of(name: str, state: Mapping[str, Any]) -> Weights:
    checkpoint = as_checkpoint(name, "safeckpt", flatten(dict(state)))
    return weights_at(checkpoint, Subtree(checkpoint.root, ""))


def _base_of(source: Checkpoint, settings: Mapping[str, Any], given: PathOrFile | None) -> str:
    name = str(_text_of(given) if given is not None else settings.get("base_model_name_or_path") or "")
    if not (os.path.isdir(name) or hub.is_named_by(name) or re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name)):
        reason = f"its base model, {name}, is not on this machine." if name else "its config names no base model."
        raise CheckpointError(
            reason, path=source.name, advice="Pass base= (--base) with a folder or a name on the Hub."
        )
    return os.path.dirname(hub.download(name)) if hub.is_named_by(name) else name


def _files_of_merged(model: Any, base: str, own: Mapping[str, bytes]) -> dict[str, bytes]:
    files = _without(own, ADAPTER_CONFIG, CONFIG)
    if not model_files.has_tokenizer(files):
        folder = base if os.path.isdir(base) else model_files.folder_in_repository(base)
        files = _without(model_files.model_files([folder]), ADAPTER_CONFIG, CONFIG) | files
    return exports_of(model)[0].configs | files


def _as_adapter(weights: Weights, settings: dict[str, Any], base: PathOrFile | None) -> Mapping[str, Any]:
    if not lora.adapter_names(weights):
        return weights.tensors
    return lora.under_file_keys(weights, settings, partial(_base_of, weights.checkpoint, settings, base))


def _as_model(
    weights: Weights, files: dict[str, bytes], cast: torch.dtype | None, *, is_own_config: bool
) -> tuple[Mapping[str, Any], dict[str, bytes], set[str]]:
    """Also gives the keys that are not to be cast."""
    name = weights.checkpoint.name
    if CONFIG not in files:
        advice = f"{_SUPPLY} The model that training started from has one. For the weights alone, use convert."
        raise CheckpointError(f"it has no {CONFIG}.", path=name, advice=advice)
    config = model_files.parsed(files, CONFIG, name)
    state: Mapping[str, Any]
    kept: set[str] = set()
    if models := list(empty_models(config)) if "model_type" in config else []:
        model, state, kept = published(weights, models, cast, is_own_config=is_own_config)
        stated = {} if {"dtype", "torch_dtype"} & config.keys() else {"dtype": None}
        files[CONFIG] = model_files.dumped(config | stated | {"architectures": [type(model).__name__]})
        if model.can_generate() and GENERATION_CONFIG not in files:
            files[GENERATION_CONFIG] = model.generation_config.to_json_string().encode()
    else:
        prefix = "module." * all(key.startswith("module.") for key in weights.tensors)
        state = {key.removeprefix(prefix): tensor for key, tensor in weights.tensors.items()}
        if "model_type" in config:
            logger.warning("%s is quantized or has code of its own, so its keys are kept, and not checked.", name)
    if "model_type" in config and not model_files.has_tokenizer(files):
        logger.warning("%s has no tokenizer or processor. If the model needs one: %s", name, _SUPPLY)
    floats = sorted((each for each in state.values() if each.dtype in CASTABLE), key=lambda each: -each.numel)
    dtype = name_of(cast) if cast is not None else floats[0].dtype if floats and models else None
    return state, model_files.with_dtype(files, dtype, name), kept

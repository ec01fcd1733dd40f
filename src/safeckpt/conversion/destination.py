"""Writing what was made from a checkpoint, and keeping that checkpoint from harm."""

import os
import re

from safeckpt.commit.weights_folder import store_folder
from safeckpt.core.flat import Flat
from safeckpt.errors import CheckpointError
from safeckpt.format import index
from safeckpt.layouts.detect import detect
from safeckpt.layouts.engines.names import RANK_FILES
from safeckpt.layouts.huggingface import holds_weights
from safeckpt.runtime.log import logger
from safeckpt.storage import fs
from safeckpt.tensorio.read.checkpoint import Checkpoint

# What PEFT and diffusers look for.
_OTHER_STEMS = ("adapter_model", "diffusion_pytorch_model")


def write_folder(
    source: Checkpoint | None,
    flat: Flat,
    folder: str,
    metadata: dict[str, str],
    configs: dict[str, bytes],
    limit: int | None,
) -> str:
    """Returns the path of the weights, or of their index. They take the usual name that `source` had, if any."""
    stem = re.split(r"[.-]", os.path.basename(source.parts[0].name))[0] if source else ""
    name = f"{stem}.safetensors" if configs and stem in _OTHER_STEMS else index.WEIGHTS
    if "adapter_config.json" in configs and "config.json" not in configs and not _has_live_keys(flat):
        name = index.ADAPTER_WEIGHTS
    if name == index.WEIGHTS and b'"_diffusers_version"' in configs.get("config.json", b""):
        name = index.DIFFUSERS_WEIGHTS
    if name == index.ADAPTER_WEIGHTS and limit is not None:
        logger.warning("%s gets one file: %s is not written in shards.", folder, name)
        limit = None
    return store_folder(flat, folder, metadata, name=name, configs=configs, shard_size=limit, durable=True)


def _has_live_keys(flat: Flat) -> bool:
    """PEFT's files leave the adapter's name out."""
    return any("default" in entry.name.split(".") for entry in flat.entries)


def refuse_training_checkpoint(folder: str | None) -> None:
    """As when a shell pattern has taken the place of a destination that was forgotten."""
    if folder is not None and fs.is_folder(folder) and detect(folder).is_training:
        raise CheckpointError(
            "it is a training checkpoint, which other weights would damage. Choose another place.", path=folder
        )


def refuse_overwriting(checkpoint: Checkpoint, path: str | None, folder: str | None) -> None:
    if path is None or not fs.exists(path):
        return
    layout = detect(folder) if folder is not None and fs.is_folder(folder) else None
    if layout and any(each.format != RANK_FILES for each in layout.engines) and not holds_weights(layout.path):
        raise CheckpointError("it is a sharded checkpoint, which weights would hide. Choose another place.", path=path)
    replaced = [path]
    if folder is not None and fs.is_folder(folder):
        usual = [name for name in index.WEIGHT_NAMES if ".safetensors" in name]
        names = [name for name in fs.listdir(folder) if name in usual or index.SHARD_NAME.fullmatch(name)]
        replaced = [fs.join(folder, name) for name in names]
    sources = {fs.real(name) for name in (checkpoint.name, *(name for part in checkpoint.parts for name in part.files))}
    if checkpoint.has_entry_files:  # not all of whose files are open
        sources |= {fs.real(fs.join(checkpoint.name, name)) for name in fs.files_in(checkpoint.name)}
    if not sources.isdisjoint(fs.real(name) for name in replaced if not fs.is_folder(name)):
        raise CheckpointError("writing there would replace the source. Choose another destination.", path=path)


def refuse_shadowing(checkpoint: Checkpoint, path: str | None, folder: str | None, *, is_same: bool) -> None:
    """A source folder must keep its meaning. Its pickled weights may get safetensors beside them."""
    if path is None or checkpoint.folder is None:
        return
    if fs.real(folder or fs.parent(path) or os.curdir) != fs.real(checkpoint.folder):
        return
    name = index.WEIGHTS if folder is not None else os.path.basename(path)
    is_of_model = os.path.basename(checkpoint.parts[0].name).startswith("pytorch_model") or folder is not None
    is_same_weights = is_same and checkpoint.format == "torch.save" and is_of_model
    if (name in index.WEIGHT_NAMES and not is_same_weights) or (folder is None and fs.exists(path)):
        raise CheckpointError("writing there would change the source folder. Choose another destination.", path=path)

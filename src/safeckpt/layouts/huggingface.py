"""What a folder holds: weights, a stock Trainer's or Accelerate's checkpoint, or an entry of the Hub cache."""

import errno
import os
import re
from collections.abc import Mapping

from safeckpt.errors import CheckpointError, CorruptCheckpointError, some_of
from safeckpt.format.header import SIGNED_BYTES, is_signed
from safeckpt.format.index import ADAPTER_WEIGHTS, INDEX_SUFFIX, WEIGHT_NAMES, parse_index
from safeckpt.format.structure import Structure
from safeckpt.format.tree import Node
from safeckpt.storage import fs
from safeckpt.tensorio.read.checkpoint import Checkpoint, combined

# training_args.bin and Accelerate's sampler.bin are left out: they are pickled objects, not state.
_TRAINING_FILE = re.compile(
    r"(?P<key>(optimizer|scheduler|scaler|rng_state|random_states|custom_checkpoint|dl_state_dict)(_\d+)?)"
    r"\.(pt|pth|bin|pkl)"
)
# Accelerate's second and later models. Safetensors comes last, so that it wins.
_FURTHER_MODELS = (re.compile(r"pytorch_(?P<key>model_\d+)\.bin"), re.compile(r"(?P<key>model_\d+)\.safetensors"))
_ANY_SHARD = re.compile(r".*-\d{5,}-of-\d{5,}\.\w+")
_ANY_WEIGHTS = (".safetensors", ".pt", ".pth", ".bin", ".ckpt", INDEX_SUFFIX)


def version(path: str) -> object:
    """Something that changes whenever the checkpoint at `path` is replaced."""
    try:
        if not fs.is_local(path) and (found := fs.info(path)) is not None and not found.is_folder:
            return found
        return fs.for_each(fs.info, [path, *(fs.join(path, name) for name in WEIGHT_NAMES[:2])])
    except OSError:  # opening it will say why
        if not fs.is_local(path):
            raise
        return None


def behind_cache_entry(folder: str) -> str:
    """The current snapshot, if `folder` is a `models--owner--name` folder of the Hub cache."""
    snapshots, main = fs.join(folder, "snapshots"), fs.join(folder, "refs", "main")
    if (
        not fs.is_local(folder)
        or not fs.is_folder(snapshots)
        or not fs.is_file(main)
        or usual_weights(fs.listdir(folder))
    ):
        return folder
    with open(main, encoding="utf-8") as file:
        commit = file.read().strip()
    return fs.join(snapshots, commit) if commit in fs.listdir(snapshots) else folder


def usual_weights(names: list[str]) -> str | None:
    return next((name for name in WEIGHT_NAMES if name in names), None)


def weights_in(folder: str) -> str:
    """The path of the folder's weights, or of their index."""
    names = sorted(fs.listdir(folder))
    if usual := usual_weights(names):
        return fs.join(folder, usual)
    shards = [name for name in names if _ANY_SHARD.fullmatch(name)]
    others = [name for name in names if name.endswith(_ANY_WEIGHTS) and name not in (*shards, "training_args.bin")]
    if len(others) == 1:
        return fs.join(folder, others[0])
    if others:
        raise CheckpointError(f"it holds several checkpoints: {some_of(others)}. Pass the path of one.", path=folder)
    if shards:
        raise CorruptCheckpointError(
            "it has shards but no index, so a save or a copy did not finish. Use an earlier checkpoint.", path=folder
        )
    inner = [name for name in names if fs.is_folder(fs.join(folder, name))]
    hint = f". Pass one of its folders, if you meant that: {some_of(inner)}" if inner else ""
    raise FileNotFoundError(errno.ENOENT, f"There is no checkpoint in this folder{hint}", folder)


def is_ours(weights: str) -> bool:
    if weights.endswith(INDEX_SUFFIX):
        return parse_index(weights, fs.read(weights)).digests is not None
    return is_signed(fs.read(weights, SIGNED_BYTES))


def training_members(folder: str, *, need_weights: bool = True) -> dict[str, str]:
    """The file of each entry of a stock Trainer or Accelerate checkpoint. Empty for any other folder."""
    names = sorted(fs.listdir(folder))
    files = {match["key"]: match[0] for match in map(_TRAINING_FILE.fullmatch, names) if match}
    if not files:
        return {}
    models = {match["key"]: match[0] for model in _FURTHER_MODELS for match in map(model.fullmatch, names) if match}
    weights = usual_weights(names)
    if weights is None and need_weights:
        return {}
    adapters = (os.path.join(name, ADAPTER_WEIGHTS) for name in names)  # PEFT's place for one not called `default`
    weights = weights or next((name for name in adapters if fs.is_file(fs.join(folder, name))), None)
    return {key: fs.join(folder, name) for key, name in {"model": weights, **models, **files}.items() if name}


def training_checkpoint(folder: str, members: Mapping[str, str], opened: Mapping[str, Checkpoint]) -> Checkpoint:
    def make_root(_: Structure, roots: list[Node]) -> Node:
        nodes = dict(zip(opened, roots, strict=True))
        return ["dict", *(part for key in members for part in (key, nodes.get(key)))]

    checkpoint = combined(folder, "training folder", list(opened.values()), make_root)
    checkpoint.has_entry_files = True
    return checkpoint

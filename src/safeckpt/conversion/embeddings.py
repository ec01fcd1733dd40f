"""Converting the model in a sentence-transformers folder or checkpoint, whose weights are several files."""

import os
import re

from safeckpt.errors import CheckpointError
from safeckpt.format.index import EMBEDDING_MODULES, WEIGHT_NAMES
from safeckpt.format.manifest import MANIFEST, SECOND_PLACE, STATE_FOLDER
from safeckpt.storage import fs
from safeckpt.tensorio.read.checkpoint import Checkpoint

_OF_TRAINING = re.compile(
    rf"({STATE_FOLDER}/|{SECOND_PLACE}/|checkpoint[-_]|global_step|_safeckpt|\.).*|{MANIFEST}|safeckpt_.*"
    r"|trainer_state\.json|training_args\.bin|(optimizer|scheduler|scaler)\.(pt|bin)|rng_state.*"
)


def holds_embedding_model(folder: str | None) -> bool:
    return folder is not None and fs.is_file(fs.join(folder, EMBEDDING_MODULES))


def files_of_model(checkpoint: Checkpoint) -> tuple[list[str], list[str]]:
    """Those with a module's weights, and the others that are not only for training."""
    assert checkpoint.folder is not None
    if checkpoint.manifest is not None and "model" in checkpoint.manifest.places:
        raise CheckpointError(
            "its weights are sharded, and only the live model knows which file each belongs in. Build the model, and "
            "call safeckpt.load_into(model, checkpoint) and safeckpt.save(model, folder).",
            path=checkpoint.folder,
        )
    names = [name for name in fs.files_in(checkpoint.folder) if not _OF_TRAINING.fullmatch(name)]
    weights = {
        os.path.dirname(name): name
        for usual in reversed(WEIGHT_NAMES)
        for name in names
        if os.path.basename(name) == usual
    }
    is_weights = re.compile(r"(.*/)?(pytorch_|adapter_)?model(-.*)?\.(safetensors|bin)(\.index\.json)?").fullmatch
    return list(weights.values()), [name for name in names if not is_weights(name)]


def name_prefix_in(checkpoint: Checkpoint) -> str:
    """What the keys have, and the names that other readers see lack."""
    for child in checkpoint.structure.children(checkpoint.root):
        if checkpoint.structure.is_tensor(child.node):
            name = checkpoint.entries[checkpoint.structure.data(child.node)[1]].name
            if child.label.endswith(f".{name}"):
                return child.label.removesuffix(name)
    return ""

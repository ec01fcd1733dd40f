"""Finding the run in a folder that anyone may have written."""

import os
import re

from safeckpt.commit.in_place import is_leftover
from safeckpt.errors import CheckpointError, some_of
from safeckpt.layouts.detect import detect
from safeckpt.runs.run_dir import RunDir
from safeckpt.storage import fs
from safeckpt.tensorio import in_flight

# What scripts call the folders that they give to Accelerate's save_state.
_HANDMADE = ("step_", "step-", "epoch_", "epoch-")
_LOOSE = re.compile(r"\.ckpt$|(checkpoint|ckpt|step|epoch|iter|last).*\.(pt|pth|bin|safetensors)$")


def runs_in(root: str) -> list[RunDir]:
    """The numbered checkpoints that `root` holds, for reading. Several, if scripts have named them in several ways."""
    in_flight.wait_for(root)
    # Accelerate's automatic names have an underscore, and lie in a subfolder of its project.
    for place, prefix in ((root, "checkpoint-"), (root, "checkpoint_"), (fs.join(root, "checkpoints"), "checkpoint_")):
        if (run := RunDir(place, prefix)).checkpoints():
            return [run]
    runs = (RunDir(root, prefix) for prefix in _HANDMADE)
    found = [run for run in runs if any(detect(path).is_finished for _, path in run.checkpoints())]
    return found or [RunDir(root)]


def refuse_unordered(root: str) -> None:
    """For a folder in which `latest` has found nothing, which must not pass for a new run's if it has checkpoints."""
    if detect(root).is_training:
        raise CheckpointError("this is one checkpoint. Pass the folder of the run, which holds it.", path=root)
    inner = (fs.join(folder, name) for folder in (root, fs.join(root, "checkpoints")) for name in fs.names_in(folder))
    if found := sorted(
        name
        for path in inner
        if not (name := os.path.basename(path)).startswith((".", "_"))
        and (_LOOSE.search(name) or (detect(path).is_training and not is_leftover(path)))
    ):
        raise CheckpointError(
            f"it holds {some_of(found, 3)}, and their order is not known. Only folders called checkpoint-N, "
            "checkpoint_N, step_N or epoch_N are ordered. Choose one yourself.",
            path=root,
        )

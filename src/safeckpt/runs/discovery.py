"""Finding the run in a folder that anyone may have written. Whoever chooses a checkpoint starts here."""

import os
import re
from collections.abc import Iterator

from safeckpt.commit.folders import holds_only_user_files
from safeckpt.commit.in_place import is_leftover
from safeckpt.errors import CheckpointError, Problem, some_of
from safeckpt.layouts.detect import detect
from safeckpt.layouts.other_tools import other_tool_in, readable_names_in
from safeckpt.runs.run_dir import RunDir
from safeckpt.runtime.log import logger
from safeckpt.storage import fs
from safeckpt.storage.common.names import QUARANTINE
from safeckpt.tensorio import in_flight

# What scripts call the folders that they give to Accelerate's save_state.
_HANDMADE = ("step_", "step-", "epoch_", "epoch-")
_CHECKPOINT_WORDS = "checkpoint|ckpt|step|epoch|iter|last"
_LOOSE = re.compile(rf"\.ckpt$|({_CHECKPOINT_WORDS}).*\.(pt|pth|pth\.tar|bin|safetensors)$", re.IGNORECASE)
# These may as well be a finished model, or data.
_PERHAPS_LOOSE = re.compile(r"\.(pt|pth|pth\.tar|safetensors|nemo|keras|h5|pdparams)$|model.*\.bin$", re.IGNORECASE)
_TELLING_FOLDER = re.compile(rf"{_CHECKPOINT_WORDS}|best|save|model|snapshot|^\d+$", re.IGNORECASE)
_MOST_NAMED = 5


def runs_in(root: str) -> list[RunDir]:
    """The numbered checkpoints that `root` holds, for reading. Several, if scripts have named them in several ways."""
    in_flight.wait_for(root)
    # Accelerate's automatic names have an underscore, and lie in a subfolder of its project.
    for place, prefix in ((root, "checkpoint-"), (root, "checkpoint_"), (fs.join(root, "checkpoints"), "checkpoint_")):
        if (run := RunDir(place, prefix)).has_checkpoints():
            return [run]
    runs = (RunDir(root, prefix) for prefix in _HANDMADE)
    found = [run for run in runs if any(detect(path).is_finished for _, path in run.checkpoints())]
    return found or [RunDir(root)]


def run_in(root: str) -> RunDir:
    run, *rivals = runs_in(root)
    if rivals:
        kinds = some_of([f"{each.prefix}N" for each in (run, *rivals)])
        raise CheckpointError(f"it holds {kinds}, and which is the newest is not known. Choose one.", path=root)
    return run


def without_emptied(checkpoints: list[tuple[int, str]]) -> Iterator[tuple[int, str]]:
    """Retention leaves the folder of an old checkpoint if others have put files in it. That is no checkpoint."""
    is_old = False
    for step, path in checkpoints:
        is_bare = holds_only_user_files(path) and not detect(path).is_training
        if not (is_bare and is_old):
            yield step, path
        is_old = is_old or not is_bare


def _strays(root: str) -> Iterator[tuple[Problem, bool]]:
    """What looks like a checkpoint and is in no run, each with whether it surely is one."""
    by_path = "To go on from it, call safeckpt.load_into(state, path), and set the step yourself."
    if detect(root).is_training:
        yield Problem("stray", root, "this is one checkpoint.", "Pass the folder of the run, which holds it."), True
        return
    if other := other_tool_in(root, [name for name in readable_names_in(root) if _is_of_dcp(name)]):
        yield other, True
    for folder in (root, fs.join(root, "checkpoints")):
        for name in sorted(name for name in readable_names_in(folder) if not name.startswith((".", "_"))):
            path, inner = fs.join(folder, name), readable_names_in(fs.join(folder, name))
            if name == QUARANTINE and inner:
                advice = "To go on from one of those, move it back into the run's folder."
                yield Problem("stray", path, "it holds quarantined checkpoints.", advice), False
            elif other := other_tool_in(path, inner) if inner and path != fs.join(root, "checkpoints") else None:
                yield other, True
            elif _LOOSE.search(name) or (inner and detect(path).is_training and not is_leftover(path)):
                yield Problem("stray", path, "it is not named as a checkpoint of this run.", by_path), True
            elif _PERHAPS_LOOSE.search(name) or (
                _TELLING_FOLDER.search(name) and any(map(_PERHAPS_LOOSE.search, inner))
            ):
                yield Problem("stray", path, "it may be a checkpoint.", by_path), False


def _is_of_dcp(name: str) -> bool:
    return name.endswith((".metadata", ".distcp"))


def warn_of_strays(root: str) -> None:
    """Before a run starts from scratch in `root`."""
    if found := sorted((problem for problem, _ in _strays(root)), key=lambda problem: problem.code == "stray"):
        lines = [problem.message for problem in found[:_MOST_NAMED]]
        lines += [f"And {len(found) - _MOST_NAMED} more."] * (len(found) > _MOST_NAMED)
        lines += dict.fromkeys(problem.advice for problem in found)
        logger.warning("%s has no checkpoint to resume from, so a run starts from scratch. %s", root, " ".join(lines))


def refuse_unordered(root: str) -> None:
    """For a folder in which nothing was found, and which must not pass for a new run's if it surely has checkpoints."""
    if not (found := [problem for problem, is_sure in _strays(root) if is_sure]):
        return
    if named := next((problem for problem in found if problem.code != "stray" or problem.path == root), None):
        raise CheckpointError(named.reason, path=named.path, advice=named.advice)
    raise CheckpointError(
        f"it holds {some_of([os.path.basename(problem.path or '') for problem in found], 3)}, and their order is not "
        "known. Only folders called checkpoint-N, checkpoint_N, step_N or epoch_N are ordered. Choose one yourself.",
        path=root,
    )

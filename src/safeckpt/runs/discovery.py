"""Finding the run in a folder that anyone may have written. Whoever chooses a checkpoint starts here."""

from collections.abc import Iterator

from safeckpt.commit.folders import holds_only_user_files
from safeckpt.errors import CheckpointError, some_of
from safeckpt.layouts.detect import detect
from safeckpt.layouts.trainer import TrainerCheckpoint
from safeckpt.runs.run_dir import RunDir
from safeckpt.storage import fs
from safeckpt.tensorio import in_flight

# What scripts call the folders that they give to Accelerate's save_state.
_HANDMADE = ("step_", "step-", "epoch_", "epoch-")
# DeepSpeed's own. One such folder in a Trainer's checkpoint is only a part of that.
_ZERO_TAG = "global_step"


def runs_in(root: str) -> list[RunDir]:
    """The numbered checkpoints that `root` holds, for reading. Several, if scripts have named them in several ways."""
    in_flight.wait_for(root)
    # Accelerate's automatic names have an underscore, and lie in a subfolder of its project.
    for place, prefix in ((root, "checkpoint-"), (root, "checkpoint_"), (fs.join(root, "checkpoints"), "checkpoint_")):
        run = RunDir(place, prefix)
        if run.has_checkpoints() and (prefix == "checkpoint-" or any(_is_begun(path) for _, path in run.checkpoints())):
            return [run]
    runs = (RunDir(root, prefix) for prefix in (*_HANDMADE, *[_ZERO_TAG] * _may_be_zeros(root)))
    found = [run for run in runs if any(detect(path).is_finished for _, path in run.checkpoints())]
    return found or [RunDir(root)]


def _may_be_zeros(root: str) -> bool:
    return RunDir(root, _ZERO_TAG).has_checkpoints() and not isinstance(detect(root), TrainerCheckpoint)


def _is_begun(path: str) -> bool:
    """Whether it has any file of a checkpoint, as opposed to only samples or logs."""
    try:
        return (layout := detect(path)).is_training or layout.has_checkpoint_files
    except FileNotFoundError:  # a live run has just removed it
        return True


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
        is_bare = holds_only_user_files(path) and not _is_begun(path)
        if not (is_bare and is_old):
            yield step, path
        is_old = is_old or not is_bare

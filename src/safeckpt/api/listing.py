"""`checkpoints`."""

from safeckpt.runs.discovery import run_in
from safeckpt.runs.listing import CheckpointInfo, list_run
from safeckpt.storage.locations import PathOrFile, StorageOptions, folder_path


def checkpoints(root: PathOrFile, *, storage_options: StorageOptions = None) -> list[CheckpointInfo]:
    """The checkpoints of the run in `root`, oldest first. Empty if it holds none, or does not exist.

    It reads no tensor data, so it does not find damage, as `latest` and `verify` do. It warns of folders that it leaves
    out as incomplete. It also works on the output of a Trainer and of Accelerate, with or without safeckpt.
    """
    return list_run(run_in(folder_path(root, storage_options)))

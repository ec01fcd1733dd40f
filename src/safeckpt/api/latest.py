"""`latest`."""

from functools import partial

from safeckpt.errors import CheckpointError, some_of
from safeckpt.runs.discovery import runs_in
from safeckpt.runs.selection import probe_files, select
from safeckpt.storage.locations import PathOrFile, StorageOptions, folder_path


def latest(root: PathOrFile, *, progress: bool | None = None, storage_options: StorageOptions = None) -> str | None:
    """The path of the newest valid checkpoint in `root`. None if `root` holds no checkpoint, or does not exist.

    It checks every checksum, warns of what it skips, and changes nothing. It also works on the output of a
    Trainer and of Accelerate's automatic naming, with or without safeckpt.

    Raises:
        CorruptCheckpointError: There are checkpoints, and each is damaged, half written or NaN.
    """
    run, *rivals = runs_in(folder_path(root, storage_options))
    if rivals:
        kinds = some_of([f"{each.prefix}N" for each in (run, *rivals)])
        raise CheckpointError(f"it holds {kinds}, and which is the newest is not known. Choose one.", path=run.root)
    selection = select(run.root, run.checkpoints, partial(probe_files, progress=progress))
    selection.report_skipped()
    return chosen[1] if (chosen := selection.or_raise()) else None

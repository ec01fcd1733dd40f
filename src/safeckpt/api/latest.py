"""`latest`."""

from functools import partial

from safeckpt.runs.discovery import run_in
from safeckpt.runs.selection import probe_files, select
from safeckpt.runs.strays import warn_of_strays
from safeckpt.storage.locations import PathOrFile, StorageOptions, folder_path


def latest(root: PathOrFile, *, progress: bool | None = None, storage_options: StorageOptions = None) -> str | None:
    """The path of the newest valid checkpoint in `root`. None if `root` holds no checkpoint, or does not exist.

    It checks every checksum, warns of what it skips, and changes nothing. It also works on the output of a
    Trainer and of Accelerate's automatic naming, with or without safeckpt.

    Raises:
        CorruptCheckpointError: There are checkpoints, and each is damaged, half written or NaN.
    """
    if (path := newest_valid(folder := folder_path(root, storage_options), progress)) is None:
        warn_of_strays(folder)
    return path


def newest_valid(root: str, progress: bool | None) -> str | None:
    selection = select(root, lambda: run_in(root).checkpoints(), partial(probe_files, progress=progress))
    selection.report_skipped()
    return chosen[1] if (chosen := selection.or_raise()) else None

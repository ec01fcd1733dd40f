"""Choosing the checkpoint to resume from, and `latest`. No torch."""

import logging
import math
from collections.abc import Mapping

from safeckpt.commit import in_place
from safeckpt.errors import CheckpointError, CorruptCheckpointError, some_of
from safeckpt.format.manifest import MANIFEST
from safeckpt.layouts.check import Examination
from safeckpt.layouts.framework import is_stock
from safeckpt.layouts.native import ALL, has_manifest
from safeckpt.runs.run_dir import RunFolder
from safeckpt.runtime.progress import shown
from safeckpt.storage import fs
from safeckpt.storage.common.retrying import retrying
from safeckpt.storage.locations import PathOrFile, StorageOptions, path_of, resolve
from safeckpt.tensorio import in_flight

logger = logging.getLogger("safeckpt")

# A live run may remove each checkpoint while we read it.
_ATTEMPTS = 10
# What scripts call the folders that they give to Accelerate's save_state.
_HANDMADE = ("step_", "step-", "epoch_", "epoch-")


def root_path(root: PathOrFile) -> str:
    path = path_of(root)
    if path is None:
        raise TypeError(f"root takes the path of a folder, not a {type(root).__name__}.")
    return path


def thorough_fault(path: str, step: int | None, share: slice = ALL) -> str | None:
    """Why a checkpoint is of no use, as far as reading every byte shows."""
    try:
        return retrying(lambda: next((each.message for each in Examination(path, step, share=share).faults()), None))
    except FileNotFoundError as error:
        return str(error)


def none_usable(root: str, faults: Mapping[int, str], *notes: str, by_hand: str = "resume(step=...)") -> Exception:
    any_nan = any("NaN" in fault for fault in faults.values())
    pick = f", or take one with NaN parameters by {by_hand}" * any_nan
    advice = f"Restore one from a copy{pick}. To start afresh, move them away."
    listed = list(faults.values())[:10]
    return CorruptCheckpointError(
        "\n  ".join([f"{root}: none of its {len(faults)} checkpoints is usable.", *listed, *notes, advice])
    )


def warn_of_fallback(faults: Mapping[int, str], step: int, path: str) -> None:
    logger.warning(
        "%s %s is the newest sound checkpoint, so %d steps are lost.",
        " ".join(faults.values()),
        path,
        max(faults) - step,
    )


def latest(root: PathOrFile, *, progress: bool | None = None, storage_options: StorageOptions = None) -> str | None:
    """The path of the newest sound checkpoint in `root`. None if `root` holds no checkpoint, or does not exist.

    It checks every checksum, warns of what it passes over, and changes nothing. It serves the output of a
    Trainer and of Accelerate's automatic naming too, with or without safeckpt.

    Raises:
        CorruptCheckpointError: There are checkpoints, and each is damaged, half written or NaN.
    """
    folder, *rivals = runs_in(root_path(resolve(root, storage_options)))
    if rivals:
        kinds = some_of([f"{each.prefix}N" for each in (folder, *rivals)])
        raise CheckpointError(f"it holds {kinds}, and which is the newest is not known. Choose one.", path=folder.root)
    found = newest_sound(folder, progress)
    return None if found is None else found[1]


def runs_in(root: str) -> list[RunFolder]:
    """The numbered checkpoints that `root` holds, for reading. Several, if scripts have named them in several ways."""
    in_flight.wait_for(root)
    # Accelerate's automatic names have an underscore, and lie in a subfolder of its project.
    for place, prefix in ((root, "checkpoint-"), (root, "checkpoint_"), (fs.join(root, "checkpoints"), "checkpoint_")):
        if (folder := RunFolder(place, prefix)).checkpoints():
            return [folder]
    folders = (RunFolder(root, prefix) for prefix in _HANDMADE)
    found = [each for each in folders if any(has_manifest(p) or is_stock(p) for p in each.checkpoints().values())]
    return found or [RunFolder(root)]


def newest_sound(
    folder: RunFolder, progress: bool | None, at_most: float = math.inf, share: slice = ALL
) -> tuple[int, str] | None:
    """Its step and its path, as far as this `share` of the files shows."""
    in_flight.wait_for(folder.root)
    for _ in range(_ATTEMPTS):
        try:
            checkpoints = {step: path for step, path in folder.checkpoints().items() if step <= at_most}
        except FileNotFoundError:
            return None
        faults: dict[int, str] = {}
        for step, path in checkpoints.items():
            before = _identity(path)
            with shown("Checking", path, progress):
                fault = thorough_fault(path, step, share)
            if fault is None:
                if faults:
                    warn_of_fallback(faults, step, path)
                return step, path
            if _identity(path) != before or not fs.exists(path) or in_place.is_leftover(path):
                break
            faults[step] = fault
        else:
            if faults:
                raise none_usable(folder.root, faults, by_hand="its path")
            return None
    raise CheckpointError("its checkpoints are removed faster than they can be read. Keep more.", path=folder.root)


def _identity(path: str) -> object:
    """Changes when the checkpoint is replaced or removed."""
    return fs.info(path), fs.info(fs.join(path, MANIFEST))

"""`verify`."""

from safeckpt.errors import CorruptCheckpointError, some_of
from safeckpt.layouts import framework, hub, huggingface
from safeckpt.layouts.files.checks import Checker, VerifyReport
from safeckpt.layouts.native import current, damage_in, has_manifest
from safeckpt.runtime.progress import shown
from safeckpt.storage import fs
from safeckpt.storage.locations import PathOrFile, StorageOptions, path_of, resolve, retrying_paths
from safeckpt.tensorio import in_flight


def verify(f: PathOrFile, *, progress: bool | None = None, storage_options: StorageOptions = None) -> VerifyReport:
    """Read and check every byte of a checkpoint. Damage is reported, not raised."""
    f = resolve(f, storage_options)
    return retrying_paths(lambda: _verified(f, progress), f)


def _verified(f: PathOrFile, progress: bool | None) -> VerifyReport:
    checker = Checker()
    path = None if hub.is_named_by(f) else path_of(f)
    if path is not None:
        in_flight.wait_for(path)
    with shown("Checking", f, progress):
        if path is None or not fs.is_folder(path):
            checker.check(f)
            return checker.report()
        try:
            _check_folder(checker, huggingface.behind_cache_entry(path))
        except CorruptCheckpointError as error:
            checker.note(error)
    return checker.report()


def _check_folder(checker: Checker, folder: str) -> None:
    if has_manifest(folder) or framework.has_lost_its_manifest(folder):
        checker.problems += damage_in(current(folder), configs=True)
        return
    names = fs.listdir(folder)
    is_stock = framework.is_stock(folder) or framework.is_cut_off(folder)
    members = huggingface.training_members(folder, need_weights=not is_stock)
    for file in members.values() or [huggingface.weights_in(folder)]:
        checker.check(file)
    checker.check_configs(folder)
    if is_stock and (members or framework.is_cut_off(folder)):
        checker.check_beside(folder)
        checker.problems += [fault.message for fault in framework.gaps_in(folder, exact=False)]
    if inner := [name for name in names if name.startswith("checkpoint")]:
        checker.unchecked.append(
            f"{folder}: only its own weights were checked, not {some_of(inner, 2)}. For a run, use doctor."
        )

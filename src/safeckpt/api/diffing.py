"""`diff`."""

import re

from safeckpt.conversion.differences import Difference, DiffReport, differences
from safeckpt.errors import UnsafePickleError, UnsupportedValueError
from safeckpt.format.manifest import STATE_FOLDER
from safeckpt.layouts.detect import detect
from safeckpt.layouts.native import checksum_of_file
from safeckpt.layouts.opening import open_checkpoint, under
from safeckpt.layouts.trainer import ARGUMENTS, GUARD_FILES
from safeckpt.runtime.progress import shown
from safeckpt.storage import fs
from safeckpt.storage.locations import PathOrFile, StorageOptions, resolve
from safeckpt.tensorio.read.checkpoint import Checkpoint

# Not Accelerate's sampler, nor another save's files.
_TENSOR_FILE = re.compile(r"(?!sampler|global_step|checkpoint[-_]|[._]).*\.(safetensors|bin|pt|pth|ckpt)")


def diff(
    a: PathOrFile,
    b: PathOrFile,
    *,
    entry: str | None = None,
    progress: bool | None = None,
    storage_options: StorageOptions = None,
) -> DiffReport:
    """Compare two checkpoints by dotted path, streaming. Format, layout, ties and key order do not count.

    With `entry`, only that part is compared. A checkpoint that lacks it stands for it whole, so `entry="model"`
    compares a training checkpoint with bare weights.
    """
    a, b = resolve(a, storage_options), resolve(b, storage_options)
    with (
        shown("Comparing", a, progress),
        open_checkpoint(a, wanted=under(entry)) as left,
        open_checkpoint(b, wanted=under(entry)) as right,
    ):
        sides = left, right
        is_bare = [bool(entry) and _lacks(side, entry or "") for side in sides]
        # Where both are bare, the entry is the start of dotted keys.
        ours, theirs = (
            side.root if bare and not all(is_bare) else side.structure.subtree(entry or "")
            for side, bare in zip(sides, is_bare, strict=True)
        )
        report = differences(left, ours, right, theirs)
        if left.has_entry_files and right.has_entry_files and (entry or "model") == "model":
            _add_further_weights(report, left, right)
        return report


def _add_further_weights(report: DiffReport, left: Checkpoint, right: Checkpoint) -> None:
    """Their paths start with the file's name."""
    ours, theirs = _further_weights(left), _further_weights(right)
    report.only_in_a.extend(name for name in ours if name not in theirs)
    report.only_in_b.extend(name for name in theirs if name not in ours)
    for name in (name for name in ours if name in theirs):
        try:
            with open_checkpoint(ours[name]) as a, open_checkpoint(theirs[name]) as b:
                found = differences(a, a.root, b, b.root)
        except (UnsafePickleError, UnsupportedValueError):
            is_same = checksum_of_file(ours[name]) == checksum_of_file(theirs[name])
            found = DiffReport([], [], {} if is_same else {"": Difference("the bytes differ")})
        report.only_in_a.extend(f"{name}:{path}" for path in found.only_in_a)
        report.only_in_b.extend(f"{name}:{path}" for path in found.only_in_b)
        report.changed.update({f"{name}:{path}".removesuffix(":"): each for path, each in found.changed.items()})


def _further_weights(checkpoint: Checkpoint) -> dict[str, str]:
    """The files of tensors in a training checkpoint that are no entry's, as a save hook or a subclass writes them."""
    folder = checkpoint.folder or checkpoint.name
    layout = detect(folder)
    known = {*layout.files.values(), *(name for part in checkpoint.parts for name in part.files)}
    engines = tuple(fs.relative(fs.join(each.folder, name), folder) for each in layout.engines for name in each.names)
    paths = {name: fs.join(folder, name) for name in fs.files_in(folder) if _TENSOR_FILE.fullmatch(name)}
    return {
        name: path
        for name, path in paths.items()
        if path not in known
        and name not in (*engines, *GUARD_FILES, ARGUMENTS)
        and not name.startswith(f"{STATE_FOLDER}/")
    }


def _lacks(checkpoint: Checkpoint, entry: str) -> bool:
    """Bare weights may have keys that start like the entry, as Llama's do with `model.`. That is not having it."""
    top = checkpoint.structure.by_label(checkpoint.root)
    return not checkpoint.has_entry_files and entry.partition(".")[0] not in top

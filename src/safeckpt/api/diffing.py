"""`diff`."""

from safeckpt.conversion.differences import DiffReport, differences
from safeckpt.layouts.opening import open_checkpoint, under
from safeckpt.runtime.progress import shown
from safeckpt.storage.locations import PathOrFile, StorageOptions, resolve
from safeckpt.tensorio.read.checkpoint import Checkpoint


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
        return differences(left, ours, right, theirs)


def _lacks(checkpoint: Checkpoint, entry: str) -> bool:
    """Bare weights may have keys that start like the entry, as Llama's do with `model.`. That is not having it."""
    top = checkpoint.structure.by_label(checkpoint.root)
    return not checkpoint.has_entry_files and entry.partition(".")[0] not in top

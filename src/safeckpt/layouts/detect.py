"""Which layout a path has. A new layout is a new module, and a line here."""

from safeckpt.layouts import hub
from safeckpt.layouts.accelerate import AccelerateCheckpoint
from safeckpt.layouts.base import Layout, Listing
from safeckpt.layouts.huggingface import WeightsFolder
from safeckpt.layouts.native import NativeCheckpoint
from safeckpt.layouts.sharded import ShardedCheckpoint
from safeckpt.layouts.single_file import SingleFile
from safeckpt.layouts.trainer import TrainerCheckpoint
from safeckpt.storage import fs
from safeckpt.storage.locations import PathOrFile, path_of

# The first that matches wins. The last matches any folder.
FOLDER_LAYOUTS: tuple[type[Layout], ...] = (
    NativeCheckpoint,
    ShardedCheckpoint,
    AccelerateCheckpoint,
    TrainerCheckpoint,
    WeightsFolder,
)


def detect(f: PathOrFile) -> Layout:
    """What is missing counts as a file, which cannot be opened. This waits for no save, since saves call it too."""
    if (path := path_of(f)) is None or not fs.is_folder(path):
        return SingleFile(f)
    listing = Listing(hub.behind_cache_entry(path))
    return next(layout for layout in (kind(listing) for kind in FOLDER_LAYOUTS) if layout.matches())

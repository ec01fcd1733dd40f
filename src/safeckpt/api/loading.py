"""`load`."""

from typing import Any

from safeckpt.core.devices import MapLocation, Placement
from safeckpt.core.rebuild import Rebuilder
from safeckpt.engine.checkpoint import open_checkpoint
from safeckpt.engine.materialize import read_values
from safeckpt.storage.places import Place

_UNPICKLER_ARGUMENTS = ("encoding", "errors", "fix_imports", "buffers")


def load(
    f: Place,
    map_location: MapLocation = None,
    pickle_module: Any = None,
    *,
    verify: bool = True,
    mmap: bool | None = False,
    weights_only: bool | None = None,
    **pickle_load_args: Any,
) -> Any:
    """Load a checkpoint, in place of `torch.load`. The tensors own their memory.

    Args:
        f: A path or a binary file object.
        map_location: By default, what was saved from the CPU stays there, and what was saved from an
            accelerator goes to `local_device()`. Takes every form that `torch.load` does, and "local".
        verify: False skips the checksums.

    The other arguments are those of `torch.load`. They have no effect, and none unlocks pickle.

    Raises:
        CorruptCheckpointError: The file is damaged.
        UnsupportedValueError: It needs a class that this process has not imported or registered.
    """
    for name in pickle_load_args:
        if name not in _UNPICKLER_ARGUMENTS:
            raise TypeError(f"load() got an unexpected keyword argument {name!r}")
    with open_checkpoint(f, verify=verify) as checkpoint:
        tree = checkpoint.read_tree()
        values = read_values(checkpoint, range(len(checkpoint.entries)), Placement(map_location))
    return Rebuilder(checkpoint.name, tree, checkpoint.entries, values).build(tree.root)

"""Recognizing the checkpoints that no layout reads, so that they are taken neither for damage nor for nothing."""

import re

from safeckpt.errors import OTHER_TOOL, Problem
from safeckpt.storage import fs

# The tool, a file that only it writes, and how to make one file of its folder.
_TOOLS = (
    (
        "torch.distributed.checkpoint (DCP)",
        re.compile(r"(__\d+)?\.metadata|.*\.distcp"),
        "python -m torch.distributed.checkpoint.format_utils dcp_to_torch",
    ),
    ("DeepSpeed", re.compile(r".*_(model|optim)_states\.pt"), "zero_to_fp32.py"),
    ("Megatron", re.compile(r"mp_rank_\d\d(_\d+)*"), "its own converter"),
    ("Orbax", re.compile(r"_CHECKPOINT_METADATA"), "its own converter"),
)
# They may lie a level down, as in `model/` and `optimizer/`. A folder of more than this many holds something else.
_MOST_SUBFOLDERS = 16


def other_tool_in(folder: str, names: list[str]) -> Problem | None:
    inner = names if len(names) <= _MOST_SUBFOLDERS else ()
    held = [*names, *(each for name in inner for each in readable_names_in(fs.join(folder, name)))]
    for tool, pattern, converter in _TOOLS:
        if any(map(pattern.fullmatch, held)):
            advice = (
                f"To go on from it, load it with that tool and save once with safeckpt, or convert it with {converter} "
                "and call safeckpt.load_into."
            )
            return Problem(OTHER_TOOL, folder, f"{tool} wrote it, in a layout that safeckpt does not read.", advice)
    return None


def readable_names_in(folder: str) -> list[str]:
    """For a look around, which may come upon another user's folder, or `lost+found`."""
    try:
        return fs.names_in(folder)
    except PermissionError:
        return []

"""Recognizing the checkpoints that no layout reads or no resume finds, lest they pass for damage or for nothing."""

import re

from safeckpt.errors import OTHER_TOOL, Problem
from safeckpt.storage import fs

_NOT_READ = (
    "in a layout that safeckpt does not read",
    "To go on from it, load it with that tool and save once with safeckpt.",
)
_NOT_FOUND = (
    "and no resume finds it under this name",
    "To go on from it, call safeckpt.load_into(state, path) with the folder that has its files, and set the step "
    "yourself.",
)
# The tool, a file that only it writes, and what to say.
_TOOLS = (
    ("torch.distributed.checkpoint (DCP)", re.compile(r"(__\d+)?\.metadata|.*\.distcp"), _NOT_FOUND),
    ("DeepSpeed", re.compile(r".*_(model|optim)_states\.pt"), _NOT_FOUND),
    ("FSDP", re.compile(r".*world_size_\d+_rank_\d+\.pt"), _NOT_FOUND),
    ("Megatron", re.compile(r"mp_rank_\d\d(_\d+)*"), _NOT_READ),
    ("Orbax", re.compile(r"_CHECKPOINT_METADATA"), _NOT_READ),
)
# They may lie a level down, as in `model/` and `optimizer/`. A folder of more than this many holds something else.
_MOST_SUBFOLDERS = 16


def other_tool_in(folder: str, names: list[str]) -> Problem | None:
    inner = names if len(names) <= _MOST_SUBFOLDERS else ()
    held = [*names, *(each for name in inner for each in readable_names_in(fs.join(folder, name)))]
    for tool, pattern, (fact, advice) in _TOOLS:
        if any(map(pattern.fullmatch, held)):
            return Problem(OTHER_TOOL, folder, f"{tool} wrote it, {fact}.", advice)
    return None


def readable_names_in(folder: str) -> list[str]:
    """For a look around, which may come upon another user's folder, or `lost+found`."""
    try:
        return fs.names_in(folder)
    except PermissionError:
        return []

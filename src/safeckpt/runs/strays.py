"""What looks like a checkpoint and is in no run. Nothing starts from scratch beside one in silence."""

import os
import re
from collections import deque
from collections.abc import Iterator

from safeckpt.commit.in_place import is_leftover
from safeckpt.errors import CheckpointError, Problem, some_of
from safeckpt.layouts.detect import detect
from safeckpt.layouts.other_tools import other_tool_in, readable_names_in
from safeckpt.runtime.log import logger
from safeckpt.storage import fs
from safeckpt.storage.common.names import QUARANTINE

_WORDS = "checkpoint|ckpt|step|epoch|iter|last"
_LOOSE = re.compile(rf"\.ckpt$|({_WORDS}).*\.(pt|pth|pth\.tar|bin|safetensors)$", re.IGNORECASE)
# These may as well be a finished model, or data.
_WEIGHTS = re.compile(r"\.(pt|pth|pth\.tar|safetensors|nemo|keras|h5|pdparams|pyth)$|model.*\.bin$", re.IGNORECASE)
_PACKED = re.compile(r"(checkpoint|ckpt).*\.(tar|gz|tgz|zip|pkl|pickle|th|index|msgpack|npz)$", re.IGNORECASE)
_TELLING_FOLDER = re.compile(rf"{_WORDS}|best|save|model|snapshot|weights|^\d+$", re.IGNORECASE)
# Lightning's lie three folders down. A root may also be a whole project, with its data.
_DEEPEST, _MOST_LISTINGS = 3, 100
_MOST_NAMED = 5
_STRAY = "stray"
_BY_PATH = "To go on from it, call safeckpt.load_into(state, path), and set the step yourself."


def _strays(root: str) -> Iterator[tuple[Problem, bool]]:
    """Each with whether it surely is a checkpoint, and of this folder's run."""
    if detect(root).is_training:
        yield (
            Problem(_STRAY, root, "this is one checkpoint.", f"Pass the folder of the run, which holds it. {_BY_PATH}"),
            True,
        )
        return
    deeper = deque[tuple[str, list[str], int]]()
    for folder in (root, usual := fs.join(root, "checkpoints")):
        for name in _visible(readable_names_in(folder)):
            if (path := fs.join(folder, name)) == usual:
                continue
            inner = readable_names_in(path)
            if name == QUARANTINE and inner:
                advice = "To go on from one of those, move it back into the run's folder."
                yield Problem(_STRAY, path, "it holds quarantined checkpoints.", advice), False
            elif inner and (other := other_tool_in(path, inner)):
                yield other, True
            elif _LOOSE.search(name) or (inner and detect(path).is_training and not is_leftover(path)):
                yield Problem(_STRAY, path, "it is not named as a checkpoint of this run.", _BY_PATH), True
            elif _WEIGHTS.search(name) or _PACKED.search(name):
                yield _perhaps(path), False
            elif inner and not is_leftover(path):
                deeper.append((path, _visible(inner), 1))
    yield from ((_perhaps(path), False) for path in _further_down(deeper))


def _further_down(folders: deque[tuple[str, list[str], int]]) -> Iterator[str]:
    """One file of each folder that has any."""
    listings = 0
    while folders:
        folder, names, depth = folders.popleft()
        is_telling = _TELLING_FOLDER.search(os.path.basename(folder))
        if found := [name for name in names if _LOOSE.search(name) or (is_telling and _WEIGHTS.search(name))]:
            yield fs.join(folder, found[-1])
        elif depth < _DEEPEST:
            inner = [fs.join(folder, name) for name in names if "." not in name][: _MOST_LISTINGS - listings]
            listings += len(inner)
            folders += ((path, _visible(readable_names_in(path)), depth + 1) for path in inner)


def _visible(names: list[str]) -> list[str]:
    return sorted(name for name in names if not name.startswith((".", "_")))


def _perhaps(path: str) -> Problem:
    return Problem(_STRAY, path, "it may be a checkpoint.", _BY_PATH)


def warn_of_strays(root: str, *, only_sure: bool = False) -> None:
    """Before a run starts from scratch in `root`."""
    found = [problem for problem, is_sure in _strays(root) if is_sure or not only_sure]
    if found := sorted(found, key=lambda problem: problem.code == _STRAY):
        lines = [problem.message for problem in found[:_MOST_NAMED]]
        lines += [f"And {len(found) - _MOST_NAMED} more."] * (len(found) > _MOST_NAMED)
        lines += dict.fromkeys(problem.advice for problem in found)
        logger.warning("%s has no checkpoint to resume from, so a run starts from scratch. %s", root, " ".join(lines))


def refuse_unordered(root: str) -> None:
    """For a folder in which nothing was found, and which must not pass for a new run's if it surely has checkpoints."""
    if not (found := [problem for problem, is_sure in _strays(root) if is_sure]):
        return
    if named := next((problem for problem in found if problem.code != _STRAY or problem.path == root), None):
        raise CheckpointError(named.reason, path=named.path, advice=named.advice)
    raise CheckpointError(
        f"it holds {some_of([os.path.basename(problem.path or '') for problem in found], 3)}, and their order is not "
        "known. Only folders called checkpoint-N, checkpoint_N, step_N or epoch_N are ordered. Choose one yourself.",
        path=root,
    )

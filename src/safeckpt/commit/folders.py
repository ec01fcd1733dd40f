"""What the committers of training checkpoints share."""

import itertools
import os
from abc import abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from typing import Protocol

from safeckpt.commit.protocol import Committer
from safeckpt.errors import CheckpointError
from safeckpt.format.manifest import MANIFEST, Manifest
from safeckpt.layouts.detect import detect
from safeckpt.layouts.native import read_manifest
from safeckpt.layouts.other_tools import other_tool_in
from safeckpt.runtime.log import logger
from safeckpt.storage import fs
from safeckpt.storage.common.interface import Fence
from safeckpt.storage.common.names import HIDDEN_FOLDER, PIN, QUARANTINE


class Destination(Protocol):
    root: str
    work_dir: str
    """Where the lock lies, and checkpoints while they are written or removed. On the root's file system."""
    is_named: bool
    """Whether the root is itself the one checkpoint, and may hold what other tools have saved there."""

    def path(self, step: int) -> str: ...

    def paths(self) -> list[str]:
        """Those that are there, and have the name of a checkpoint that we write."""


class FolderCommitter(Committer):
    writes_in_place = False
    """Whether files are written where they are to stay."""

    def __init__(self, destination: Destination, fence: Fence) -> None:
        self.destination, self.fence = destination, fence

    @abstractmethod
    def begin(self, step: int) -> str:
        """The folder that the files of a save go to."""

    @abstractmethod
    def remove(self, checkpoints: Sequence[Manifest], *, keep_user_files: bool) -> None:
        """One that is pinned meanwhile stays. `prune` may be removing the same ones."""

    @abstractmethod
    def _move(self, path: str, place: str) -> None: ...

    def quarantine(self, step: int, path: str) -> str:
        """Move a folder to where neither a resume nor retention looks, and return its new path."""
        self.fence()
        fs.make_folder(folder := fs.join(self.destination.work_dir, QUARANTINE), durable=True)
        suffixes = itertools.chain([""], (f"-{number}" for number in itertools.count(2)))
        places = (fs.join(folder, os.path.basename(self.destination.path(step)) + suffix) for suffix in suffixes)
        self._move(path, place := next(itertools.filterfalse(fs.exists, places)))
        return place

    def _evict(self, step: int) -> None:
        path = self.destination.path(step)
        logger.warning(
            "%s is not a checkpoint of this run, and was quarantined in %s.", path, self.quarantine(step, path)
        )


def hidden_in(folder: str) -> Iterator[tuple[str, int, str]]:
    """The stage, the step and the path of each hidden checkpoint."""
    matches = filter(None, map(HIDDEN_FOLDER.fullmatch, fs.names_in(folder)))
    return ((match["stage"], int(match["step"]), fs.join(folder, match[0])) for match in matches)


def is_pinned(path: str) -> bool:
    return fs.is_file(fs.join(path, PIN))


def is_of_other_tool(path: str) -> bool:
    return holds_no_known_files(path) and other_tool_in(path, fs.names_in(path)) is not None


def holds_only_user_files(path: str) -> bool:
    return holds_no_known_files(path) and other_tool_in(path, fs.names_in(path)) is None


def holds_no_known_files(path: str) -> bool:
    """None that a layout reads. The rest are a user's, or another tool's."""
    try:
        return not fs.is_link(path) and not detect(path).has_checkpoint_files
    except FileNotFoundError:  # a live run has just removed it
        return False


def replace_from(
    incoming: str, path: str, outdated: Collection[str], place: Callable[[str, str, Fence], None], fence: Fence
) -> None:
    """Put the checkpoint that is committed in `incoming` in place of the one around it. Readers prefer it meanwhile."""
    new = read_manifest(incoming)
    with suppress(CheckpointError):
        outdated = {*outdated, *read_manifest(path).files}
    fs.for_each(lambda file: fs.remove(file, fence), [fs.join(path, name) for name in set(outdated) - new.files.keys()])
    fs.remove(fs.join(path, MANIFEST), fence)
    for name in new.files:
        place(fs.join(incoming, name), fs.join(path, name), fence)
    for name in (*new.folders, ""):
        fs.sync_folder(fs.join(path, name))
    place(fs.join(incoming, MANIFEST), fs.join(path, MANIFEST), fence)
    fs.sync_folder(path)

"""What the committers of training checkpoints share."""

import itertools
import logging
import os
import re
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import Protocol

from safeckpt.commit.protocol import Committer
from safeckpt.format.manifest import Manifest
from safeckpt.layouts.detect import detect
from safeckpt.storage import fs
from safeckpt.storage.common.names import HIDDEN_FOLDER, QUARANTINE
from safeckpt.storage.lock import Lock

logger = logging.getLogger("safeckpt")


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

    def __init__(self, destination: Destination, lock: Lock) -> None:
        self.destination, self.lock = destination, lock

    @abstractmethod
    def begin(self, step: int) -> str:
        """The folder that the files of a save go to."""

    @abstractmethod
    def remove(self, checkpoints: Sequence[Manifest], *, keep_user_files: bool) -> None:
        """They are no checkpoints afterwards, though their room may be freed only by `recover`."""

    @abstractmethod
    def _move(self, path: str, place: str) -> None: ...

    def quarantine(self, step: int, path: str) -> str:
        """Move a folder to where neither a resume nor retention looks, and return its new path."""
        fs.make_folder(folder := fs.join(self.destination.work_dir, QUARANTINE), durable=True)
        suffixes = itertools.chain([""], (f"-{number}" for number in itertools.count(2)))
        places = (fs.join(folder, os.path.basename(self.destination.path(step)) + suffix) for suffix in suffixes)
        self._move(path, place := next(itertools.filterfalse(fs.exists, places)))
        return place

    def _evict(self, step: int) -> None:
        path = self.destination.path(step)
        logger.warning("%s is not a checkpoint of this run, and is now %s.", path, self.quarantine(step, path))


def hidden_in(folder: str) -> Iterator[tuple[str, int, str]]:
    """The stage, the step and the path of each hidden checkpoint."""
    matches: Iterator[re.Match[str]] = filter(None, map(HIDDEN_FOLDER.fullmatch, fs.names_in(folder)))
    return ((match["stage"], int(match["step"]), fs.join(folder, match[0])) for match in matches)


def holds_only_user_files(path: str) -> bool:
    return not fs.is_link(path) and not detect(path).has_checkpoint_files

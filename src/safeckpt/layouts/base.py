"""What a layout is, and what a check or a load may ask of one."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from enum import Enum, auto
from functools import cached_property
from typing import NamedTuple

from safeckpt.errors import CheckpointError, Problem
from safeckpt.format.manifest import Manifest
from safeckpt.layouts.engines.names import ZERO, EngineFiles
from safeckpt.layouts.files.opener import Opener, Wanted
from safeckpt.storage import fs
from safeckpt.tensorio.read.checkpoint import Checkpoint

ALL = slice(None)


class Depth(Enum):
    SIZES = auto()
    SIDE_FILES = auto()
    """The sizes, and every byte of the files that loading the entries would not read."""
    HEADERS = auto()
    BYTES = auto()


class Purpose(Enum):
    VERIFY = auto()
    """Is every file as it was written? An edited config is a problem, and NaN is not."""
    LOAD = auto()
    """The user has named it: has it all that a resume needs? Neither an edited config nor NaN is a problem."""
    RESUME = auto()
    """May it be chosen unasked? Then it must also be finite, and complete enough to resume exactly."""


class Scope(NamedTuple):
    depth: Depth
    purpose: Purpose
    step: int | None = None
    """The one that the folder's name claims."""
    share: slice = ALL
    """Of the files, where ranks divide the reading."""
    warnings: bool = False
    to_load: bool = False
    """Whether a load will follow, which should find the files in the page cache."""

    def if_renamed(self, path: str, step: int) -> Iterator[Problem]:
        if self.step not in (None, step):
            yield Problem("renamed", path, f"it holds step {step}, so it was renamed.")


class View(NamedTuple):
    """Which of a training checkpoint's files to see."""

    rank: int = 0
    own_entries: bool = False
    """Whether to see what safeckpt saved beside the user's state, such as the RNG."""
    to_resume: bool = False
    """Whether a framework's state files count even without weights, or beside weights that safeckpt wrote."""
    checkers: int = 1
    """The number of ranks that divide among them the shards which are only to be checked."""

    @property
    def share(self) -> slice:
        return slice(self.rank % self.checkers, None, self.checkers)


class Listing:
    """A folder, listed at most once however many layouts look at it."""

    def __init__(self, path: str) -> None:
        self.path = path

    @cached_property
    def names(self) -> list[str]:
        return sorted(fs.listdir(self.path))


class Layout(ABC):
    """One path, seen as one kind of checkpoint. `detect` tries each kind in turn."""

    has_manifest = False
    is_training = False
    """Whether it is a training checkpoint, valid or not."""
    is_finished = False
    """Whether it has the file that is written last in a training checkpoint."""
    has_checkpoint_files = True
    """As opposed to only what was put there to go with a checkpoint, such as a tokenizer."""

    def __init__(self, listing: Listing) -> None:
        self.listing = listing
        self.path = self.folder = listing.path
        """`folder` is where its files are whole, which may be within `path`."""

    def matches(self) -> bool:
        return True

    @abstractmethod
    def open(self, opener: Opener, wanted: Wanted | None, view: View) -> Checkpoint: ...

    @abstractmethod
    def problems(self, scope: Scope) -> Iterator[Problem]:
        """Cheapest first. It may also raise one, as a `CorruptCheckpointError`. Callers use `check`."""

    def warnings(self, scope: Scope) -> Iterator[Problem]:
        """What `doctor` says of a checkpoint that is valid."""
        return iter(())

    @property
    def is_resumable(self) -> bool:
        """As far as shows without a look at the state."""
        return self.is_finished

    @property
    def is_frameworks(self) -> bool:
        """Whether a Trainer or Accelerate wrote it, with safeckpt or without."""
        return self.is_finished

    @property
    def manifest(self) -> Manifest | None:
        """Raises if there is one, and it is damaged."""
        return None

    @cached_property
    def engines(self) -> list[EngineFiles]:
        """Where DeepSpeed or FSDP keeps the state, in a layout of its own."""
        return []

    @property
    def unread_variant(self) -> CheckpointError | None:
        """Why no run can go on from it, where the names of its files show that."""
        return next(filter(None, (each.unread_variant for each in self.engines)), None)

    @property
    def has_zeros_state(self) -> bool:
        return any(each.format == ZERO for each in self.engines) and not self.unread_variant

    @property
    def sharded_entries(self) -> list[str]:
        """Those that ranks wrote in shards, among which there may be master weights."""
        return list(self.manifest.places) if self.manifest else [key for each in self.engines for key in each.entries]

    @property
    def files(self) -> dict[str, str]:
        """For each top-level key that is a file of its own, as in a training checkpoint, that file."""
        return {}

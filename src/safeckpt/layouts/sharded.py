"""What DeepSpeed, torch.distributed.checkpoint or a file for each rank leave in a folder, in Lightning's too."""

from collections.abc import Iterator
from functools import cached_property

from safeckpt.errors import Problem
from safeckpt.layouts import finding
from safeckpt.layouts.accelerate import AccelerateCheckpoint
from safeckpt.layouts.base import Depth, Listing, Scope, View
from safeckpt.layouts.engines.names import RANK_FILES, EngineFiles
from safeckpt.layouts.files.checks import archive_problems
from safeckpt.layouts.files.opener import Opener, Wanted
from safeckpt.layouts.framework import FrameworkCheckpoint, state_files
from safeckpt.layouts.trainer import ARGUMENTS, TRAINER_STATE
from safeckpt.storage import fs
from safeckpt.tensorio.read.checkpoint import Checkpoint


class ShardedCheckpoint(FrameworkCheckpoint):
    LAST_FILE = ""

    def __init__(self, listing: Listing) -> None:
        super().__init__(listing)
        is_read = any(each.may_be_training for each in self.engines) and not self.unread_variant
        self.is_training = self.has_checkpoint_files = is_read
        self.is_finished = is_read and all(each.has_last_file for each in self.engines)

    @cached_property
    def engines(self) -> list[EngineFiles]:
        """Weights under a usual name are what such a folder stands for, as after zero_to_fp32.py."""
        marks = (TRAINER_STATE, AccelerateCheckpoint.LAST_FILE)
        if self.usual_weights or any(name in self.listing.names for name in marks):
            return []
        # What a framework has begun and not finished is its own to judge.
        if any(name.startswith("pytorch_model") for name in self.listing.names) and finding.of_framework(self.listing):
            return []
        is_trainers = ARGUMENTS in self.listing.names
        return finding.directly_in(self.listing) or ([] if is_trainers else finding.below(self.listing))

    @cached_property
    def _side_files(self) -> dict[str, str]:
        """Beside rank files, any other file of tensors is an entry too."""
        others = finding.beside_rank_files(self.listing.names) if self.engines[0].format == RANK_FILES else {}
        return {key: fs.join(self.path, name) for key, name in (others | state_files(self.listing)).items()}

    def matches(self) -> bool:
        return bool(self.engines)

    @property
    def is_frameworks(self) -> bool:
        return False

    def open(self, opener: Opener, wanted: Wanted | None, view: View) -> Checkpoint:
        if self._side_files:
            checkpoint = super().open(opener, wanted, view)
        else:
            checkpoint = self._open_engines(opener, wanted, view)
        checkpoint.folder, checkpoint.format = self.path, self.engines[0].format
        checkpoint.has_entry_files = "model" in checkpoint.structure.by_label(checkpoint.root)
        return checkpoint

    def problems(self, scope: Scope) -> Iterator[Problem]:
        yield from self._problems_of_engines(scope)
        for path in self._side_files.values():
            yield from archive_problems(path, read_values=scope.depth is Depth.BYTES)

    def _required_entries(self, *, exact: bool) -> list[str]:
        return []

"""What DeepSpeed, torch.distributed.checkpoint or a file for each rank leave in a folder, in Lightning's too."""

from collections.abc import Iterator
from functools import cached_property

from safeckpt.errors import Problem
from safeckpt.layouts import finding
from safeckpt.layouts.accelerate import AccelerateCheckpoint
from safeckpt.layouts.base import Depth, Listing, Scope, View
from safeckpt.layouts.engines.names import RANK_FILES, ZERO, EngineFiles
from safeckpt.layouts.files.checks import archive_problems
from safeckpt.layouts.files.opener import Opener, Wanted
from safeckpt.layouts.framework import FrameworkCheckpoint
from safeckpt.layouts.trainer import ARGUMENTS, TRAINER_STATE
from safeckpt.tensorio.read.checkpoint import Checkpoint


class ShardedCheckpoint(FrameworkCheckpoint):
    LAST_FILE = ""

    def __init__(self, listing: Listing) -> None:
        super().__init__(listing)
        is_read = bool(self.engines) and not self.unread_variant
        self.is_training = self.is_finished = self.has_checkpoint_files = is_read

    @cached_property
    def engines(self) -> list[EngineFiles]:
        """Weights under a usual name are what such a folder stands for, as after zero_to_fp32.py."""
        marks = (TRAINER_STATE, AccelerateCheckpoint.LAST_FILE)
        if self.usual_weights or any(name in self.listing.names for name in marks):
            return []
        # What a framework has begun and not finished is its own to judge.
        is_begun = ARGUMENTS in self.listing.names or any(
            each.format != ZERO or not each.folder.rstrip("0123456789").endswith("global_step")
            for each in finding.of_framework(self.listing)
            if each.format != RANK_FILES
        )
        return finding.directly_in(self.listing) or ([] if is_begun else finding.below(self.listing))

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

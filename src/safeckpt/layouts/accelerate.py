"""What Accelerate's `save_state` writes without safeckpt."""

import os

from safeckpt.layouts.framework import FrameworkCheckpoint
from safeckpt.layouts.trainer import TRAINER_STATE


class AccelerateCheckpoint(FrameworkCheckpoint):
    LAST_FILE = "random_states_0.pkl"

    def matches(self) -> bool:
        names, is_numbered = self.listing.names, os.path.basename(self.path).startswith("checkpoint_")
        is_begun = "optimizer.bin" in names or (is_numbered and self.is_training)
        return TRAINER_STATE not in names and (self.is_finished or is_begun)

    def _required_entries(self, *, exact: bool) -> list[str]:
        """It saves whatever it was given."""
        held = self._entries_of_previous() if exact else []
        return [key for key in held if key.startswith(("model", "optimizer", "scheduler"))]

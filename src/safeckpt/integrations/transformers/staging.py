"""What a Trainer's checkpoint holds beside its entries."""

import os
from typing import Any

from transformers import TrainerState
from transformers.trainer_callback import ExportableState

from safeckpt.api.saving import save_exports
from safeckpt.format.manifest import SECOND_PLACE
from safeckpt.integrations.transformers import exporting
from safeckpt.layouts.huggingface import holds_weights
from safeckpt.layouts.trainer import GUARD_FILES, TRAINER_STATE
from safeckpt.pretrained.export import exports_of
from safeckpt.storage import fs

# A plain Trainer that finds neither file goes on with a fresh optimizer. No pickle starts with "#".
_GUARD_TEXT = """\
# This is a safeckpt checkpoint. This file is here to stop a Trainer that would resume it without its optimizer.
# Pass callbacks=[SafeCheckpointCallback()], or run safeckpt.convert(checkpoint, new_folder, layout="stock").
"""


class Staging:
    def __init__(self, trainer: Any, folder: str) -> None:
        self._trainer = trainer
        self.folder = folder
        self.editable: set[str] = set()
        self._on_show: dict[str, tuple[int, int]] = {}

    def _stamp(self, name: str) -> tuple[int, int] | None:
        path = os.path.join(self.folder, name)
        return (os.stat(path).st_mtime_ns, os.path.getsize(path)) if os.path.exists(path) else None

    def add_model(self, state: dict[str, Any] | None, *, will_be_looked_at: bool) -> None:
        """The weights come with the commit. Only a subclass needs to find them here before that."""
        before = set(fs.files_in(self.folder))
        if state is not None or will_be_looked_at:
            save_exports(None, lambda: exports_of(self._trainer.model, state), self.folder, "1000GB", durable=False)
        weights = {name for name in fs.files_in(self.folder) if name.endswith(".safetensors")} - before
        if state is None:
            self._on_show = {name: stamp for name in weights if (stamp := self._stamp(name))}
        exporting.describe(self._trainer, self.folder)
        self.editable |= set(fs.files_in(self.folder)) - before - weights

    def finish(self) -> tuple[str, list[str]]:
        """On the first rank. Returns the subfolder for the weights, and the files that no resume reads."""
        trainer = self._trainer
        if all(self._stamp(name) == stamp for name, stamp in self._on_show.items()):
            for name in self._on_show:
                os.unlink(os.path.join(self.folder, name))
        exportable = [
            each for each in (*trainer.callback_handler.callbacks, trainer.control) if isinstance(each, ExportableState)
        ]
        trainer.state.stateful_callbacks |= TrainerState(stateful_callbacks=exportable).stateful_callbacks  # type: ignore[arg-type]
        trainer.state.save_to_json(os.path.join(self.folder, TRAINER_STATE))
        for name in (name for name in GUARD_FILES if self._stamp(name) is None):
            self.editable.add(name)
            with open(os.path.join(self.folder, name), "w", encoding="utf-8") as file:
                file.write(_GUARD_TEXT)
        return SECOND_PLACE if holds_weights(self.folder) else "", sorted(self.editable)

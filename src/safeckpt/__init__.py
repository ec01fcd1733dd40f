"""Atomic, checksummed, pickle-free checkpoints for PyTorch, stored as plain safetensors."""

import importlib
from typing import TYPE_CHECKING, Any

from safeckpt.errors import (
    CheckpointError,
    CorruptCheckpointError,
    MismatchError,
    UnsafePickleError,
    UnsupportedValueError,
)

if TYPE_CHECKING:
    from safeckpt.api.averaging import average
    from safeckpt.api.converting import convert
    from safeckpt.api.diffing import diff
    from safeckpt.api.exporting import export
    from safeckpt.api.inspecting import inspect
    from safeckpt.api.latest import latest
    from safeckpt.api.listing import checkpoints
    from safeckpt.api.loading import load, load_into
    from safeckpt.api.normalizing import make_contiguous, normalize
    from safeckpt.api.safetensors_names import load_file, load_model, save_file, save_model
    from safeckpt.api.saving import save, save_async
    from safeckpt.api.verifying import verify
    from safeckpt.core.kinds.registry import register
    from safeckpt.core.parallel.wrappers import unwrap
    from safeckpt.core.tensors.devices import local_device
    from safeckpt.dataloader.loader import ResumableLoader
    from safeckpt.diagnostics.diagnosing import diagnose
    from safeckpt.installation.installing import Installation, install
    from safeckpt.runs.listing import CheckpointInfo
    from safeckpt.training.checkpointer import Checkpointer

__version__ = "0.1.0"

__all__ = [
    "CheckpointError",
    "CheckpointInfo",
    "Checkpointer",
    "CorruptCheckpointError",
    "Installation",
    "MismatchError",
    "ResumableLoader",
    "UnsafePickleError",
    "UnsupportedValueError",
    "average",
    "checkpoints",
    "convert",
    "diagnose",
    "diff",
    "export",
    "inspect",
    "install",
    "latest",
    "load",
    "load_file",
    "load_into",
    "load_model",
    "local_device",
    "make_contiguous",
    "normalize",
    "register",
    "save",
    "save_async",
    "save_file",
    "save_model",
    "unwrap",
    "verify",
]

# Imported on first use, so that checking a file does not wait for torch.
_HOMES = {
    "CheckpointInfo": "runs.listing",
    "Checkpointer": "training.checkpointer",
    "Installation": "installation.installing",
    "ResumableLoader": "dataloader.loader",
    "average": "api.averaging",
    "checkpoints": "api.listing",
    "convert": "api.converting",
    "diagnose": "diagnostics.diagnosing",
    "diff": "api.diffing",
    "export": "api.exporting",
    "inspect": "api.inspecting",
    "install": "installation.installing",
    "latest": "api.latest",
    "load": "api.loading",
    "load_into": "api.loading",
    "load_file": "api.safetensors_names",
    "load_model": "api.safetensors_names",
    "local_device": "core.tensors.devices",
    "make_contiguous": "api.normalizing",
    "normalize": "api.normalizing",
    "register": "core.kinds.registry",
    "save": "api.saving",
    "save_async": "api.saving",
    "save_file": "api.safetensors_names",
    "save_model": "api.safetensors_names",
    "unwrap": "core.parallel.wrappers",
    "verify": "api.verifying",
}

if not TYPE_CHECKING:  # hidden from type checkers, which would otherwise accept any misspelt name

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'safeckpt' has no attribute {name!r}")
        value = globals()[name] = getattr(importlib.import_module(f"safeckpt.{_HOMES[name]}"), name)
        return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]

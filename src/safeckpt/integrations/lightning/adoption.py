"""What changes in Lightning's packages when the adapter is imported. Without the plugin, only reading does."""

import functools
import importlib
import os
import threading
from collections.abc import Callable
from typing import Any

import torch

from safeckpt.integrations import torch_functions
from safeckpt.integrations.lightning import choosing, sharded
from safeckpt.integrations.lightning.callback import SafeCheckpointCallback
from safeckpt.integrations.lightning.packages import FABRICS
from safeckpt.integrations.lightning.plugin import SafeCheckpointIO, read
from safeckpt.runtime.import_hooks import when_imported

_swapping = threading.RLock()


def adopt_packages() -> None:
    for name, fabric in FABRICS.items():
        when_imported(fabric, _adopt_fabric)
        when_imported(name, _adopt)
        when_imported(f"{name}.cli", _adopt_cli)


def _adopt_fabric(package: Any) -> None:
    importlib.import_module(f"{package.__name__}.plugins").CheckpointIO.register(SafeCheckpointIO)
    _read_ours(importlib.import_module(f"{package.__name__}.plugins.io.torch_io"))


def _adopt(package: Any) -> None:
    if not issubclass(SafeCheckpointCallback, package.Callback):
        SafeCheckpointCallback.__bases__ += (package.Callback,)
    _read_ours(importlib.import_module(f"{package.__name__}.core.saving"))
    choosing.note_numbering(importlib.import_module(f"{package.__name__}.loggers"))
    names = package.__name__, FABRICS[package.__name__]
    sharded.take_over(*(importlib.import_module(f"{name}.strategies") for name in names))


def _adopt_cli(module: Any) -> None:
    if hasattr(module.LightningCLI, "_parse_ckpt_path"):  # before that, it did not look into the file
        module.LightningCLI._parse_ckpt_path = _with_our_torch_load(module.LightningCLI._parse_ckpt_path)


def _read_ours(module: Any) -> None:
    stock = _with_our_torch_load(module.pl_load)

    @functools.wraps(stock)
    def pl_load(path: Any, map_location: Any = None, *args: Any, **kwargs: Any) -> Any:
        readers = (torch_functions.is_ours, sharded.is_ours, sharded.is_stock)
        if isinstance(path, (str, os.PathLike)) and any(takes(path) for takes in readers):
            return read(path, map_location)
        return stock(path, map_location, *args, **kwargs)

    module.pl_load = pl_load


def _with_our_torch_load(function: Callable[..., Any]) -> Callable[..., Any]:
    """For code that opens or downloads a file in its own way, and hands it to `torch.load`."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        with _swapping:
            theirs = torch.load
            torch.load = functools.partial(_load, theirs)
            try:
                return function(*args, **kwargs)
            finally:
                torch.load = theirs

    return call


def _load(theirs: Callable[..., Any], /, f: Any, *args: Any, **kwargs: Any) -> Any:
    if torch_functions.is_ours(f):
        return torch_functions.load(theirs, {}, __name__, f, *args, **kwargs)
    return theirs(f, *args, **kwargs)

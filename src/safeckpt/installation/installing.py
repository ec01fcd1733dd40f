"""`install`."""

import functools
import importlib
import os
import sys
from collections.abc import Callable
from typing import Any

from safeckpt.runtime.import_hooks import when_imported

_OPTIONS = ("resume", "background", "incremental", "mirror", "storage_options", "on_commit", "timeout", "progress")
_RANK_VARIABLES = ("RANK", "LOCAL_RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK", "PMI_RANK")

_active: list["Installation"] = []
_replaced: dict[tuple[Any, str], tuple[Any, Any]] = {}
"""By its owner and its name, each stock function and ours."""


class Installation:
    """What `install` returns. As a context manager, it uninstalls at the end of the block."""

    def __init__(self, **settings: Any) -> None:
        self._settings = settings
        _active.append(self)
        if len(_active) == 1:
            for module, patch in _PATCHES.items():
                when_imported(module, functools.partial(_if_active, patch))

    def uninstall(self) -> None:
        """Trainers and Accelerators that are built already go on using safeckpt."""
        if self in _active:
            _active.remove(self)
        while _replaced and not _active:
            (owner, name), (stock, ours) = _replaced.popitem()
            if getattr(owner, name) is ours:
                setattr(owner, name, stock)

    def __enter__(self) -> "Installation":
        return self

    def __exit__(self, *_: object) -> None:
        self.uninstall()


def install(*, strict: bool = False, **options: Any) -> Installation:
    """Have `torch.save`, `torch.load`, and every Trainer and Accelerator that is built from now on use safeckpt.

    Args:
        strict: Raise where safeckpt would otherwise warn, and write a pickle or leave a framework as it is.
        options: `resume=True` has a Trainer that is given no checkpoint go on from its newest valid one. The others
            are those of the adapters: `background`, `incremental`, `mirror`, `storage_options`, `on_commit`,
            `timeout` and `progress`. They add to those of an earlier `install`, and of `safeckpt run`.
    """
    for name in sorted(options.keys() - set(_OPTIONS)):
        raise TypeError(f"install() has no option {name!r}. It takes strict, {', '.join(_OPTIONS)}.")
    if not _active and is_first_rank():
        from safeckpt.runtime.log import logger

        logger.warning("%s", announcement(strict=strict, **options))
    return Installation(strict=strict, **options)


def is_first_rank() -> bool:
    return all(os.environ.get(name, "0") in ("0", "-1") for name in _RANK_VARIABLES)


def announcement(**settings: Any) -> str:
    chosen = ", ".join(
        name for name in ("strict", "resume", "background", "incremental", "mirror") if settings.get(name)
    )
    return (
        f"safeckpt is on{f' ({chosen})' * bool(chosen)} for torch.save, torch.load, the Trainer, Accelerate and "
        "Lightning. Read what torch.save writes with safeckpt.load, or under `safeckpt run`."
    )


def _settings() -> dict[str, Any]:
    return {name: value for each in _active for name, value in each._settings.items() if value or name == "progress"}


def _if_active(patch: Callable[[Any], None], module: Any) -> None:
    if _active:
        patch(module)


def _replace(owner: Any, name: str, adapter: str, function: str) -> None:
    """Put `function(stock, settings, caller, ...)` in the place of a function. `caller` is the name of a module.

    A reference that outlives the installation, or that somebody has wrapped, goes back to calling the stock one.
    """
    if (owner, name) in _replaced:
        return
    stock = getattr(owner, name)

    @functools.wraps(stock)
    def replacement(*args: Any, **kwargs: Any) -> Any:
        if _replaced.get((owner, name), (None, None))[1] is not replacement:
            return stock(*args, **kwargs)
        ours = getattr(importlib.import_module(f"safeckpt.integrations.{adapter}"), function)
        if "torch._dynamo" in sys.modules and not isinstance(
            owner, type
        ):  # in a compiled function, it would trace ours
            ours = sys.modules["torch"].compiler.disable(ours)
        return ours(stock, _settings(), sys._getframe(1).f_globals.get("__name__", ""), *args, **kwargs)

    if not isinstance(owner, type):
        replacement.__module__ = owner.__name__  # where pickle will look for it
    setattr(owner, name, replacement)
    _replaced[owner, name] = stock, replacement


def _patch_torch(torch: Any) -> None:
    for name in ("save", "load"):
        _replace(torch, name, "torch_functions", name)
    _replace(torch.serialization, "load", "torch_functions", "load")  # its `save` stays a way to write a pickle


def _patch_lightning(package: Any) -> None:
    _replace(package.Trainer, "__init__", "lightning.automatic", "build_trainer")
    importlib.import_module("safeckpt.integrations.lightning")  # for load_from_checkpoint


_PATCHES: dict[str, Callable[[Any], None]] = {
    "torch": _patch_torch,
    "transformers.trainer": lambda module: _replace(
        module.Trainer, "__init__", "transformers.automatic", "build_trainer"
    ),
    "accelerate.accelerator": lambda module: _replace(
        module.Accelerator, "__init__", "accelerate.automatic", "build_accelerator"
    ),
    "lightning.pytorch": _patch_lightning,
    "pytorch_lightning": _patch_lightning,
}

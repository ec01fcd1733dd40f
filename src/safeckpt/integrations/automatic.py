"""What the adapters share when `install` attaches them."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from typing import Any

from safeckpt.distributed.rank_groups import DEFAULT_TIMEOUT
from safeckpt.integrations.needs import UnsupportedSetupError
from safeckpt.runtime.log import logger
from safeckpt.training.mirror import mirror_at
from safeckpt.training.run import RunOptions

_begun: set[str] = set()


def run_options(settings: Mapping[str, Any]) -> RunOptions:
    return RunOptions(
        settings.get("background", False),
        settings.get("timeout", DEFAULT_TIMEOUT),
        settings.get("progress"),
        mirror_at(settings.get("mirror"), settings.get("storage_options")),
        settings.get("on_commit"),
        settings.get("incremental", False),
    )


def combined(own: RunOptions, installed: RunOptions) -> RunOptions:
    """What a script has asked for, and for the rest what `install` was given."""
    return RunOptions(
        own.background or installed.background,
        installed.timeout if own.timeout == DEFAULT_TIMEOUT else own.timeout,
        installed.progress if own.progress is None else own.progress,
        own.mirror or installed.mirror,
        own.on_commit or installed.on_commit,
        own.incremental or installed.incremental,
    )


@contextlib.contextmanager
def or_left_alone(settings: Mapping[str, Any]) -> Iterator[None]:
    """A script that safeckpt cannot serve runs as it did, unless that would start a run over, or is ruled out."""
    try:
        yield
    except UnsupportedSetupError as error:
        if settings.get("strict") or settings.get("resume"):
            raise error.with_note("Or leave strict and resume off, for the framework's own checkpoints.") from None
        logger.warning("The framework keeps its own checkpointing. %s", error.reason)


def note_begun(folder: str) -> None:
    _begun.add(os.path.realpath(folder))


def is_later_stage(folder: str) -> bool:
    """For `safeckpt run --resume`: a script that trains folds or trials in one folder means each to start afresh."""
    is_later = os.path.realpath(folder) in _begun
    note_begun(folder)
    if is_later:
        logger.warning(
            "This script trains in %s more than once. This run starts afresh, but after a restart --resume could not "
            "tell whose checkpoints those are. Give each run a folder of its own, or leave --resume out.",
            folder,
        )
    return is_later

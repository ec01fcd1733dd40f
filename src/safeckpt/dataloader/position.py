"""Where a tracked loader stands. The names of the fields are stored in checkpoints."""

from dataclasses import dataclass, field
from typing import Any

# The first batch asked for also starts the epoch, so the last one must not be the first.
FETCHED_AGAIN = 2

States = dict[str, Any]
Workers = dict[int, list[Any]]


@dataclass
class LoaderPosition:
    """Where one pass over the loader stands."""

    taken: int = 0
    first: States = field(default_factory=dict)
    last: States = field(default_factory=dict)
    """The generators' states before the first batch was asked for, and before the latest."""
    digest: str | None = None
    """Of the latest batch fetched, which with Accelerate is one ahead."""
    before_fetch: States = field(default_factory=dict)
    """For a loader with a state of its own: the generators' states before the latest batch was fetched."""
    is_first: bool = True
    had_workers: bool = False
    """Whether persistent workers were running already, so that no seed was drawn for them."""
    workers: list[tuple[int, Workers]] = field(default_factory=list)
    """The workers' random states after so many batches: at the start, and after the latest few rounds."""
    is_open: bool = True
    exhausted: bool = False
    at_iter: States = field(default_factory=dict)
    """The generators' states before `iter()`, where that came earlier than the first batch."""

"""What a load into live objects will do, and all that stands in its way."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from safeckpt.core import transfer
from safeckpt.core.devices import Placement
from safeckpt.engine.checkpoint import Checkpoint
from safeckpt.engine.materialize import dtype_of, read_targets, target_for
from safeckpt.engine.reader import Target
from safeckpt.errors import CheckpointError, CorruptCheckpointError, MismatchError, some_of

PARTLY_WRITTEN = "The target is partly written: load a sound checkpoint into it before using it."
_MOST_LISTED = 20


def called(path: str) -> str:
    return repr(path) if path else "the target"


@dataclass(frozen=True)
class LoadReport:
    missing: list[str] = field(default_factory=list)
    """What the target has and the checkpoint lacks. Empty unless `strict=False`."""
    unexpected: list[str] = field(default_factory=list)
    """What the checkpoint has and the target lacks. Empty unless `strict=False`."""
    ignored: list[str] = field(default_factory=list)
    """What was passed over by design: entries that were not asked for, another task's head in a Hub file."""


class Plan:
    def __init__(self, checkpoint: Checkpoint, placement: Placement, *, strict: bool) -> None:
        self.checkpoint = checkpoint
        self.placement = placement
        self.strict = strict
        self.report = LoadReport()
        self.problems: list[str] = []
        """What is an error even without `strict`."""
        self.hints: list[str] = []
        self.preparations: list[Callable[[], None]] = []
        """Steps that allocate, and call `stream`."""
        self.completions: list[Callable[[], None]] = []
        """Steps for after the tensors have arrived."""
        self._streams: dict[Checkpoint, dict[int, list[Tensor]]] = defaultdict(lambda: defaultdict(list))

    def stream(self, checkpoint: Checkpoint, entry: int, into: Tensor) -> None:
        if into.numel():
            self._streams[checkpoint][entry].append(into)

    def check(self, lenient_way: str = "To load the rest and leave these, pass strict=False.") -> None:
        """Raise one error for everything that differs."""
        report = self.report
        if not self.completions and not self.problems and (report.missing or report.unexpected):
            self.problems.append("Nothing at all would be loaded.")
        if not self.problems and not (self.strict and (report.missing or report.unexpected)):
            return
        lines = [f"{self.checkpoint.name} does not fit the target, and nothing was changed."]
        for title, names in (("Missing from", report.missing), ("Unexpected in", report.unexpected)):
            if names:
                lines.append(f"{title} the checkpoint: {some_of(names, _MOST_LISTED)}.")
        lines += self.problems[:_MOST_LISTED]
        if len(self.problems) > _MOST_LISTED:
            lines.append(f"And {len(self.problems) - _MOST_LISTED} more such differences.")
        lines += self.hints
        if not self.problems:
            lines.append(lenient_way)
        raise MismatchError("\n  ".join(lines))

    def read(self, *, check_the_rest: bool = False) -> None:
        """Stream into the target's tensors. `check_the_rest` also checks the entries that go nowhere."""
        for step in self.preparations:
            step()
        rest = dict.fromkeys(range(len(self.checkpoint.entries) if check_the_rest else 0))
        self._streams.setdefault(self.checkpoint, {})
        try:
            for checkpoint, streams in self._streams.items():
                targets = {
                    index: _target(tensors, dtype_of(checkpoint, checkpoint.entries[index]))
                    for index, tensors in streams.items()
                }
                devices = {tensor.device for tensors in streams.values() for tensor in tensors}
                read_targets(checkpoint, rest | targets if checkpoint is self.checkpoint else targets, devices)
        except CorruptCheckpointError as error:
            raise CorruptCheckpointError(f"{error} {PARTLY_WRITTEN}") from error
        except OSError as error:
            raise OSError(error.errno, f"{error.strerror or error}. {PARTLY_WRITTEN}", error.filename) from error
        finally:
            for streams in self._streams.values():  # autograd must learn of writes that bypassed torch
                written = [tensor for tensors in streams.values() for tensor in tensors if not tensor.is_inference()]
                torch.autograd.graph.increment_version(written)

    def complete(self) -> None:
        """Hand each object the rest of its state."""
        try:
            for step in self.completions:
                step()
        except (CheckpointError, MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:  # what an object's own code accepts cannot be known beforehand
            raise MismatchError(
                f"{self.checkpoint.name}: the target's own load_state_dict raised {error!r}. {PARTLY_WRITTEN}"
            ) from error


def _target(tensors: Sequence[Tensor], stored: torch.dtype) -> Target:
    if len(tensors) == 1:
        return target_for(tensors[0], stored)

    def into_each(start: int, data: memoryview) -> None:
        for tensor in tensors:
            transfer.scatter(tensor, stored, start, data)

    return into_each

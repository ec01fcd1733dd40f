"""What a load into live objects will do, and all that stands in its way."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from safeckpt.core.kinds.base import Refusal
from safeckpt.core.parallel import dtensors
from safeckpt.core.parallel.modules import StandIns
from safeckpt.core.tensors import casts, transfer
from safeckpt.core.tensors.devices import Placement
from safeckpt.core.tensors.sharded import Sharded, shards_to_fill
from safeckpt.errors import CheckpointError, CorruptCheckpointError, MismatchError, UnsupportedValueError, some_of
from safeckpt.format.entries import Entry
from safeckpt.restore.empty_groups import Regrouping
from safeckpt.restore.locating import Subtree
from safeckpt.restore.postcheck import MOST_LISTED, PARTLY_WRITTEN, Findings
from safeckpt.runtime import collector
from safeckpt.runtime.log import logger
from safeckpt.tensorio.read.checkpoint import Checkpoint
from safeckpt.tensorio.read.compare import largest_difference
from safeckpt.tensorio.read.materialize import dtype_of, read_targets
from safeckpt.tensorio.read.reader import Target
from safeckpt.tensorio.read.regions import Regions, all_into, target_for


def called(path: str) -> str:
    return repr(path) if path else "the target"


@contextmanager
def loading_into(path: str) -> Iterator[None]:
    try:
        yield
    except Refusal as refusal:
        raise UnsupportedValueError(f"Cannot load into {called(path)}: {refusal}.") from None


@dataclass(frozen=True)
class LoadReport:
    missing: list[str] = field(default_factory=list)
    """What the target has and the checkpoint lacks. Empty unless `strict=False`."""
    unexpected: list[str] = field(default_factory=list)
    """What the checkpoint has and the target lacks. Empty unless `strict=False`."""
    ignored: list[str] = field(default_factory=list)
    """What was skipped by design: entries that were not asked for, another task's head in a Hub file."""


class Plan:
    def __init__(self, checkpoint: Checkpoint, placement: Placement, files: ExitStack, *, strict: bool) -> None:
        """`files` keeps open what else the load turns out to need."""
        self.files = files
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
        self.checks: list[Callable[[Findings], None]] = []
        """Steps that look at the result."""
        self.is_lenience_safe = True
        """False where leaving out what differs would give a model that looks right and is not."""
        self.is_resume = False
        self.claims: list[Callable[[], set[int]]] = []
        """Each gives the addresses of memory that a live object loads into."""
        self.visit: Callable[[Any, Subtree, str], object]
        """Plans a live object that turns up within another's state."""
        self._warnings: list[str] = []
        self._findings = Findings()
        self.stand_ins = StandIns()
        self.regroupings: list[Regrouping] = []
        """Of the optimizers, for their schedulers."""
        self.names_in_stages: dict[str, set[str]] = {}
        """By path, the keys that a pipeline's stages have on all ranks, and the names that their optimizers step."""
        self.left_to_other_stages: set[int] = set()
        """Entries that some stage loads, so that this rank need not check them."""
        self.prefers_masters = False
        """Whether training is to go on, so that fp32 weights had better come from a ZeRO optimizer's copy."""
        self._streams: dict[Checkpoint, dict[int, list[Tensor]]] = defaultdict(lambda: defaultdict(list))

    def stream(self, checkpoint: Checkpoint, entry: int, into: Tensor) -> None:
        if into.numel():
            self._streams[checkpoint][entry].append(dtensors.stand_in(into) if dtensors.is_dtensor(into) else into)

    def warn(self, text: str) -> None:
        """Once the load has succeeded."""
        self._warnings.append(text)

    def check(
        self, lenient_way: str = "To load the rest and leave these, pass strict=False.", *, is_untouched: bool = True
    ) -> None:
        """Raise one error for everything that differs."""
        report = self.report
        if not (self.completions or self.preparations) and not self.problems and (report.missing or report.unexpected):
            self.problems.append("Nothing at all would be loaded.")
        if not self.problems and not (self.strict and (report.missing or report.unexpected)):
            return
        unreadable = list(self.checkpoint.unreadable.values())
        if unreadable and any("would be loaded" in problem for problem in self.problems):
            raise unreadable[0]
        lines = [f"{self.checkpoint.name} does not fit the target{', and nothing was changed' * is_untouched}."]
        for title, names in (("Missing from", report.missing), ("Unexpected in", report.unexpected)):
            if names:
                lines.append(f"{title} the checkpoint: {some_of(names, MOST_LISTED)}.")
        lines += self.problems[:MOST_LISTED]
        if len(self.problems) > MOST_LISTED:
            lines.append(f"And {len(self.problems) - MOST_LISTED} more such differences.")
        lines += [*self.hints, *map(str, unreadable[:1])]
        if not self.problems and self.is_lenience_safe:
            lines.append(lenient_way)
        raise MismatchError("\n  ".join(lines))

    def read(self, *, check_the_rest: bool = False) -> None:
        """Stream into the target's tensors. `check_the_rest` also checks the entries that go nowhere."""
        self._streams.setdefault(self.checkpoint, defaultdict(list))
        try:
            with collector.paused(len(self.checkpoint.entries)):
                for step in self.preparations:
                    step()
            every = range(len(self.checkpoint.entries) if check_the_rest else 0)
            covered = self.checkpoint.built | self.left_to_other_stages
            rest = dict.fromkeys(index for index in every if index not in covered)
            for checkpoint, streams in self._streams.items():
                with collector.paused(len(streams)):
                    targets = {
                        index: self._target(tensors, checkpoint, checkpoint.entries[index])
                        for index, tensors in streams.items()
                    }
                devices = {tensor.device for tensor in _written(streams)}
                read_targets(checkpoint, rest | targets if checkpoint is self.checkpoint else targets, devices)
        except CorruptCheckpointError as error:
            raise error.with_note(PARTLY_WRITTEN) from error
        except OSError as error:
            raise OSError(error.errno, f"{error.strerror or error}. {PARTLY_WRITTEN}", error.filename) from error
        finally:
            for streams in self._streams.values():  # autograd must learn of writes that bypassed torch
                written = [tensor for tensor in _written(streams) if not tensor.is_inference()]
                torch.autograd.graph.increment_version(written)

    def _target(self, tensors: Sequence[Tensor], checkpoint: Checkpoint, entry: Entry) -> Target:
        dtype = dtype_of(checkpoint, entry)
        if len(tensors) == 1 and not isinstance(tensors[0], Sharded):
            target = all_into(tensors[0], dtype)
        else:
            parts = [part for tensor in tensors for part in shards_to_fill(tensor)]
            target = target_for(tuple(tensors[0].shape), dtype, parts)
        if isinstance(target, Regions):
            narrower = {part.dtype for _, part in target.parts if casts.may_overflow(dtype, part.dtype)}
            if narrower:
                return _Narrowing(target, narrower, partial(self._findings.overflow, entry.name))
        return target

    def complete(self) -> None:
        """Hand each object the rest of its state."""
        with blaming_the_target(self.checkpoint.name):
            for step in self.completions:
                step()

    def findings(self) -> Findings:
        """Look at the target as it is now."""
        with collector.paused(len(self.checkpoint.entries)):
            with blaming_the_target(self.checkpoint.name, "state_dict"):
                for check in self.checks:
                    check(self._findings)
            self._find_overwritten()
        return self._findings

    def confirm(self) -> None:
        """Raise unless all that was saved has arrived."""
        self.findings().report(self.checkpoint.name)
        if unreadable := self.checkpoint.unreadable:
            self.warn(f"{some_of(unreadable)} cannot be read, and the target was loaded without that.")
        for text in self._warnings:
            logger.warning("%s: %s", self.checkpoint.name, text)

    def _find_overwritten(self) -> None:
        """A target may hold one tensor in two places that the checkpoint has different values for."""
        first: dict[Hashable, tuple[Checkpoint, int, Tensor]] = {}
        for checkpoint, streams in self._streams.items():
            for index, tensors in streams.items():
                for tensor in tensors:
                    place = tensor.key if type(tensor) is Sharded else tensor.data_ptr() or id(tensor)
                    if place in first:
                        self._compare_sources(*first[place], checkpoint, index, tensor)
                    else:
                        first[place] = checkpoint, index, tensor

    def _compare_sources(self, left: Checkpoint, a: int, one: Tensor, right: Checkpoint, b: int, other: Tensor) -> None:
        is_one_tensor = (one.device, one.shape, one.stride()) == (other.device, other.shape, other.stride())
        if is_one_tensor and (left, a) != (right, b) and largest_difference(left, ["tensor", a], right, ["tensor", b]):
            self._findings.problems.append(
                f"{left.entries[a].name!r} and {right.entries[b].name!r} differ in the checkpoint, and are one tensor "
                "in the target. Give the target a copy for each."
            )


class _Narrowing(Regions):
    """Looks at the values on their way into a dtype with a smaller range, while they are in the cache."""

    def __init__(self, regions: Regions, dtypes: set[torch.dtype], on_overflow: Callable[[torch.dtype], None]) -> None:
        super().__init__(regions.shape, regions.dtype, regions.parts)
        self._dtypes = dtypes
        self._on_overflow = on_overflow

    def __call__(self, start: int, data: memoryview, non_blocking: bool = False) -> None:
        values = transfer.aligned(data, self.dtype).view(self.dtype)
        for dtype in [dtype for dtype in self._dtypes if casts.overflows(values, dtype)]:
            if casts.overflows(values, dtype, self._present(dtype, start // self.dtype.itemsize, len(values))):
                self._dtypes.remove(dtype)
                self._on_overflow(dtype)
        super().__call__(start, data, non_blocking)

    def _present(self, dtype: torch.dtype, first: int, count: int) -> Tensor | None:
        """What is about to be written over, if this rank has all of it."""
        for tensor in (part for box, part in self.parts if part.dtype == dtype and box.sizes == tuple(self.shape)):
            held = torch.empty(count * dtype.itemsize, dtype=torch.uint8, device="cpu")
            transfer.gather(tensor, first * dtype.itemsize, held.numpy().data)
            return held.view(dtype)
        return None


@contextmanager
def blaming_the_target(name: str, method: str = "load_state_dict") -> Iterator[None]:
    try:
        yield
    except (CheckpointError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # what an object's own code accepts cannot be known beforehand
        raise MismatchError(f"the target's own {method} raised {error!r}. {PARTLY_WRITTEN}", path=name) from error


def _written(streams: dict[int, list[Tensor]]) -> list[Tensor]:
    return [shard for tensors in streams.values() for tensor in tensors for _, shard in shards_to_fill(tensor)]

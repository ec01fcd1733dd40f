"""Telling a run that has diverged from one that holds NaN or infinity on purpose, as masks and observers do.

A parameter must be finite. Any other tensor counts only if it used to be finite, which the last healthy checkpoint
shows. So the answer is the same after a restart, and that checkpoint is read only when something new turns up.
"""

import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

from torch import Tensor

from safeckpt.core.state_index import StateIndex
from safeckpt.errors import CheckpointError
from safeckpt.format.finite import FiniteWatch
from safeckpt.format.manifest import BUFFERS, CHANGED, Manifest
from safeckpt.format.structure import parents
from safeckpt.format.tree import tag_of
from safeckpt.layouts.base import View
from safeckpt.layouts.detect import detect
from safeckpt.layouts.files.opener import opened
from safeckpt.layouts.native import own_manifest
from safeckpt.runs.base import SaveDir
from safeckpt.runtime import progress
from safeckpt.runtime.log import logger
from safeckpt.tensorio.read.checkpoint import Checkpoint, read_in_blocks
from safeckpt.tensorio.read.reader import Receiver
from safeckpt.training.request import MODEL

# How far from finite a tensor is. The last is for one that was under suspicion in the checkpoint already.
_FINITE, _INFINITE, _NAN, _SUSPECT = range(4)
# An observer's bounds go back to infinity at each reset, also if they were calibrated before we first saw them.
_BOUND = re.compile(r"(^|_)(a?(min|max)\w*|best|mask)(_|$)")


class Verdict(NamedTuple):
    diverged: list[str]
    """A resume skips the checkpoint, and retention keeps the one before."""
    suspect: list[str]
    """Only retention keeps the one before. Were it meant, to skip every later checkpoint would lose the run."""


class Divergence:
    """One rank's, for as long as a run lasts."""

    def __init__(self) -> None:
        self.masks: list[Tensor] | None = None
        """The parameters that held -inf at the start."""
        self.mentioned: set[str] = set()
        self._as_built: dict[str, int] = {}
        self._never_finite: dict[str, int] = {}
        self._last_healthy: str | None = None

    def note_start(self, state: Mapping[str, Any]) -> None:
        if self.masks is None:
            self.masks = StateIndex(state).masks()
            self.note_buffers(state)

    def note_buffers(self, state: Mapping[str, Any]) -> None:
        """Before a restore. An observer starts at infinity, and goes back there each time that it is reset."""
        for name, buffer in StateIndex(state).buffers().items():
            path = _in_state(f"{BUFFERS}.{name}")
            if path not in self._as_built and buffer.is_floating_point() and buffer.element_size() > 1:
                is_finite = bool(buffer.isfinite().all())
                self._as_built[path] = _FINITE if is_finite else _NAN if buffer.isnan().any() else _INFINITE

    def note_restore(self, path: str, manifest: Manifest | None) -> None:
        """Whoever goes on from a checkpoint that a resume would skip has taken its values for right."""
        self._last_healthy = path if manifest is None or manifest.non_finite or manifest.is_healthy else None

    def note_healthy(self, path: str) -> None:
        self._last_healthy = path

    def judge(
        self, has_nan: Mapping[str, bool], optimizers: Collection[str], folder: SaveDir, step: int, rank: int
    ) -> Verdict:
        """`has_nan` has the path of each tensor that is not finite, and is no parameter."""
        now = {_in_state(path): _NAN if nan else _INFINITE for path, nan in has_nan.items()}
        self._never_finite = {path: kind for path, kind in self._never_finite.items() if path in now}
        new = {path: kind for path, kind in now.items() if kind > self._never_finite.get(path, _FINITE)}
        verdict = Verdict([], [])
        if not new:
            return verdict
        try:
            before = _kinds_in(earlier, new, rank) if (earlier := self._to_compare_with(folder, step)) else {}
        except (OSError, CheckpointError) as error:  # no reason not to save
            logger.warning("Could not tell whether %r used to be finite: %s", next(iter(new)), error)
            return Verdict([], list(new))
        for path, kind in new.items():
            of_optimizer, was = not {*parents(path)}.isdisjoint(optimizers), before.get(path)
            if was is None and of_optimizer and earlier:  # its state came with its first step
                (verdict.diverged if kind == _NAN else verdict.suspect).append(path)
            elif was is None and kind == _NAN and self._as_built.get(path) == _FINITE:
                verdict.diverged.append(path)
            elif was is None or (was >= kind and was != _SUSPECT):
                self._never_finite[path] = kind
            elif was != _SUSPECT and (of_optimizer or self._is_beyond_design(path, kind)):
                verdict.diverged.append(path)
            else:
                verdict.suspect.append(path)
        return verdict

    def _is_beyond_design(self, path: str, kind: int) -> bool:
        """For a buffer. A module's other state, such as a metric's, does not feed back into training."""
        may_be_infinite = _BOUND.search(path.rpartition(".")[2]) is not None
        return path in self._as_built and kind > max(self._as_built[path], _INFINITE if may_be_infinite else _FINITE)

    def _to_compare_with(self, folder: SaveDir, step: int) -> str | None:
        """The last healthy checkpoint. A fresh node may have only a suspect one."""
        if self._last_healthy is not None and detect(self._last_healthy).is_resumable:
            return self._last_healthy
        earlier = [path for other, path in folder.checkpoints() if other <= step] or [folder.path(step)]
        usable = ((path, manifest) for path in earlier if (manifest := own_manifest(path)) and not manifest.non_finite)
        suspect = None
        for path, manifest in usable:
            if manifest.is_healthy:
                return path
            suspect = suspect or path
        return suspect


def _in_state(path: str) -> str:
    """Our own entries hold some of the model's tensors."""
    key, _, rest = path.partition(".")
    if key == BUFFERS:
        return rest.replace("..", ".")  # which a top module's own buffers have in their stored names
    return f"{MODEL}.{rest}" if key == CHANGED else path


class _Look(Receiver):
    def __init__(self, watch: FiniteWatch, index: int, nbytes: int) -> None:
        self.span, self._watch, self._index = range(nbytes), watch, index

    def __call__(self, start: int, data: memoryview) -> None:
        self._watch(self._index, data)


def _kinds_in(path: str, wanted: Collection[str], rank: int) -> dict[str, int]:
    """Of those of the `wanted` tensors that the checkpoint has."""
    view = View(rank, own_entries=True, to_resume=True)
    with progress.counted_by(None), opened(path, lambda opener: detect(path).open(opener, None, view)) as checkpoint:
        entries = checkpoint.entries
        found = {name: n for name, n in _tensors_of(checkpoint) if name in wanted and entries[n].nbytes}
        watch = FiniteWatch({n: entries[n].dtype for n in found.values()})
        looks = {n: _Look(watch, n, entries[n].nbytes) for n in found.values()}
        read_in_blocks(entries, looks, checkpoint.read_range, None)
    kinds = {name: _INFINITE + watch.failed[n] if n in watch.failed else _FINITE for name, n in found.items()}
    return kinds | dict.fromkeys(checkpoint.manifest.suspect if checkpoint.manifest else (), _SUSPECT)


def _tensors_of(checkpoint: Checkpoint) -> Iterator[tuple[str, int]]:
    """A later one for a path overrides an earlier, as a rank's own buffers do the model's."""
    yield from ((entry.name, n) for n, entry in enumerate(checkpoint.entries))  # those within objects have no other
    for path, node in checkpoint.structure.leaves(checkpoint.root):
        if tag_of(data := checkpoint.structure.data(node)) in ("tensor", "view"):
            yield _in_state(path), data[1]

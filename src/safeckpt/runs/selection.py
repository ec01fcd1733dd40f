"""Choosing the checkpoint to resume from. It changes nothing."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from safeckpt.commit.in_place import is_leftover
from safeckpt.errors import OTHER_TOOL, CheckpointError, CorruptCheckpointError, Problem
from safeckpt.format.manifest import MANIFEST
from safeckpt.layouts.base import ALL, Depth, Purpose, Scope
from safeckpt.layouts.check import first_problem
from safeckpt.runtime.log import logger
from safeckpt.runtime.progress import shown
from safeckpt.runtime.switches import as_is_advice
from safeckpt.storage import fs

REPLACED = "replaced"
"""The code of a problem after which `select` starts over."""
# A live run may remove each checkpoint while we read it.
ATTEMPTS = 10
_MOST_LISTED = 10


@dataclass(frozen=True)
class Selection:
    root: str
    chosen: tuple[int, str] | None
    """Its step and its path."""
    skipped: dict[tuple[int, str], Problem]
    of_other_tools: list[Problem]
    """Newer ones that may well be whole. They are not ours to quarantine."""

    def or_raise(self, *notes: str, by_hand: str = "its path") -> tuple[int, str] | None:
        """None only if there is no checkpoint at all: a run must not start from scratch beside damaged ones."""
        if self.chosen is not None or not self.skipped:
            return self.chosen
        any_nan = any(problem.code == "nan-weights" for problem in self.skipped.values())
        pick = f", or take one with NaN values by {by_hand}" * any_nan
        lines = [
            f"none of its {len(self.skipped)} checkpoints is usable.",
            *[problem.message for problem in self.skipped.values()][:_MOST_LISTED],
            *notes,
            *self._way_to_newest(),
            f"Restore one from a backup{pick}. To start from scratch, move them away.",
        ]
        raise CorruptCheckpointError("\n  ".join(lines), path=self.root)

    def report_skipped(self, quarantine: Callable[[int, str], str] | None = None) -> None:
        for problem in self.of_other_tools if self.chosen is not None else ():
            logger.warning("%s It is passed over for an older checkpoint. %s", problem.message, problem.advice)
        if self.chosen is not None and self.skipped:
            reasons = " ".join(
                problem.message + (f" It was quarantined in {quarantine(*each)}." if quarantine else "")
                for each, problem in self.skipped.items()
            )
            path, lost = self.chosen[1], max(self.skipped)[0] - self.chosen[0]
            way_on = "" if quarantine else "".join(f" {each}" for each in self._way_to_newest())
            logger.warning("%s %s is the newest valid checkpoint, so %d steps are lost.%s", reasons, path, lost, way_on)

    def _way_to_newest(self) -> list[str]:
        advice = as_is_advice((newest := max(self.skipped))[1])
        return [advice] if self.skipped[newest].advice.endswith(advice) else []


def select(
    root: str, candidates: Callable[[], Iterable[tuple[int, str]]], probe: Callable[[int, str], Problem | None]
) -> Selection:
    """The first of the `candidates`, newest first, in which `probe` finds no problem."""
    for _ in range(ATTEMPTS):
        skipped: dict[tuple[int, str], Problem] = {}
        others: list[Problem] = []
        for step, path in candidates():
            if (problem := probe(step, path)) is None:
                return Selection(root, (step, path), skipped, others)
            if problem.code == REPLACED:
                break
            if problem.code == OTHER_TOOL:
                others.append(problem)
            else:
                skipped[step, path] = problem
        else:
            return Selection(root, None, skipped, others)
    raise too_fast(root)


def too_fast(root: str) -> CheckpointError:
    return CheckpointError("its checkpoints are removed faster than they can be read. Keep more.", path=root)


def probe_files(
    step: int | None, path: str, progress: bool | None = False, share: slice = ALL, depth: Depth = Depth.BYTES
) -> Problem | None:
    """By default it reads all of `share`. If a live run replaces the checkpoint meanwhile, `select` starts over."""
    before = _identity(path)
    with shown("Checking", path, progress):
        problem = first_problem(path, Scope(depth, Purpose.RESUME, step, share, to_load=True))
    if problem is not None and (_identity(path) != before or is_gone(path)):
        return problem._replace(code=REPLACED)
    return problem


def is_gone(path: str) -> bool:
    """Whether a live run has removed it, or is doing so."""
    return is_leftover(path) or not fs.exists(path)


def _identity(path: str) -> object:
    return fs.info(path), fs.info(fs.join(path, MANIFEST))

"""The status of each checkpoint of a run, and where to resume from. It changes nothing."""

import errno
from collections.abc import Iterator
from dataclasses import dataclass

from safeckpt.errors import CorruptCheckpointError, Problem
from safeckpt.layouts.base import Depth, Purpose, Scope
from safeckpt.layouts.check import check
from safeckpt.layouts.detect import detect
from safeckpt.layouts.files.checks import unchecked
from safeckpt.layouts.torch_save.secrets import holds_secret
from safeckpt.layouts.trainer import ARGUMENTS
from safeckpt.runs.discovery import runs_in
from safeckpt.runs.selection import select
from safeckpt.storage import fs

# The codes for something that is absent. The others are for something that is there, and wrong.
_INCOMPLETE = frozenset({"unfinished", "missing-file", "no-optimizer", "empty-weights"})


@dataclass(frozen=True)
class CheckpointReport:
    path: str
    number: int | None
    problems: list[Problem]
    warnings: list[Problem]

    @property
    def status(self) -> str:
        if not self.problems:
            return "valid"
        return "incomplete" if any(problem.code in _INCOMPLETE for problem in self.problems) else "damaged"


@dataclass(frozen=True)
class RunReport:
    checkpoints: list[CheckpointReport]
    """Newest first, and then those that have no number."""
    warnings: list[Problem]
    counts_steps: bool

    @property
    def resume(self) -> CheckpointReport | None:
        """Names that have no number say nothing of their order, so only a lone one serves."""
        found = self.checkpoints
        ordered = [(n, each.path) for n, each in enumerate(found) if each.number is not None or len(found) == 1]
        chosen = select("", ordered.copy, lambda n, _: next(iter(found[n].problems), None)).chosen
        return found[chosen[0]] if chosen else None

    @property
    def lost(self) -> list[CheckpointReport]:
        resume = self.resume
        return [] if resume is None else self.checkpoints[: self.checkpoints.index(resume)]

    @property
    def steps_lost(self) -> int | None:
        """Up to the newest save that was begun. The run may have got further."""
        if self.resume is None or self.resume.number is None or not self.counts_steps:
            return None
        return (self.checkpoints[0].number or 0) - self.resume.number


def check_run(root: str, *, thorough: bool) -> RunReport:
    names, (run, *rivals) = sorted(fs.listdir(root)), runs_in(root)
    numbered = [] if rivals else run.checkpoints()
    if not numbered and detect(root).is_training:
        return RunReport([_report(root, None, thorough)], [], counts_steps=False)
    reports = [_report(path, step, thorough) for step, path in numbered]
    for step, path in run.unfinished().items():
        problem = Problem("unfinished", path, "this save was cut off, or is still under way.")
        reports.append(CheckpointReport(path, step, [problem], []))
    reports.sort(key=lambda report: -(report.number or 0))
    checked = {report.path for report in reports}
    others = [fs.join(root, name) for name in names if not name.startswith(".")]
    reports += [_report(path, None, thorough) for path in others if path not in checked and detect(path).is_training]
    if not reports:
        raise FileNotFoundError(errno.ENOENT, "There is no training checkpoint here. For other files, use verify", root)
    # A live run may have removed some meanwhile.
    return RunReport([each for each in reports if fs.exists(each.path)], list(_leaks(root)), run.counts_steps)


def _report(path: str, step: int | None, thorough: bool) -> CheckpointReport:
    scope = Scope(Depth.BYTES if thorough else Depth.HEADERS, Purpose.RESUME, step, warnings=True)
    try:
        found = [*check(detect(path), scope), *_leaks(path)]
    except OSError as error:  # the other checkpoints may still be read
        found = [Problem("unreadable", error.filename or path, f"{error.strerror}.")]
    return CheckpointReport(path, step, [p for p in found if not p.is_warning], [p for p in found if p.is_warning])


def _leaks(folder: str) -> Iterator[Problem]:
    path = fs.join(folder, ARGUMENTS)
    try:
        if fs.is_file(path) and holds_secret(path):
            reason = "it holds a token in clear. Remove the file, and revoke the token if shared."
            yield Problem("token", path, reason, is_warning=True)
    except CorruptCheckpointError:  # whose message could quote the file
        yield unchecked(path, "it is damaged, so it was not searched for a token. No resume needs it.")

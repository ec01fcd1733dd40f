"""The status of each checkpoint of a run, and where to resume from. It changes nothing."""

import contextlib
import errno
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

from safeckpt.errors import OTHER_TOOL, CorruptCheckpointError, Problem, raise_if_out_of_resources
from safeckpt.layouts.base import Depth, Purpose, Scope
from safeckpt.layouts.check import check
from safeckpt.layouts.detect import detect
from safeckpt.layouts.files.checks import unchecked
from safeckpt.layouts.torch_save.secrets import holds_secret
from safeckpt.layouts.trainer import ARGUMENTS
from safeckpt.runs.discovery import runs_in, without_emptied
from safeckpt.runs.room import freed_by_removing
from safeckpt.runs.selection import ATTEMPTS, is_gone, select, too_fast
from safeckpt.runs.strays import refuse_unordered
from safeckpt.storage import fs

# The codes for something that is absent. The others are for something that is there, and wrong.
_INCOMPLETE = frozenset({"unfinished", "missing-file", "no-optimizer", "empty-weights"})


@dataclass(frozen=True)
class CheckpointReport:
    path: str
    number: int | None
    problems: list[Problem]
    warnings: list[Problem]
    was_committed: bool = True
    """False for a save that was under way when the folder was listed."""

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
    is_lone: bool = False
    """Whether the folder is itself the one checkpoint."""
    quarantined: dict[str, int] = field(default_factory=dict)

    @property
    def resume(self) -> CheckpointReport | None:
        """Names with no number say nothing of their order. A resume does not go past a file that it cannot read."""
        found = {each.path: each for each in self.checkpoints if each.number is not None or self.is_lone}
        ordered = [(each.number or 0, path) for path, each in found.items()]

        def probe(_: int, path: str) -> Problem | None:
            return next((problem for problem in found[path].problems if problem.code != "unreadable"), None)

        chosen = select("", ordered.copy, probe).chosen
        return found[chosen[1]] if chosen and not found[chosen[1]].problems else None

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
    """If a live run removes what was to be resumed from meanwhile, this goes on to what took its place."""
    report = functools.cache(functools.partial(_report, thorough=thorough))
    for _ in range(ATTEMPTS):
        found = _check_once(root, report)
        gone = [
            each
            for each in found.checkpoints
            if (is_gone(each.path) if each.was_committed else not fs.exists(each.path))
        ]
        left = replace(found, checkpoints=[each for each in found.checkpoints if each not in gone])
        newer = found.checkpoints[: found.checkpoints.index(left.resume)] if left.resume else found.checkpoints
        if not any(each.was_committed and each in gone for each in newer):
            return left
    raise too_fast(root)


def _check_once(root: str, report: Callable[[str, int | None], CheckpointReport]) -> RunReport:
    names, (run, *rivals) = sorted(fs.listdir(root)), runs_in(root)
    numbered = [] if rivals else run.checkpoints()
    if not numbered and detect(root).is_training:
        return RunReport([report(root, None)], [], counts_steps=False, is_lone=True)
    reports = [report(path, step) for step, path in without_emptied(numbered)]
    foreign = [problem for each in reports for problem in each.problems[:1] if problem.code == OTHER_TOOL]
    reports = [each for each in reports if each.path not in {problem.path for problem in foreign}]
    for step, path in run.unfinished().items():
        problem = Problem("unfinished", path, "this save was cut off, or is still under way.")
        reports.append(CheckpointReport(path, step, [problem], [], was_committed=False))
    reports.sort(key=lambda each: -(each.number or 0))
    checked = {each.path for each in reports}
    others = [fs.join(root, name) for name in names if not name.startswith(".")]
    reports += [report(path, None) for path in others if path not in checked and _is_training(path)]
    if not reports:
        refuse_unordered(root)
        raise FileNotFoundError(errno.ENOENT, "There is no training checkpoint here. For other files, use verify", root)
    return RunReport(
        reports, [*foreign, *_leaks(root)], run.counts_steps, quarantined=freed_by_removing(run.quarantined())
    )


def _is_training(path: str) -> bool:
    with contextlib.suppress(FileNotFoundError):
        return not is_gone(path) and detect(path).is_training
    return False


def _report(path: str, step: int | None, thorough: bool) -> CheckpointReport:
    scope = Scope(Depth.BYTES if thorough else Depth.HEADERS, Purpose.RESUME, step, warnings=True)
    try:
        found = [*check(detect(path), scope), *_leaks(path)]
    except OSError as error:  # the other checkpoints may still be read
        raise_if_out_of_resources(error, path)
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

"""Whether a checkpoint is valid, and if not, why."""

from collections.abc import Iterator

from safeckpt.errors import OTHER_TOOL, CheckpointError, CorruptCheckpointError, Problem
from safeckpt.layouts.base import Layout, Purpose, Scope
from safeckpt.layouts.detect import detect
from safeckpt.storage.common.retrying import retrying


def check(layout: Layout, scope: Scope) -> Iterator[Problem]:
    """Each problem once, the cheapest first. Nothing further is read once the caller stops asking."""
    seen: set[Problem] = set()
    try:
        for problem in layout.problems(scope):
            if problem not in seen and (scope.warnings or not problem.is_warning):
                seen.add(problem)
                yield problem
        if scope.warnings and scope.purpose is Purpose.RESUME and all(problem.is_warning for problem in seen):
            yield from layout.warnings(scope)
    except CheckpointError as error:
        # What is chosen unasked is passed over if it is another tool's. What the user has named is refused.
        if not isinstance(error, CorruptCheckpointError) and (error.code, scope.purpose) != (
            OTHER_TOOL,
            Purpose.RESUME,
        ):
            raise
        if error.problem not in seen:
            yield error.problem


def first_problem(path: str, scope: Scope) -> Problem | None:
    try:
        return retrying(lambda: next(check(detect(path), scope), None))
    except FileNotFoundError as error:  # a live run has just deleted it
        return Problem("missing-file", error.filename or path, f"{error.strerror}.")


def require_valid(path: str, scope: Scope) -> None:
    if problem := first_problem(path, scope):
        raise problem.error()

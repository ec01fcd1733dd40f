"""`verify`."""

from dataclasses import dataclass, field

from safeckpt.errors import Problem
from safeckpt.layouts.base import Depth, Purpose, Scope
from safeckpt.layouts.check import check
from safeckpt.layouts.detect import detect
from safeckpt.layouts.opening import ready_to_read
from safeckpt.runtime.progress import shown
from safeckpt.storage.locations import PathOrFile, StorageOptions, resolve, retrying_paths


@dataclass(frozen=True)
class VerifyReport:
    problems: list[str] = field(default_factory=list)
    """A message for each damaged file or tensor."""
    unchecked: list[str] = field(default_factory=list)
    """What could not be checked, as in a file that has no checksums."""

    @property
    def ok(self) -> bool:
        return not self.problems

    def __bool__(self) -> bool:
        return self.ok


def verify(f: PathOrFile, *, progress: bool | None = None, storage_options: StorageOptions = None) -> VerifyReport:
    """Read and check every byte of a checkpoint. Damage is reported, not raised."""
    return report_of(problems_in(resolve(f, storage_options), progress))


def problems_in(f: PathOrFile, progress: bool | None) -> list[Problem]:
    def attempt() -> list[Problem]:
        layout = detect(ready_to_read(f))
        with shown("Checking", f, progress):
            return list(check(layout, Scope(Depth.BYTES, Purpose.VERIFY, warnings=True)))

    return retrying_paths(attempt, f)


def report_of(found: list[Problem]) -> VerifyReport:
    damage = sorted(problem.text for problem in found if not problem.is_warning)
    return VerifyReport(damage, [problem.text for problem in found if problem.is_warning])

"""`verify`."""

from dataclasses import dataclass, field

from safeckpt.engine import in_flight
from safeckpt.engine.foreign import hub
from safeckpt.engine.opening import open_checkpoint
from safeckpt.engine.training_folder import current, damage_in, has_manifest
from safeckpt.errors import CorruptCheckpointError
from safeckpt.storage.places import Place, local_path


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


def verify(f: Place) -> VerifyReport:
    """Read and check every byte of a checkpoint. Damage is reported, not raised."""
    damage: list[CorruptCheckpointError] = []
    unchecked = []
    try:
        path = local_path(f) if not str(f).startswith(hub.SCHEME) else None
        if path is not None:
            in_flight.wait_for(path)
        if path is not None and has_manifest(path):
            return VerifyReport(damage_in(current(path), configs=True))
        with open_checkpoint(f) as checkpoint:
            unchecked = [
                f"{part.name}: {part.unchecked}, so its values were not checked."
                for part in checkpoint.parts
                if part.unchecked
            ]
            checkpoint.check(damage.append)
    except CorruptCheckpointError as error:
        damage.append(error)
    return VerifyReport(sorted(set(map(str, damage))), unchecked)

"""Why a checkpoint of a run is of no use, or wants attention."""

from typing import NamedTuple

from safeckpt.errors import RESTORE

INCOMPLETE = frozenset({"unfinished", "missing-file", "no-optimizer", "empty-weights"})
"""The codes for something that is absent. The others are for something that is there, and wrong."""


class Fault(NamedTuple):
    code: str
    message: str


def reason_of(damage: object) -> str:
    """A message about damage, without the advice that whoever passes over it is already following."""
    return str(damage).partition(f" {RESTORE}")[0]

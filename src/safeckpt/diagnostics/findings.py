"""What a diagnosis consists of."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Finding:
    code: str
    cause: str
    fix: str
    numbers: dict[str, Any] = field(default_factory=dict)
    """What `cause` quotes, with sizes in bytes."""

    @property
    def message(self) -> str:
        return f"{self.cause} {self.fix}"

    def __str__(self) -> str:
        return f"{self.code}: {self.message}"


def size(nbytes: float) -> str:
    """In the units of torch's out-of-memory errors."""
    if nbytes >= 1 << 30:
        return f"{nbytes / (1 << 30):.2f} GiB"
    return f"{nbytes / (1 << 20):.0f} MiB" if nbytes >= 1 << 20 else f"{nbytes / (1 << 10):.3g} KiB"

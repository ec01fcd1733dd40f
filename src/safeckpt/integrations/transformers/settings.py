"""What a Trainer's adapter was asked for."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from safeckpt.integrations import automatic
from safeckpt.training.run import RunOptions


@dataclass(frozen=True)
class Settings:
    options: RunOptions
    state: Mapping[str, Any] = field(default_factory=dict)
    resume: bool = False
    resumes_once: bool = False
    """Whether a second run in the same folder and process starts afresh."""

    def over(self, installed: "Settings | None") -> "Settings":
        if installed is None:
            return self
        options = automatic.combined(self.options, installed.options)
        return Settings(
            options, self.state, self.resume or installed.resume, installed.resumes_once and not self.resume
        )

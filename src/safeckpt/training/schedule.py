"""When a run saves."""

import time
from datetime import timedelta

from safeckpt.runs.retention import whole_number


class Schedule:
    def __init__(self, every: int | timedelta | None, keep_every: int | None) -> None:
        self._seconds: float | None = None
        self._steps: int | None = None
        if isinstance(every, timedelta):
            if every <= timedelta(0):
                raise ValueError(f"every is {every!r}. Pass a time greater than zero.")
            # The clock alone would hardly ever land on a step that is to be kept.
            self._seconds, self._steps = every.total_seconds(), keep_every
        elif every is not None:
            self._steps = whole_number("every, a number of steps or a timedelta,", every, 1)
            if keep_every is not None and keep_every % self._steps:
                raise ValueError(f"keep_every={keep_every} counts steps, so it must be a multiple of every={every}.")
        self._seen: int | None = None
        self.restart_clock()

    def restart_clock(self) -> None:
        self._since = time.monotonic()

    def is_late(self) -> bool:
        """Ranks' clocks differ, so they must share this answer."""
        return self._seconds is not None and time.monotonic() - self._since >= self._seconds

    def reaches(self, step: int) -> bool:
        """Whether `step` is a multiple of the period, or has jumped over one since the last step seen."""
        seen, self._seen = self._seen, step
        if self._steps is None:
            return False
        return step // self._steps > max(0, step - 1 if seen is None else seen) // self._steps

    def go_to(self, step: int) -> None:
        self._seen = step
        self.restart_clock()

"""Which checkpoints a run keeps. No files, no torch."""

import math
import operator
from collections.abc import Collection, Container
from dataclasses import dataclass
from typing import Any

from safeckpt.format.manifest import Manifest


def whole_number(name: str, value: Any, least: int) -> int:
    try:
        number = None if isinstance(value, bool) else operator.index(value)
    except TypeError:
        number = None
    if number is None or number < least:
        error = TypeError if number is None else ValueError
        raise error(f"{name} is {value!r}. Pass a whole number, {least} or more.")
    return number


@dataclass(frozen=True)
class Retention:
    keep_last: int | None = None
    keep_every: int | None = None
    keep_best: int | None = None
    metric: str | None = None
    mode: str = "min"
    best: int | None = None
    """A step that a framework calls its best. It is kept, as one of the `keep_last`."""

    def __post_init__(self) -> None:
        for name in ("keep_last", "keep_every", "keep_best"):
            if (value := getattr(self, name)) is not None:
                whole_number(name, value, 1)
        if self.mode not in ("min", "max"):
            raise ValueError(f"mode is {self.mode!r}. Pass 'min' or 'max'.")
        if (self.keep_best is None) != (self.metric is None) or not isinstance(self.metric, str | None):
            raise ValueError("keep_best and metric go together, as in keep_best=1, metric='val_loss'.")

    @property
    def keeps_all(self) -> bool:
        return self.keep_last is None and self.keep_every is None and self.keep_best is None

    def kept(self, checkpoints: Collection[Manifest], pinned: Container[int] = ()) -> set[int]:
        """The steps to keep: always the newest, the newest that a resume takes, and the last healthy one."""
        steps = sorted(checkpoint.step for checkpoint in checkpoints)
        if self.keeps_all:
            return set(steps)
        finite = [checkpoint for checkpoint in checkpoints if not checkpoint.non_finite]
        kept = {
            *steps[-1:],
            *sorted(checkpoint.step for checkpoint in finite)[-1:],
            *sorted(checkpoint.step for checkpoint in finite if checkpoint.is_healthy)[-1:],
            *(step for step in steps if step in pinned or step == self.best),
        }
        if self.keep_last is not None:
            counted = (step for step in steps if step not in pinned)
            kept.update(sorted(counted, key=lambda step: step == self.best)[-self.keep_last :])
        if self.keep_every is not None:
            kept.update(step for step in steps if step % self.keep_every == 0)
        if self.metric is not None:
            sign = 1 if self.mode == "min" else -1
            scores = [(sign * c.metrics.get(self.metric, math.nan), c.step) for c in finite]
            ranked = sorted((score, step) for score, step in scores if not math.isnan(score))
            kept.update(step for _, step in ranked[: self.keep_best])
        return kept

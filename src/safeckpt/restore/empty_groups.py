"""Targets with other parameter groups than were saved, which a scheduler counts too.

DeepSpeed drops an optimizer's empty groups, and other engines keep them. A pipeline's stage may have only some.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from safeckpt.core import internals
from safeckpt.core.comparison import picture, same


class Regrouping(NamedTuple):
    saved: int
    """How many groups were saved."""
    sources: list[int | None]
    """For each of the target's groups, its number in the checkpoint. None for an empty one."""
    optimizer: Any = None
    """Where it holds only for the schedulers of this one."""

    def applied(self, saved: Sequence[Any], own: Sequence[Any]) -> list[Any]:
        return [each if source is None else saved[source] for source, each in zip(self.sources, own, strict=True)]


def regrouping(saved: Sequence[Mapping[str, Any]], own: Sequence[Mapping[str, Any]]) -> Regrouping | None:
    """None unless their numbers differ, and only by empty groups."""
    filled = [number for number, group in enumerate(saved) if group["params"]]
    if len(saved) == len(own) or len(filled) != sum(bool(group["params"]) for group in own):
        return None
    return Regrouping(len(saved), [filled.pop(0) if group["params"] else None for group in own])


def regroup_scheduler(saved: dict[str, Any], own: Mapping[str, Any], change: Regrouping) -> None:
    """In place, its lists that have an item for each group."""
    inner = internals.inner_schedulers(saved)
    for key, value in saved.items():
        are_lists = type(value) is list and type(own.get(key)) is list and value is not inner
        fits = are_lists and (len(value), len(own[key])) == (change.saved, len(change.sources))
        # One that the target has just so may be as long as the groups by chance, as one of milestones is.
        if fits and (key in internals.LISTS_BY_GROUP or not same(picture(value), picture(own[key]))):
            saved[key] = change.applied(value, own[key])
    for theirs, ours in zip(inner, internals.inner_schedulers(own), strict=False):
        regroup_scheduler(theirs, ours, change)

"""Finding a target's state among the other entries of a checkpoint."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from safeckpt.core.containers import child_path
from safeckpt.core.kinds.classes import is_stateful
from safeckpt.errors import MismatchError, some_of
from safeckpt.format.structure import Child, Structure, joined
from safeckpt.format.tree import Node
from safeckpt.tensorio.read.checkpoint import Checkpoint
from safeckpt.tensorio.read.materialize import build

_DEEPEST = 3
# A container of more containers than this is data, such as a log, and not a set of entries.
_MOST_ENTRIES = 64


class Subtree(NamedTuple):
    """A node, and its path within the checkpoint."""

    node: Node
    path: str


def locate(
    checkpoint: Checkpoint, start: Subtree, fit: Callable[[Node], tuple[int, ...]], rivals: Sequence[Subtree] = ()
) -> Subtree | None:
    """The dict at or below `start` that fits best. None if none fits at all; an error if two fit alike.

    `rivals` are never chosen, but one that fits as well elsewhere makes the choice ambiguous.
    """
    structure = checkpoint.structure
    fits = [(fit(subtree.node), subtree) for subtree in dicts_from(structure, start)]
    best = max((score for score, _ in fits), default=())
    if not any(best):
        return None
    winners = {id(structure.resolve(subtree.node)): subtree for score, subtree in reversed(fits) if score == best}
    paths = [subtree.path for subtree in reversed(winners.values())]
    paths += [
        subtree.path
        for subtree in rivals
        if not subtree.path.startswith(joined(paths[0], "")) and fit(subtree.node) >= best
    ]
    if len(paths) > 1:
        raise MismatchError(
            f"{some_of(paths)} all fit the target. Choose one, as in entry={paths[0] or paths[1]!r}.",
            path=checkpoint.name,
        )
    return next(iter(winners.values()))


def matched(checkpoint: Checkpoint, items: Mapping[Any, Any], node: Node) -> dict[Any, Child]:
    """For each key of `items` that the saved container has too, the saved item."""
    structure = checkpoint.structure
    children = structure.contents(node)
    # Such keys are equal only to themselves, so nothing but their order is left to go by.
    by_order = [child for child in children if structure.is_tensor(child.key) or structure.is_mapping(child.key)]
    anonymous = [key for key in items if isinstance(key, Tensor) or is_stateful(key)] if by_order else []
    found = dict(zip(anonymous, by_order, strict=True)) if len(anonymous) == len(by_order) else {}
    others = [child for child in children if child not in by_order] if by_order else children
    # Built as a dict, so that they are checked as any dict's keys are.
    numbered = ["dict", *(part for number, child in enumerate(others) for part in (child.key, number))]
    by_key = {key: others[number] for key, number in build(checkpoint, {"": numbered})[""].items()}
    found |= {key: by_key[key] for key in items if key not in found and key in by_key}
    if len(found) < len(items):  # JSON and the like turn 1 into "1", and an enum into its name
        by_label = {child.label: child for key, child in by_key.items() if key not in items and child.label[:1] != "#"}
        labels = {key: child_path("", key, 0) for key in items if key not in found}
        found |= {key: by_label.pop(label) for key, label in labels.items() if label in by_label}
    return found


def dicts_from(structure: Structure, start: Subtree, depth: int = 0) -> Iterator[Subtree]:
    if structure.is_mapping(start.node):
        yield start
    if depth < _DEEPEST:
        inner = [
            Subtree(child.node, joined(start.path, child.label))
            for child in structure.contents(start.node)
            if structure.is_container(child.node)
        ]
        for subtree in inner if len(inner) <= _MOST_ENTRIES else ():
            yield from dicts_from(structure, subtree, depth + 1)

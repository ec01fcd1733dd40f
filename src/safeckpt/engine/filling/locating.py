"""Finding a target's state among the other entries of a checkpoint."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from safeckpt.engine.checkpoint import Checkpoint
from safeckpt.errors import MismatchError, some_of
from safeckpt.format.structure import Structure, joined
from safeckpt.format.tree import Node, tag_of

_DEEPEST = 3
# A container of more containers than this is data, such as a log, and not a set of entries.
_MOST_ENTRIES = 64


class Spot(NamedTuple):
    """A node, and its path within the checkpoint."""

    node: Node
    path: str


def locate(
    checkpoint: Checkpoint, start: Spot, fit: Callable[[Node], tuple[int, ...]], rivals: Sequence[Spot] = ()
) -> Spot | None:
    """The dict at or below `start` that fits best. None if none fits at all; an error if two fit alike.

    `rivals` are never chosen, but one that fits as well elsewhere makes the choice ambiguous.
    """
    structure = checkpoint.structure
    fits = [(fit(spot.node), spot) for spot in dicts_from(structure, start)]
    best = max((score for score, _ in fits), default=())
    if not any(best):
        return None
    winners = {id(structure.resolve(spot.node)): spot for score, spot in reversed(fits) if score == best}
    paths = [spot.path for spot in reversed(winners.values())]
    paths += [spot.path for spot in rivals if not spot.path.startswith(joined(paths[0], "")) and fit(spot.node) >= best]
    if len(paths) > 1:
        raise MismatchError(
            f"{checkpoint.name}: {some_of(paths)} all fit the target, and nothing was changed. Choose one, as in "
            f"entry={paths[0] or paths[1]!r}."
        )
    return next(iter(winners.values()))


def dicts_from(structure: Structure, start: Spot, depth: int = 0) -> Iterator[Spot]:
    if structure.is_mapping(start.node):
        yield start
    if depth < _DEEPEST:
        inner = [
            Spot(child.node, joined(start.path, child.label))
            for child in structure.children(start.node)
            if structure.is_mapping(child.node) or tag_of(structure.resolve(child.node)) in ("list", "tuple")
        ]
        for spot in inner if len(inner) <= _MOST_ENTRIES else ():
            yield from dicts_from(structure, spot, depth + 1)

"""What a checkpoint says of an optimizer's parameters, checked before anything relies on it."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from safeckpt.errors import RESTORE, CorruptCheckpointError, MismatchError
from safeckpt.format.tree import TRAINABLE, UNNAMED, Node, tag_of
from safeckpt.tensorio.read.checkpoint import Checkpoint


class Recorded(NamedTuple):
    name: tuple[str, str] | None = None
    """Its module's path, and its name within that."""
    is_trainable: bool = False
    values: Node = None
    """For one that is outside every module."""


def recorded_parameters(checkpoint: Checkpoint, optimizer: Node) -> list[Recorded]:
    """Empty unless it is an `optimizer` node."""
    if tag_of(node := checkpoint.structure.resolve(optimizer)) != "optimizer":
        return []

    def parsed(item: Node) -> Recorded | None:
        if tag_of(item) in ("tuple", TRAINABLE) and _are_strings(item[1:], 2):
            return Recorded((item[1], item[2]), item[0] == TRAINABLE)
        if tag_of(item) == UNNAMED and len(item) == 2:
            return Recorded(values=item[1])
        return Recorded() if item is None else None

    recorded = [parsed(item) for item in node[1][1:]] if tag_of(node[1]) == "list" else [None]
    if None in recorded:
        raise CorruptCheckpointError("an optimizer's list of names is not valid.", path=checkpoint.name, advice=RESTORE)
    return [each for each in recorded if each is not None]


def own_names(groups: Sequence[Mapping[str, Any]]) -> list[str]:
    """The `param_names`. Empty unless every group has one for each parameter, as an edited one may not."""
    is_named = all(_are_strings(group.get("param_names"), len(group["params"])) for group in groups)
    return [name for group in groups for name in group["param_names"]] if is_named else []


def check_groups(checkpoint: Checkpoint, groups: Any, path: str) -> None:
    try:
        hash(tuple(tuple(group["params"][:]) for group in groups))
        is_usual = isinstance(groups, (list, tuple)) and all(isinstance(group, dict) for group in groups)
    except (TypeError, LookupError):
        is_usual = False
    if not is_usual:
        raise MismatchError(
            f"the param_groups of {path or 'the optimizer'!r} are not in torch's form. "
            "Read them with load, and pass them to the optimizer's own load_state_dict.",
            path=checkpoint.name,
        )


def _are_strings(values: object, count: int) -> bool:
    return isinstance(values, (list, tuple)) and len(values) == count and all(type(each) is str for each in values)

"""From a live state to flat records."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any

from torch import Tensor

from safeckpt.core.capture import AsPlain, Capture, Leaf
from safeckpt.core.flat import Finisher, Flat, unique_names
from safeckpt.core.kinds.base import Blob, Refusal
from safeckpt.core.kinds.torch_values import name_of
from safeckpt.core.sharing import Home, find_homes, first_overlap
from safeckpt.core.state_index import StateIndex
from safeckpt.format.deferred import Deferred
from safeckpt.format.dtypes import DTYPES
from safeckpt.format.entries import HOST, Entry
from safeckpt.format.strides import is_dense, row_major, without_gaps
from safeckpt.format.tree import Node
from safeckpt.runtime import collector


def every_name(_: str) -> bool:
    return True


def flatten(
    state: Any,
    *,
    in_full: Callable[[str], bool] | None = None,
    unpickled: Mapping[int, Callable[[], Any]] | None = None,
    state_index: StateIndex | None = None,
    as_plain: AsPlain | None = None,
    as_pickled: bool = False,
    name_prefix: str = "",
) -> Flat:
    """Take `state` apart without copying its tensors. Whatever cannot be saved is refused here.

    `in_full` picks the names that get an entry even where another entry has their values. `name_prefix` is left
    out of the entries' names, which other readers see, and stays in the keys.
    The other arguments are as for `Capture`.
    """
    with collector.paused(len(state) if isinstance(state, (dict, list)) else 0):  # as many as a glance shows
        capture = Capture(state, in_full is not None, unpickled, state_index, as_plain, as_pickled)
        flat = _flattened(capture, state, in_full, name_prefix)
    if as_pickled and (pair := first_overlap(flat.values)):
        first, second = (flat.entries[index].name for index in pair)
        raise Refusal(f"it overlaps with {first!r}, and would come back apart. Save the tensor they lie in").at(second)
    return flat


def _flattened(capture: Capture, state: Any, in_full: Callable[[str], bool] | None, name_prefix: str) -> Flat:
    leaves = capture.leaves
    # The first of equal tensors becomes their home, so those that are written anyway go first.
    ranked = leaves if in_full is None else sorted(leaves, key=lambda leaf: not in_full(leaf.path))
    found = find_homes([leaf.value for leaf in ranked], [leaf.storage for leaf in ranked])
    homes = {ranked[n]: home for n, home in found.items()}
    tied: dict[Hashable, int] = {}
    for n, leaf in enumerate(ranked):
        if leaf.tie is not None and tied.setdefault(leaf.tie, n) != n:
            homes[leaf] = Home(tied[leaf.tie], None)
    stored = [leaf for leaf in leaves if leaf not in homes or (in_full is not None and in_full(leaf.path))]
    unnamed = "" if isinstance(state, dict) else "tensor"
    names = unique_names([leaf.path.removeprefix(name_prefix) or unnamed for leaf in stored], set())
    entries = [entry_of(name, leaf) for name, leaf in zip(names, stored, strict=True)]
    indices = {leaf: index for index, leaf in enumerate(stored)}
    borrowed = {leaf: _borrowing(leaf, home, indices[ranked[home.tensor]]) for leaf, home in homes.items()}
    tree = Finisher(entries, indices, borrowed, capture.repeated).finish(capture.root)
    try:
        tree.check(entries)  # the reader's own check
    except ValueError as error:
        raise Refusal(f"{error}. Flatten it").at("") from None
    values = [leaf.value.array if isinstance(leaf.value, Blob) else leaf.value for leaf in stored]
    dropped = {leaf.path: entries[node[1]].name for leaf, node in borrowed.items() if leaf not in indices}
    return Flat(entries, values, tree, dropped, capture.unreadable, capture.reduced)


def entry_of(name: str, leaf: Leaf) -> Entry:
    if (like := leaf.like) is not None:
        return Entry(name, like.dtype, like.shape, like.strides, like.device)
    value = leaf.value
    if isinstance(value, Blob):
        return Entry(name, value.dtype, value.shape, device=HOST)
    if isinstance(value, Deferred):
        return Entry(name, value.dtype, value.shape, device=value.device)
    dtype, shape, strides = name_of(value.dtype), tuple(value.shape), value.stride()
    if dtype not in DTYPES:
        raise Refusal(f"safeckpt does not know {value.dtype}. Upgrade safeckpt, or save a view as uint8").at(leaf.path)
    if any(getattr(value, "names", ())):
        raise Refusal("its dimensions have names. Save tensor.rename(None)").at(leaf.path)
    if leaf.is_computed_with and 0 not in strides and not is_dense(shape, strides):
        strides = without_gaps(shape, strides)  # a matrix product rounds in another way if it is transposed
    kept = strides != row_major(shape) and 0 not in shape and is_dense(shape, strides)
    return Entry(name, dtype, shape, strides if kept else None, "cpu" if value.is_cpu else str(value.device))


def _borrowing(leaf: Leaf, home: Home, entry: int) -> Node:
    if home.offset is None:
        return ["tensor", entry]
    view = leaf.value
    assert isinstance(view, Tensor)
    return ["view", entry, home.offset, name_of(view.dtype), ["tuple", *view.shape], ["tuple", *view.stride()]]

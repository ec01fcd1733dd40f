"""Reading the ZeRO optimizers that safeckpt 0.1.0 saved under `round_robin_gradients`.

It cut each group's flat buffer in the order of the optimizer's parameters, while DeepSpeed had dealt them out: first
every nth from the first, then every nth from the second, and so on, for n ranks. So all values are in the file. Joined
in the saved order and cut in the dealt one, they are right, and the weights tell whether that is needed.
"""

import bisect
import dataclasses
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import cache, partial
from itertools import accumulate, starmap
from typing import TypeAlias

import torch
from torch import Tensor

from safeckpt.core.kinds.torch_values import constant
from safeckpt.core.parallel.masters import SAMPLED, Likeness, Pair, are_misplaced, likeness
from safeckpt.core.parallel.zero import CHECKED, MASTERS
from safeckpt.core.tensors import transfer
from safeckpt.errors import MismatchError
from safeckpt.format.dtypes import DTYPES
from safeckpt.format.tree import Node, tag_of
from safeckpt.layouts.opening import open_checkpoint, under
from safeckpt.restore.locating import Subtree, dicts_from
from safeckpt.restore.optimizer_fit import recorded_parameters
from safeckpt.runtime import progress
from safeckpt.runtime.log import logger
from safeckpt.runtime.switches import WAY_ON, only_warns
from safeckpt.tensorio.read.checkpoint import Checkpoint

WeightOf: TypeAlias = Callable[[int], Tensor | None]
"""From a parameter's position to the first of its values, where those can be had."""

_COMPARED_IN_A_GROUP = 16
_MOST_RANKS = 4096


def is_unchecked(checkpoint: Checkpoint, optimizer: Node) -> bool:
    parts = checkpoint.structure.by_label(optimizer)
    return MASTERS in parts and CHECKED not in parts and checkpoint.structure.is_optimizer_state(optimizer)


def with_true_order(checkpoint: Checkpoint) -> Checkpoint:
    """Have it give such state under its true names, or refuse to give it."""
    if not any(f"{MASTERS}." in entry.name for entry in checkpoint.entries):
        return checkpoint
    for subtree in dicts_from(checkpoint.structure, Subtree(checkpoint.root, "")):
        if is_unchecked(checkpoint, subtree.node):
            with ExitStack() as files:
                reorder(checkpoint, subtree, _saved_weights(checkpoint, subtree.node, files))
    return checkpoint


def reorder(checkpoint: Checkpoint, optimizer: Subtree, weight_of: WeightOf) -> None:
    source = dataclasses.replace(checkpoint, relocated={}, refused={})
    groups = list(_groups(source, optimizer.node, cache(weight_of)))
    with progress.counted_by(None):
        wrong = [group for group in groups if any(likeness(*pair) for pair in group.samples(1))]
        counts = {group.best_count() for group in wrong} - {1}
        # In a group of weights that are all alike, such as new norms, the other groups decide.
        chosen = [min([*counts, 1], key=group.distance) for group in groups]
        found = [each for group, count in zip(groups, chosen, strict=True) for each in group.samples(count)]
    name = optimizer.path or "the optimizer"
    # The best of many orders fits somewhat by chance, so more must fit exactly than not at all.
    tally = Counter(starmap(likeness, found))
    if len(counts) > 1 or are_misplaced(found) or tally[Likeness.UNRELATED] > max(1, tally[Likeness.SAME]):
        reason = (
            f"{name!r} has fp32 masters that are not the saved weights. safeckpt 0.1.0 saved a ZeRO optimizer's state "
            "under the wrong names where DeepSpeed reorders its buffers, and the order cannot be worked out here. The "
            "weights are right: load the model alone with load_into, and go on with a new optimizer. If you had "
            f"set the weights by hand just before the save, the names are right. {WAY_ON}."
        )
        # Before the first step there are no moments to misplace, and weights are often set by hand.
        if only_warns() or not source.structure.children(source.structure.by_label(optimizer.node)["state"]):
            logger.warning("%s: %r has fp32 masters that are not the saved weights.", checkpoint.name, name)
        else:
            checkpoint.refused |= dict.fromkeys(source.structure.entries_under([optimizer.node]), reason)
    elif counts:
        logger.warning(
            "%s: %r was saved by safeckpt 0.1.0 under round_robin_gradients, with its state under the wrong names. "
            "It is read in the right order.",
            checkpoint.name,
            name,
        )
        for group, count in zip(groups, chosen, strict=True):
            checkpoint.relocated |= group.relocations(count) if count > 1 else {}


class _Buffer:
    """One flat buffer, as the entries that it was cut into."""

    def __init__(self, checkpoint: Checkpoint, entries: Sequence[int]) -> None:
        self._checkpoint, self.entries = checkpoint, entries
        self.dtype = checkpoint.entries[entries[0]].dtype
        self._starts = [0, *accumulate(checkpoint.entries[index].nbytes for index in entries)]

    def read(self, first_element: int, start: int, out: memoryview) -> None:
        at = first_element * DTYPES[self.dtype].itemsize + start
        while out:
            number = bisect.bisect_right(self._starts, at) - 1
            size = min(len(out), self._starts[number + 1] - at)
            self._checkpoint.read_range(self.entries[number], at - self._starts[number], out[:size])
            at, out = at + size, out[size:]


class _Group:
    def __init__(self, buffers: list[_Buffer], sizes: list[int], positions: list[int], weight_of: WeightOf) -> None:
        """The first of the `buffers` is the masters'."""
        self._buffers, self._sizes = buffers, sizes
        self._weight_of: WeightOf = lambda number: weight_of(positions[number])
        spread = range(1, len(sizes), max(1, len(sizes) // _COMPARED_IN_A_GROUP))
        self._compared = [number for number in (*spread, 0) if sizes[number]]

    def _offsets(self, count: int) -> dict[int, int]:
        dealt = sorted(range(len(self._sizes)), key=lambda number: number % count)
        return dict(zip(dealt, accumulate((self._sizes[number] for number in dealt), initial=0), strict=False))

    def samples(self, count: int) -> Iterator[Pair]:
        """If the parameters were dealt out to `count` ranks."""
        offsets, masters = self._offsets(count), self._buffers[0]
        for number in self._compared:
            if (weight := self._weight_of(number)) is not None and weight.numel() <= self._sizes[number]:
                yield _values(partial(masters.read, offsets[number]), len(weight), masters.dtype), weight.cpu()

    def distance(self, count: int, give_up_at: float = math.inf) -> tuple[int, int]:
        unrelated = edited = 0
        for found in starmap(likeness, self.samples(count)):
            unrelated, edited = unrelated + (found is Likeness.UNRELATED), edited + (found is Likeness.EDITED)
            if unrelated > give_up_at:
                break
        return unrelated, edited

    def best_count(self) -> int:
        best, least = 1, self.distance(1)
        for count in range(2, min(len(self._sizes), _MOST_RANKS + 1)):
            if least > (0, 0) and (distance := self.distance(count, least[0])) < least:
                best, least = count, distance
        return best

    def relocations(self, count: int) -> dict[int, Callable[[int, memoryview], None]]:
        offsets = self._offsets(count)
        return {
            index: partial(buffer.read, offsets[number])
            for buffer in self._buffers
            for number, index in enumerate(buffer.entries)
        }


def _values(read: Callable[[int, memoryview], None], count: int, dtype: str) -> Tensor:
    values = torch.empty(count, dtype=constant(dtype), device="cpu")
    read(0, transfer.host_bytes(values) or memoryview(b""))
    return values


def _groups(checkpoint: Checkpoint, optimizer: Node, weight_of: WeightOf) -> Iterator[_Group]:
    structure, parts = checkpoint.structure, checkpoint.structure.by_label(optimizer)
    masters, states = structure.by_label(parts[MASTERS]), structure.by_label(parts["state"])
    for group in structure.children(parts["param_groups"]):
        positions = [each.node for each in structure.children(structure.by_label(group.node)["params"])]
        if not positions or not all(
            type(each) is int and tag_of(masters.get(str(each))) == "tensor" for each in positions
        ):
            continue
        held = [{"": masters[str(each)]} | structure.by_label(states.get(str(each))) for each in positions]
        shapes = [checkpoint.entries[each[""][1]].shape for each in held]
        buffers = []
        for key in held[0]:
            layouts = [structure.layout(each[key]) if tag_of(each.get(key)) == "tensor" else None for each in held]
            if key != "step" and layouts[0] and layouts == [(layouts[0][0], shape) for shape in shapes]:
                buffers.append(_Buffer(checkpoint, [each[key][1] for each in held]))
            elif not key:
                break
        if buffers:
            yield _Group(buffers, list(map(math.prod, shapes)), positions, weight_of)


def _saved_weights(checkpoint: Checkpoint, optimizer: Node, files: ExitStack) -> WeightOf:
    recorded = recorded_parameters(checkpoint, optimizer)

    @cache
    def weights_of(owner: str) -> tuple[Checkpoint, Mapping[str, Node]]:
        source = checkpoint
        if (
            checkpoint.has_entry_files
            and checkpoint.structure.by_label(checkpoint.root).get(owner.partition(".")[0], 0) is None
        ):
            source = files.enter_context(open_checkpoint(checkpoint.name, wanted=under(owner)))
        try:
            return source, source.structure.by_label(source.structure.subtree(owner))
        except MismatchError:  # it was taken out, or saved in another way
            return source, {}

    def weight_of(position: int) -> Tensor | None:
        if not 0 <= position < len(recorded) or (name := recorded[position].name) is None:
            return None
        source, weights = weights_of(name[0])
        node = source.structure.data(next((weights[key] for key in _spellings(name[1]) if key in weights), None))
        if tag_of(node) != "tensor" or not constant((entry := source.entries[node[1]]).dtype).is_floating_point:
            return None
        return _values(partial(source.read_range, node[1]), min(SAMPLED, math.prod(entry.shape)), entry.dtype)

    return weight_of


def _spellings(name: str) -> Iterator[str]:
    """PEFT's files leave out the adapter's name, and the wrapper around a module that it trains whole."""
    yield name
    parts = name.split(".")
    for position in reversed(range(len(parts))):
        start = position - (parts[position - 1 : position] == ["modules_to_save"])
        yield (shorter := ".".join(parts[:start] + parts[position + 1 :]))
        yield f"base_model.model.{shorter}"

"""A model's weights in any checkpoint, as deferred tensors by name."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch

from safeckpt.core.flatten import every_name
from safeckpt.errors import MismatchError, UnsupportedValueError, some_of
from safeckpt.format.deferred import Deferred, refuse_unreadable
from safeckpt.format.keys import without_wrappers
from safeckpt.format.structure import Structure, joined
from safeckpt.format.tree import Node
from safeckpt.layouts import hub
from safeckpt.layouts.base import View
from safeckpt.layouts.detect import detect
from safeckpt.layouts.opening import open_checkpoint, ready_to_read, under
from safeckpt.restore import round_robin
from safeckpt.restore.flattened_optimizers import is_flattened
from safeckpt.restore.locating import Subtree, dicts_from
from safeckpt.restore.masters import with_masters
from safeckpt.storage.locations import PathOrFile
from safeckpt.tensorio.read.checkpoint import Checkpoint
from safeckpt.tensorio.read.compare import StoredBytes, largest_difference

# Where training scripts put the weights, the likeliest first.
_USUAL_KEYS = ("model", "state_dict", "model_state_dict", "module")


class Stored(Deferred):
    def __init__(self, checkpoint: Checkpoint, node: Node) -> None:
        layout = checkpoint.structure.layout(node)
        assert layout is not None
        (self.dtype, self.shape), self.device = layout, "cpu"
        self.checkpoint, self.node, self._fill = checkpoint, node, StoredBytes(checkpoint, node)

    def __call__(self, start: int, out: memoryview) -> None:
        self._fill(start, out)

    def equals(self, other: "Stored") -> bool:
        """torch.distributed.checkpoint, for one, stores a tie as two tensors."""
        if other is self or other.shape != self.shape:
            return other is self
        return largest_difference(self.checkpoint, self.node, other.checkpoint, other.node) is None


class Weights(NamedTuple):
    checkpoint: Checkpoint
    subtree: Subtree
    tensors: dict[str, Stored]
    """Without the names of torch's wrappers. Tied names have one object."""
    others: dict[str, Node]
    """What lies among them and is no tensor."""


def may_have_masters(src: PathOrFile) -> bool:
    return not hub.is_named_by(src) and bool(detect(ready_to_read(src)).sharded_entries)


@contextmanager
def open_weights(
    src: PathOrFile, entry: str | None, cast: torch.dtype | None, *, takes_live_keys: bool = False
) -> Iterator[Weights]:
    """For a `cast` to 32 bits or more, a ZeRO optimizer's master weights take the place of 16-bit ones.

    Those have the live model's keys, which a Trainer's own file of weights may not. Nor has its adapter's file what
    was trained beside the adapter.
    """
    layout = None if hub.is_named_by(src) else detect(ready_to_read(src))
    wants_masters = cast is not None and cast.itemsize > 2 and bool(layout and layout.sharded_entries)
    wanted = under("model" if entry is None and layout and "model" in layout.files else entry)
    is_adapter = layout is not None and os.path.basename(layout.files.get("model", "")).startswith("adapter_model")
    takes_live_keys &= (wants_masters or is_adapter) and layout is not None and layout.has_zeros_state
    with open_checkpoint(src, wanted=None if wants_masters else wanted, view=View(to_resume=takes_live_keys)) as opened:
        structure = round_robin.with_true_order(opened).structure
        subtree = _weights_in(opened) if entry is None else Subtree(structure.subtree(entry), entry)
        yield weights_at(opened, with_masters(opened, subtree, every_name) if wants_masters else subtree)


def weights_at(checkpoint: Checkpoint, subtree: Subtree) -> Weights:
    structure, made = checkpoint.structure, dict[str, Stored]()
    weights = Weights(checkpoint, subtree, {}, {})
    refuse_unreadable(subtree.node, checkpoint.name, subtree.path)
    for label, _, node in structure.children(subtree.node):
        refuse_unreadable(node, checkpoint.name, path := joined(subtree.path, label))
        if not structure.is_tensor(node):
            weights.others[label] = node
        elif structure.layout(node) is None:
            reason = f"{path!r} is a sparse or a quantized tensor, or of a subclass, and only plain ones will do."
            raise UnsupportedValueError(reason, path=checkpoint.name, advice="Use convert, or the live model.")
        else:
            weights.tensors[without_wrappers(label)] = made.setdefault(
                repr(structure.data(node)), Stored(checkpoint, node)
            )
    if not weights.tensors:
        held = some_of(list(weights.others)) or "a single value"
        reason = f"there are no weights in {subtree.path or 'it'!r}, which holds {held}."
        raise MismatchError(reason, path=checkpoint.name, advice="Pass entry= with the path of a state dict.")
    return weights


def _weights_in(checkpoint: Checkpoint) -> Subtree:
    structure, root = checkpoint.structure, Subtree(checkpoint.root, "")
    everything = list(dicts_from(structure, root))
    optimizers = tuple(f"{each.path}." for each in everything if _is_optimizers(structure, each.node))
    counts = {
        each.path: count
        for each in everything
        if not f"{each.path}.".startswith(optimizers)
        and (count := sum(structure.is_tensor(child.node) for child in structure.children(each.node)))
    }
    named = ([path for path in counts if path.rpartition(".")[2] == key] for key in _USUAL_KEYS)
    is_flat = 2 * counts.get("", 0) > sum(counts.values())
    paths = next(filter(None, named), [""] if is_flat else list(counts))
    unreadable = [error for path, error in checkpoint.unreadable.items() if path in _USUAL_KEYS or not paths]
    if unreadable:
        raise unreadable[0]
    if len(paths) > 1:
        advice = f"Choose one, as in entry={paths[0] or paths[1]!r}."
        raise MismatchError(f"{some_of(paths)} may all be the weights.", path=checkpoint.name, advice=advice)
    return next((each for each in everything if [each.path] == paths), root)


def _is_optimizers(structure: Structure, node: Node) -> bool:
    return structure.is_optimizer_state(node) or is_flattened(structure, node)

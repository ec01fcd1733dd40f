"""The four functions of `safetensors.torch`, with their signatures and return values."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from safeckpt.api.loading import load
from safeckpt.core import hollow
from safeckpt.core.capture import state_of
from safeckpt.core.devices import Device, Placement
from safeckpt.core.flatten import flatten
from safeckpt.core.kinds.base import Refusal
from safeckpt.core.kinds.tensors import KINDS, is_plain
from safeckpt.core.rebuild import Rebuilder
from safeckpt.core.sharing import find_homes, storage_key
from safeckpt.core.wrappers import unwrap
from safeckpt.engine.checkpoint import open_checkpoint
from safeckpt.engine.materialize import read_values
from safeckpt.engine.store import store_file
from safeckpt.errors import MismatchError, UnsupportedValueError, some_of
from safeckpt.format.entries import HOST
from safeckpt.format.header import checked_metadata
from safeckpt.format.json_text import is_unicode
from safeckpt.format.tree import MAPPINGS, Node, Tree, pairs, tag_of
from safeckpt.storage.places import Place


def save_file(tensors: Mapping[str, Tensor], filename: Place, metadata: Mapping[str, str] | None = None) -> None:
    """Save a dict of tensors, which may be tied or non-contiguous. Every name is written in full."""
    if not isinstance(tensors, Mapping):
        raise UnsupportedValueError(f"save_file takes a dict of tensors, not a {type(tensors).__name__}. Use save.")
    detached = {}
    for name, tensor in tensors.items():
        try:
            if not isinstance(name, str) or not isinstance(tensor, Tensor):
                raise Refusal("save_file takes only strings as keys and tensors as values. Use safeckpt.save")
            hollow.check_whole(tensor)
        except Refusal as refusal:
            raise refusal.at(str(name)) from None
        detached[name] = tensor.detach()
    store_file(flatten(detached, dedupe=False), filename, checked_metadata(metadata), durable=True)


def save_model(
    model: nn.Module,
    filename: Place,
    metadata: Mapping[str, str] | None = None,
    force_contiguous: bool = True,
) -> None:
    """Save a model's weights, unwrapped, with each tied tensor once. Any layout saves, forced or not."""
    flat = flatten(model)
    ties = {name: kept for name, kept in flat.dropped.items() if is_unicode(name) and name != "format"}
    ties = {name: kept for name, kept in ties.items() if not name.startswith("safeckpt.")}
    store_file(flat, filename, ties | checked_metadata(metadata), durable=True)


def load_file(filename: Place, device: Device = "cpu", *, backend: str = "mmap") -> dict[str, Tensor]:
    """Load a flat dict of tensors onto `device`. Whatever the `backend`, they own their memory.

    Of a nested state it returns what a stock reader sees: the stored tensors, under their dotted names.
    """
    with open_checkpoint(filename) as checkpoint:
        tree, entries = checkpoint.read_tree(), checkpoint.entries
        values = read_values(checkpoint, range(len(entries)), Placement(device))
    if tag_of(tree.root) in MAPPINGS and all(
        type(key) is str and _is_tensor(value, tree) for key, value in pairs(tree.root, entries)
    ):
        return dict(Rebuilder(checkpoint.name, tree, entries, values).build(tree.root))
    return {entry.name: values[index] for index, entry in enumerate(entries) if entry.device != HOST}


def _is_tensor(node: Node, tree: Tree) -> bool:
    tag = tag_of(tree.shared[node[1]] if tag_of(node) == "ref" else node)
    return tag in ("tensor", "view", *(kind.tag for kind in KINDS))


def load_model(
    model: nn.Module, filename: Place, strict: bool = True, device: Device = "cpu", *, backend: str = "mmap"
) -> tuple[set[str], list[str]]:
    """Load weights into a model, wrapped or not, and return the missing and the unexpected names."""
    state: Any = load(filename, device)
    own = {name: t for name, t in state_of(model).items() if isinstance(t, Tensor) and is_plain(t)}
    names = list(own)
    homes = find_homes(list(own.values()), [storage_key(tensor) for tensor in own.values()])
    home_of = {name: homes[n].tensor if n in homes else n for n, name in enumerate(names)}
    filled = {
        home_of[name] for n, name in enumerate(names) if name in state and (n not in homes or homes[n].offset is None)
    }
    result = unwrap(model).load_state_dict(state, strict=False)
    missing = {name for name in result.missing_keys if home_of.get(name) not in filled}
    if strict and (missing or result.unexpected_keys):
        raise MismatchError(
            f"{filename!s} does not fit {type(model).__name__}. Missing: {some_of(sorted(missing)) or 'none'}. "
            f"Unexpected: {some_of(result.unexpected_keys) or 'none'}."
        )
    return missing, list(result.unexpected_keys)

"""The four functions of `safetensors.torch`, with their signatures and return values."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn

from safeckpt.api.loading import load_into
from safeckpt.api.writing import Prepared, write_now
from safeckpt.core.capture import state_of
from safeckpt.core.flat import Flat
from safeckpt.core.flatten import every_name, flatten
from safeckpt.core.kinds.base import Refusal
from safeckpt.core.kinds.tensors import holds_values_alone
from safeckpt.core.parallel import dtensors, placeholders
from safeckpt.core.parallel.pipeline import stages_in
from safeckpt.core.rebuild import Rebuilder
from safeckpt.core.sharing import homes_by_name
from safeckpt.core.state_index import StateIndex
from safeckpt.core.tensors.devices import Device, Placement
from safeckpt.distributed.rank_groups import DEFAULT_TIMEOUT
from safeckpt.errors import UnsupportedValueError
from safeckpt.format.entries import HOST
from safeckpt.format.header import checked_metadata
from safeckpt.format.json_text import is_unicode
from safeckpt.layouts.opening import open_checkpoint
from safeckpt.storage.locations import PathOrFile
from safeckpt.tensorio.read.materialize import read_values
from safeckpt.tensorio.write.flat_file import store_file


def save_file(tensors: Mapping[str, Tensor], filename: PathOrFile, metadata: Mapping[str, str] | None = None) -> None:
    """Save a dict of tensors, which may be tied or non-contiguous. Every name is written in full."""
    if not isinstance(tensors, Mapping):
        raise UnsupportedValueError(f"save_file takes a dict of tensors, not a {type(tensors).__name__}. Use save.")
    _save_flat(
        tensors, filename, lambda _: (flatten(_detached(tensors), in_full=every_name), checked_metadata(metadata))
    )


def _detached(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    detached = {}
    for name, tensor in tensors.items():
        try:
            if not isinstance(name, str) or not isinstance(tensor, Tensor):
                raise Refusal("save_file takes only strings as keys and tensors as values. Use safeckpt.save")
            placeholders.check_whole(tensor)
        except Refusal as refusal:
            raise refusal.at(str(name)) from None
        detached[name] = tensor if dtensors.is_distributed(tensor) else tensor.detach()
    return detached


def _save_flat(
    source: object, filename: PathOrFile, flat_and_metadata: Callable[[StateIndex], tuple[Flat, dict[str, str]]]
) -> None:
    def prepare(state_index: StateIndex, _: object) -> Prepared:
        flat, metadata = flat_and_metadata(state_index)
        return [flat], lambda flats: store_file(flats[0], filename, metadata, durable=True)

    write_now(source, filename, DEFAULT_TIMEOUT, False, prepare)


def save_model(
    model: nn.Module, filename: PathOrFile, metadata: Mapping[str, str] | None = None, force_contiguous: bool = True
) -> None:
    """Save a model's weights, unwrapped, with each tied tensor once. Any layout saves, forced or not."""

    def flattened(state_index: StateIndex) -> tuple[Flat, dict[str, str]]:
        flat = flatten(model, state_index=state_index) if stages_in(model) else _without_ties(state_of(model))
        ties = {name: kept for name, kept in flat.dropped.items() if is_unicode(name) and name != "format"}
        ties = {name: kept for name, kept in ties.items() if not name.startswith("safeckpt.")}
        return flat, ties | checked_metadata(metadata)

    _save_flat(model, filename, flattened)


def _without_ties(state: Mapping[str, Any]) -> Flat:
    # Of tied names, the original keeps the first in the alphabet.
    plain = {name: state[name] for name in sorted(state) if holds_values_alone(state[name])}
    dropped = homes_by_name(plain)
    return flatten(state, in_full=lambda name: name not in dropped)


def load_file(filename: PathOrFile, device: Device = "cpu", *, backend: str = "mmap") -> dict[str, Tensor]:
    """Load a flat dict of tensors onto `device`. Whatever the `backend`, they own their memory.

    Of a nested state it returns what a stock reader sees: the stored tensors, under their dotted names.
    """
    with open_checkpoint(filename) as checkpoint:
        structure, entries = checkpoint.structure, checkpoint.entries
        values = read_values(checkpoint, range(len(entries)), Placement(device))
    children = structure.children(checkpoint.root)
    if structure.is_mapping(checkpoint.root) and all(
        type(c.key) is str and structure.is_tensor(c.node) for c in children
    ):
        state = Rebuilder(checkpoint.name, structure.tree, entries, values).build(checkpoint.root)
        return {name: tensor for name, tensor in state.items() if name not in checkpoint.guessed_ties}
    return {entry.name: values[index] for index, entry in enumerate(entries) if entry.device != HOST}


def load_model(
    model: nn.Module, filename: PathOrFile, strict: bool = True, device: Device = "cpu", *, backend: str = "mmap"
) -> tuple[set[str], list[str]]:
    """`load_into`, returning the missing and the unexpected names. `device` is for tensors on the meta device."""
    report = load_into(model, filename, strict=strict, map_location=device)
    return set(report.missing), report.unexpected

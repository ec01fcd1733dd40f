"""From a run's live state to the files that this rank is to write."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from safeckpt.core.flat import Flat
from safeckpt.core.flatten import flatten
from safeckpt.core.kinds.classes import is_stateful
from safeckpt.core.wrappers import unwrap
from safeckpt.distributed.buckets import bucket_orders
from safeckpt.distributed.ranks import Ranks
from safeckpt.distributed.replicas import fingerprint
from safeckpt.engine.pretrained.adapters import has_adapters
from safeckpt.engine.pretrained.export import Export, exports_of
from safeckpt.errors import CheckpointError, UnsupportedValueError, some_of
from safeckpt.format.entries import HOST
from safeckpt.format.index import ADAPTER_WEIGHTS, WEIGHT_NAMES
from safeckpt.format.manifest import BASE, BUCKETS, BUFFERS, CHANGED, OWN_ENTRIES, RNG, STATE_FOLDER
from safeckpt.format.structure import joined
from safeckpt.storage.publish import files_in
from safeckpt.training import frozen_base
from safeckpt.training.rng import GlobalRandomState
from safeckpt.training.survey import Survey, entries_in, memories_of

MODEL = "model"
AS_THE_FIRST = object()
"""In a rank's state: whatever the first rank has."""

# Those of an optimizer's state, a scheduler's and a GradScaler's.
_TELLTALE_KEYS = ({"state", "param_groups"}, {"last_epoch", "_last_lr"}, {"scale", "_growth_tracker"})


@dataclass
class Parcel:
    """What a save is given."""

    state: Mapping[str, Any]
    masks: Sequence[Tensor] = ()
    """The parameters that may hold -inf."""
    beside: Mapping[str, nn.Module] = field(default_factory=dict)
    """Modules that are saved in some other way, or the wrappers of those in the state."""
    weights_folder: str = ""
    """Where the entry "model" goes, if the top of the checkpoint is taken."""
    editable: Collection[str] = ()
    """Those of the files already in the staging folder that no resume reads."""
    with_base: bool = False
    """Whether a PEFT model is saved whole, and not as its adapter."""


@dataclass
class TensorFile:
    name: str
    flat: Flat
    parameters: dict[int, str]
    """The entries that must be finite, with their paths in the state."""
    masks: set[int]
    """Those of them that may hold -inf."""


@dataclass
class Contents:
    entries: dict[str, dict[str, str]]
    """As in the manifest, for all ranks."""
    files: list[TensorFile] = field(default_factory=list)
    configs: dict[str, bytes] = field(default_factory=dict)
    editable: Collection[str] = ()


def check_state(state: Any) -> None:
    if not isinstance(state, Mapping) or not state:
        raise TypeError(f"state takes a dict such as {{'model': model, 'optimizer': optimizer}}, not {state!r:.60}.")
    if odd := [key for key in state if not isinstance(key, str) or not key or key in OWN_ENTRIES]:
        raise ValueError(f"state has the keys {some_of(odd)}. Each names a file, so use plain strings.")


def refuse_stand_ins(state: Mapping[str, Any]) -> None:
    """Entries that look right, and through which a resume would reach nothing."""
    for key, value in state.items():
        if isinstance(value, DataLoader) and not is_stateful(value):
            raise TypeError(f"state[{key!r}] is a DataLoader, which has no state. Wrap it in safeckpt.ResumableLoader.")
        if type(value) is dict and any(value.keys() >= keys for keys in _TELLTALE_KEYS):
            raise TypeError(f"state[{key!r}] is the result of state_dict(). Pass the object itself, to restore it.")


def holds_weights(folder: str) -> bool:
    return any(name in WEIGHT_NAMES or name.endswith(ADAPTER_WEIGHTS) for name in files_in(folder))


def check_savable(state: Mapping[str, Any]) -> None:
    _Entries(Parcel(state)).capture(compare=False)


def contents_of(parcel: Parcel, ranks: Ranks, call: str) -> Contents:
    """The first rank writes every entry. Another rank writes those in which it differs."""
    entries = _Entries(parcel)
    prints = ranks.together(call, lambda: entries.capture(compare=ranks.count > 1))
    for rank, theirs in enumerate(prints):
        if theirs.keys() != prints[0].keys():
            odd = sorted(theirs.keys() ^ prints[0].keys())
            raise CheckpointError(
                f"Ranks 0 and {rank} do not both have {some_of(odd)} in their state. Give all the same keys."
            )
    stems = _file_stems(prints[0])
    contents = Contents({}, editable=parcel.editable)
    for key, first in prints[ranks.site[0]].items():
        differing = [rank for rank in ranks.site if prints[rank][key] not in (first, None)]
        if first is None or (key == BUFFERS and not differing):
            continue
        names = {str(rank): f"{STATE_FOLDER}/{stems[key]}.rank-{rank}.safetensors" for rank in differing}
        # Only the first rank writes the manifest, so only it needs the weights' name.
        usual = entries.weights_name() if key == MODEL and ranks.leads else f"{STATE_FOLDER}/{stems[key]}.safetensors"
        contents.entries[key] = {"0": usual} | names
        if key == MODEL and ranks.leads:
            entries.add_weights(contents)
        elif (name := contents.entries[key].get("0" if ranks.leads else str(ranks.rank))) is not None:
            contents.files.append(entries.state_file(key, name))
    return contents


def _file_stems(keys: Iterable[str]) -> dict[str, str]:
    """Names that any file system takes, and tells apart."""
    stems: dict[str, str] = {}
    for number, key in enumerate(keys):
        stem = re.sub(r"[^a-z0-9_-]", "_", key.lower())[:64]
        stems[key] = f"{stem}~{number}" if stem in stems.values() else stem
    return stems


class _Entries:
    def __init__(self, parcel: Parcel) -> None:
        self._parcel = parcel
        self._state = parcel.state
        self._flats: dict[str, Flat] = {}
        self._exports: list[tuple[Export, Flat]] = []

    def capture(self, *, compare: bool) -> dict[str, str | None]:
        """Flatten every entry, and return the fingerprint of each if there are ranks to `compare` with."""
        check_state(self._state)
        self._survey = Survey(self._state)
        self._parameters = memories_of(self._survey.parameters)
        # Each rank's BatchNorm has statistics of its own, which are no reason to write its whole model.
        buffers = self._survey.buffers() if compare else {}
        apart = memories_of(buffers.values())
        prints: dict[str, str | None] = {}
        own: dict[str, Any] = {BUFFERS: buffers, RNG: GlobalRandomState()}
        if compare and (orders := bucket_orders(Survey({**self._state, **self._parcel.beside}).modules)):
            own[BUCKETS] = orders
        if self._state.get(MODEL) is AS_THE_FIRST:
            own[BASE] = own[CHANGED] = AS_THE_FIRST
        elif MODEL in self._state:
            model = self._state[MODEL]
            self._exports = _exported(model, with_base=self._parcel.with_base)
            saved = [value for _, flat in self._exports for value in flat.values]
            own[BASE], own[CHANGED] = ({}, {}) if self._parcel.with_base else frozen_base.split(model, saved)
        for key, value in {**self._state, **own}.items():
            if value is AS_THE_FIRST or (key in (BASE, CHANGED) and not value):
                prints[key] = None
                continue
            flats = [flat for _, flat in self._exports] if key == MODEL else [self._flat(key, value)]
            weights = isinstance(value, (nn.Module, torch.optim.Optimizer))
            prints[key] = "".join(
                fingerprint(flat, skipped=() if key == BUFFERS else entries_in(flat, apart), weights=weights)
                for flat in (flats if compare else ())
            )
        return prints

    def _flat(self, key: str, value: Any) -> Flat:
        self._flats[key] = flatten({key: value}, modules=self._survey.modules)
        return self._flats[key]

    def _within(self, export: Export, name: str) -> str:
        return "/".join(filter(None, (self._parcel.weights_folder, export.subfolder, name)))

    def weights_name(self) -> str:
        export = min((export for export, _ in self._exports), key=lambda export: bool(export.subfolder))
        return self._within(export, export.name)

    def add_weights(self, contents: Contents) -> None:
        for export, flat in self._exports:
            contents.files.append(self._file(self._within(export, export.name), flat, MODEL, prefix=MODEL))
            contents.configs |= {self._within(export, name): content for name, content in export.configs.items()}

    def state_file(self, key: str, name: str) -> TensorFile:
        return self._file(name, self._flats.get(key) or self._flat(key, self._state[key]), key, prefix="")

    def _file(self, name: str, flat: Flat, key: str, prefix: str) -> TensorFile:
        watched = entries_in(flat, self._parameters)
        if key == MODEL and not watched:  # weights with no module to tell parameters from buffers
            watched = {index for index, entry in enumerate(flat.entries) if entry.device != HOST}
        paths = {index: joined(prefix, flat.entries[index].name) for index in watched}
        return TensorFile(name, flat, paths, entries_in(flat, memories_of(self._parcel.masks)))


def _exported(model: Any, *, with_base: bool) -> list[tuple[Export, Flat]]:
    try:
        whole = with_base and isinstance(model, nn.Module) and has_adapters(unwrap(model))
        exports = [Export(model)] if whole else exports_of(model)
    except UnsupportedValueError:  # from_pretrained could not open it, but a resume can
        exports = [Export(model)]
    try:
        return [(export, flatten(export.state, in_full=export.in_full)) for export in exports]
    except UnsupportedValueError as error:
        raise UnsupportedValueError(f"In the entry {MODEL!r}: {error}") from error

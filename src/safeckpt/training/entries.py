"""A run's live state, flattened entry by entry on this rank."""

from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import xxhash
from torch import Tensor, nn

from safeckpt.core.flat import Flat
from safeckpt.core.flatten import flatten
from safeckpt.core.parallel.modules import is_sharded, plain_model
from safeckpt.core.parallel.optimizers import is_optimizer
from safeckpt.core.parallel.pipeline import modules_of, stages_in
from safeckpt.core.parallel.wrappers import unwrap
from safeckpt.core.rng import GlobalRandomState
from safeckpt.core.state_index import StateIndex, memories_of, memory_of
from safeckpt.distributed.buckets import bucket_orders
from safeckpt.distributed.planner import LocalShards
from safeckpt.distributed.replicas import fingerprint
from safeckpt.errors import UnsupportedValueError
from safeckpt.format.entries import HOST
from safeckpt.format.index import ADAPTER_WEIGHTS
from safeckpt.format.manifest import BASE, BUCKETS, BUFFERS, CHANGED, RNG, STAGES, TENSORS
from safeckpt.format.structure import joined
from safeckpt.pretrained.export import Export, exports_of, has_own_layout
from safeckpt.training import frozen_base
from safeckpt.training.request import MODEL, SAME_AS_RANK_0, SaveRequest, check_state, implied_by_engines

# A smaller tensor stays in the skeleton, which every rank reads anyway.
_SMALLEST_PIECE = 4 << 10
# Below this, an entry that all ranks have is written sooner than they could agree on sharing the work.
WORTH_SHARING = 32 << 20
# A buffer up to this size is taken for a running statistic, which changes even in a frozen layer.
_LARGEST_STATISTIC = 32 << 10


@dataclass
class TensorFile:
    name: str
    flat: Flat
    paths: list[str]
    """Of each entry, in the state."""
    parameters: set[int]
    """The entries that must be finite."""
    masks: set[int]
    """Those of them that may hold -inf."""
    role: str = TENSORS
    marks: dict[str, str] = field(default_factory=dict)
    """For the header."""
    frozen: set[int] = field(default_factory=set)
    """For an incremental save, the entries that training is not expected to change."""
    single_file_for: str | None = None
    """As for an `Export`."""
    last_checksum: str = ""
    """That of this file at the last save, if it is likely to be the same again."""


class Fingerprint(NamedTuple):
    """What other ranks are told of an entry."""

    digest: str
    names: str = ""
    is_sharded: bool = False
    is_large: bool = False


class Entries:
    def __init__(self, request: SaveRequest, *, is_alone: bool = False) -> None:
        check_state(request.state)
        self._request = request
        self._state = {**request.state, **implied_by_engines(request.state)}
        self.state_index = StateIndex(self._state, request.beside.values(), is_whole_run=True, may_be_alone=is_alone)
        self._flats: dict[str, Flat] = {}
        self.exports: list[tuple[Export, Flat]] = []
        """The weights as other readers expect them. Empty where they are to be written in shards."""
        self.configs: dict[str, bytes] = {}

    def changes_to_base(self) -> list[str]:
        """One rank's shard of a frozen weight may have changed, and another's not."""
        model = self._state.get(MODEL)
        return frozen_base.changed_in(model) if _is_sharded(model) and not self._request.with_base else []

    def capture(self, *, compare: bool, changed: set[str]) -> dict[str, Fingerprint | None]:
        """Flatten every entry. Each has a digest if there are ranks to `compare` with."""
        self._parameters = memories_of(self.state_index.weights())
        # Each rank's BatchNorm has statistics of its own, which are no reason to write its whole model.
        buffers = self.state_index.buffers() if compare else {}
        self._buffers = memories_of(buffers.values())
        if replicated := self.state_index.replicated_buffers:
            buffers = {path: each for path, each in buffers.items() if memory_of(each) not in replicated}
        own: dict[str, Any] = {BUFFERS: buffers, RNG: GlobalRandomState()}
        orders = bucket_orders(StateIndex({**self._state, **self._request.beside}).modules) if compare else {}
        if orders or self.state_index.pipelines:  # of which only some stages may be under DDP
            own[BUCKETS] = orders
        if self.state_index.pipelines:
            own[STAGES] = self.state_index.layers_by_rank
        if self._state.get(MODEL) is SAME_AS_RANK_0:
            own[BASE] = own[CHANGED] = SAME_AS_RANK_0
        elif MODEL in self._state:
            own[BASE], own[CHANGED] = self._capture_model(self._state[MODEL], changed)
        fingerprints: dict[str, Fingerprint | None] = {}
        for key, value in {**self._state, **own}.items():
            is_absent = value is SAME_AS_RANK_0 or (key in (BASE, CHANGED) and not value)
            fingerprints[key] = None if is_absent else self._fingerprint(key, value, compare)
        return fingerprints

    def _capture_model(self, model: Any, changed: set[str]) -> tuple[dict[str, str], dict[str, Tensor]]:
        with_base, shadow = self._request.with_base, plain_model(model, MODEL) if _is_sharded(model) else None
        exports = _exports(model if shadow is None else shadow, with_base=with_base)
        self.configs = {self.within(each, name): content for each in exports for name, content in each.configs.items()}
        top = Export(None)
        self.configs |= {self.within(top, name): content for each in exports for name, content in each.beside.items()}
        if stages_in(model) or (shadow is not None and exports[0].name != ADAPTER_WEIGHTS):
            self._flat(MODEL, model if shadow is None else shadow)
            return {}, {}
        try:
            self.exports = [(export, export.flattened()) for export in exports]
        except UnsupportedValueError as error:
            raise UnsupportedValueError(f"In the entry {MODEL!r}: {error}") from error
        if not self.has_sharded_adapters and any(flat.sharded for _, flat in self.exports):  # a dict of DTensors
            self.exports = []
        saved = [value for _, flat in self.exports for value in flat.values]
        return ({}, {}) if with_base else frozen_base.split(model, saved, changed)

    @property
    def has_sharded_adapters(self) -> bool:
        return any(export.name == ADAPTER_WEIGHTS and flat.sharded for export, flat in self.exports)

    def _fingerprint(self, key: str, value: Any, compare: bool) -> Fingerprint:
        flats = [flat for _, flat in self.exports] if key == MODEL and self.exports else [self._flat(key, value)]
        weights = isinstance(value, nn.Module) or is_optimizer(value)
        digest = "".join(
            fingerprint(flat, skipped=() if key == BUFFERS else flat.entries_in(self._buffers), weights=weights)
            for flat in (flats if compare else ())
        )
        names = xxhash.xxh3_64_hexdigest(ascii(self.weight_names()).encode()) if key == MODEL else ""
        size = sum(entry.nbytes for flat in flats for entry in flat.entries if entry.device != HOST)
        return Fingerprint(digest, names, any(flat.sharded for flat in flats), size >= WORTH_SHARING)

    def _flat(self, key: str, value: Any) -> Flat:
        if key not in self._flats:
            self._flats[key] = flatten({key: value}, state_index=self.state_index)
        return self._flats[key]

    def weight_names(self) -> list[str]:
        model = self._state[MODEL]
        return [name for name, _ in unwrap(model).named_parameters()] if isinstance(model, nn.Module) else []

    def within(self, export: Export, name: str) -> str:
        return "/".join(filter(None, (self._request.weights_folder, export.subfolder, name)))

    def weights_name(self) -> str:
        export = min((export for export, _ in self.exports), key=lambda export: bool(export.subfolder))
        return self.within(export, export.name)

    def weight_files(self) -> list[TensorFile]:
        return [
            replace(self._file(self.within(each, each.name), flat, MODEL, MODEL), single_file_for=each.single_file_for)
            for each, flat in self.exports
        ]

    def state_file(self, key: str, name: str) -> TensorFile:
        return self._file(name, self._flat(key, self._state.get(key)), key, prefix="")

    def local_shards(self, key: str, *, is_equal: bool) -> LocalShards:
        """`is_equal` says that all ranks have the same values, other than in sharded tensors and in buffers."""
        flat = self._flat(key, self._state.get(key))
        if not is_equal:
            return LocalShards(flat, doubtful=flat.entries_in(self._parameters) - set(flat.sharded))
        apart = flat.entries_in(self._buffers).union(flat.sharded)
        large = {n for n, entry in enumerate(flat.entries) if entry.device != HOST and entry.nbytes >= _SMALLEST_PIECE}
        return LocalShards(flat, equal=large - apart)

    def _file(self, name: str, flat: Flat, key: str, prefix: str) -> TensorFile:
        watched = flat.entries_in(self._parameters)
        # Weights with no module to tell parameters from buffers.
        if key == MODEL and not watched and not _has_no_parameters(self._state.get(key)):
            watched = {index for index, entry in enumerate(flat.entries) if entry.device != HOST}
        paths = [joined(prefix, entry.name) for entry in flat.entries]
        masks = flat.entries_in(memories_of(self._request.masks))
        return TensorFile(name, flat, paths, watched, masks, frozen=self._frozen_in(flat, key))

    def _frozen_in(self, flat: Flat, key: str) -> set[int]:
        if not self._request.is_incremental:
            return set()
        # In a module, that goes for large buffers too, and for the scales of quantized weights.
        is_module = bool(modules_of(self._state.get(key)))
        return (set(range(len(flat.entries))) if is_module else flat.entries_in(self._parameters)) - flat.entries_in(
            self._changing
        )

    @cached_property
    def _changing(self) -> set[Hashable]:
        statistics = (each for each in self.state_index.buffers().values() if each.nbytes <= _LARGEST_STATISTIC)
        return memories_of([*self.state_index.trained(), *statistics])


def _has_no_parameters(model: object) -> bool:
    modules = modules_of(model)
    return bool(modules) and all(next(each.parameters(), None) is None for each in modules)


def _is_sharded(model: object) -> bool:
    return isinstance(model, nn.Module) and is_sharded(model)


def _exports(model: Any, *, with_base: bool) -> list[Export]:
    try:
        whole = with_base and isinstance(model, nn.Module) and has_own_layout(unwrap(model))
        return [Export(model)] if whole else exports_of(model)
    except UnsupportedValueError:  # from_pretrained could not open it, but a resume can
        return [Export(model)]

"""Planning the load of bitsandbytes' weights, which are packed values and the scales that go with them."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor, nn

from safeckpt.core import internals
from safeckpt.core.internals import offloading, quantized
from safeckpt.format.tree import Node, tag_of
from safeckpt.restore.plan import Plan
from safeckpt.tensorio.read.checkpoint import Checkpoint
from safeckpt.tensorio.read.materialize import build, dtype_of, new_tensor


class PackedWeights:
    """Those of a model's that the checkpoint has packed too. Making it changes nothing."""

    def __init__(
        self, model: nn.Module | None, live: Mapping[str, Tensor], checkpoint: Checkpoint, saved: Mapping[str, Node]
    ) -> None:
        self._model, self._checkpoint = model, checkpoint
        held = {} if model is None else live
        self._weights = {name: each for name, each in held.items() if quantized.can_be_packed(each) and name in saved}
        self._entries: dict[str, int] = {}
        self._scales: dict[str, dict[str, Any]] = {}
        self.values: dict[str, Any] = {}
        """The scales, by their keys."""
        self.misfits: dict[str, str] = {}
        keys = self._scales_among(saved)
        for name, weight in self._weights.items():
            data = checkpoint.structure.data(saved[name])
            if quantized.takes(weight, keys[name]) and tag_of(data) == "tensor":
                self._entries[name] = data[1]
                self.values |= (values := build(checkpoint, {key: saved[key] for key in keys[name].values()}))
                self._scales[name] = {own: values[key] for own, key in keys[name].items()}
                self._check(name)
            elif quantized.is_packed(weight):
                self.misfits[name] = "is quantized in the target, and the checkpoint has no scales of that kind for it"

    def _scales_among(self, keys: Iterable[str]) -> dict[str, dict[str, str]]:
        """By weight, each scale's own name and its key."""
        found: dict[str, dict[str, str]] = defaultdict(dict)
        for key in keys if self._weights else ():
            if (owner := quantized.owner_of_scale(key)) is not None and owner[0] in self._weights:
                found[owner[0]][owner[1]] = key
        return found

    def _module_of(self, name: str) -> nn.Module:
        assert self._model is not None
        return self._model.get_submodule(name.rpartition(".")[0])

    def _check(self, name: str) -> None:
        weight = self._weights[name]
        try:
            shape = quantized.shape_behind(self._checkpoint.entries[self._entries[name]].shape, self._scales[name])
        except Exception as error:  # bitsandbytes parses them, and fails in many ways
            self.misfits[name] = f"has scales that bitsandbytes cannot use ({error!r})"
            return
        if shape != (own := quantized.unpacked_shape(weight)):
            self.misfits[name] = f"has shape {list(shape)} in the checkpoint and {list(own)} in the target"
        elif any(offloading.offloaded(self._module_of(name))):
            self.misfits[name] = "is both quantized and offloaded in the target. Load it before it is offloaded"

    def keys_among(self, keys: Iterable[str]) -> set[str]:
        """Those that are loaded here, and so are nobody else's concern."""
        scales = self._scales_among(keys)
        return {key for name in self._entries for key in (name, *scales[name].values())}

    def prepare(self, plan: Plan) -> None:
        for name, index in self._entries.items():
            weight, entry = self._weights[name], self._checkpoint.entries[index]
            dtype = dtype_of(self._checkpoint, entry)
            if weight.is_meta or (weight.shape, weight.dtype) != (entry.shape, dtype):
                device = plan.placement.device(entry.device) if weight.is_meta else weight.device
                internals.swap_contents(weight.requires_grad_(False), new_tensor(entry.shape, None, dtype, device))
            plan.stream(self._checkpoint, index, weight.detach())

    def complete(self) -> None:
        for name, scales in self._scales.items():
            quantized.adopt(self._module_of(name), self._weights[name], scales)

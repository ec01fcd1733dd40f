"""What a resume of a PEFT model needs beside the adapter's file: the rest that has changed, and proof of the base."""

import weakref
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import xxhash
from torch import Tensor, nn

from safeckpt.core import internals
from safeckpt.core.flatten import flatten
from safeckpt.core.internals import offloading
from safeckpt.core.parallel import dtensors
from safeckpt.core.parallel.modules import plain_model
from safeckpt.core.parallel.wrappers import unwrap
from safeckpt.core.state_index import StateIndex, local_parts, memory_of
from safeckpt.distributed.replicas import fingerprint
from safeckpt.errors import some_of
from safeckpt.pretrained import adapters

_SAMPLED = 64


@dataclass
class _Base:
    first: dict[str, str] = field(default_factory=dict)
    """The digest of each frozen tensor before training."""
    latest: dict[str, tuple[object, str]] = field(default_factory=dict)

    def digest(self, name: str, tensor: Tensor) -> str:
        """Reading a large base at every save would cost more than the save, so only a change makes it read."""
        parts = _parts_of(tensor)
        values = [part.data for part in parts]  # writes through which are not counted, so a sample has to show them
        samples = [data.view(-1)[:: max(1, data.numel() // _SAMPLED)] for data in values if _is_flat(data)]
        stamp = [(part.data_ptr(), internals.writes_to(part)) for part in parts], fingerprint(flatten(samples))
        if self.latest.get(name, (None,))[0] != stamp:
            is_whole = not dtensors.is_distributed(tensor)
            digest = fingerprint(flatten(values[0] if is_whole else values))[:16]
            self.latest[name] = stamp, digest if is_whole else f"{_cut_of(tensor)}:{digest}"
        return self.latest[name][1]


_bases: "weakref.WeakKeyDictionary[nn.Module, _Base]" = weakref.WeakKeyDictionary()


def _parts_of(tensor: Tensor) -> list[Tensor]:
    return local_parts(tensor) if dtensors.is_distributed(tensor) else [tensor]


def _cut_of(tensor: Tensor) -> str:
    """The digest of a sharded tensor is that of this rank's shards, and compares only with one of the same shards."""
    return xxhash.xxh32_hexdigest(repr([box for box, _ in dtensors.stand_in(tensor).shards]).encode())


def _is_flat(tensor: Tensor) -> bool:
    return type(tensor) is Tensor and tensor.is_contiguous()


def _with_adapters(model: Any) -> Any:
    plain = unwrap(model) if isinstance(model, nn.Module) else None
    return plain if plain is not None and adapters.has_adapters(plain) else None


def tensors_of(model: Any) -> dict[str, Tensor]:
    """Without the copy that PEFT keeps of a head that it trains: that is unused, and often random."""
    named = dict(plain_model(model).named_parameters()) | StateIndex({"": model}).buffers()
    # Reading an offloaded base at each save would cost more than the save, and training does not change it.
    at_hand = {name: each for name, each in named.items() if not each.is_meta and not offloading.is_stored(each)}
    return {name: each for name, each in at_hand.items() if ".original_module." not in name}


def note(model: Any) -> _Base | None:
    """Call it before training changes the base. None unless `model` has adapters."""
    if (plain := _with_adapters(model)) is None:
        return None
    # Unwrapping may copy the upper modules, and never the last.
    key = [*plain.modules()][-1]
    if key not in _bases:
        base = _bases[key] = _Base()
        base.first = {
            name: base.digest(name, each) for name, each in tensors_of(model).items() if not each.requires_grad
        }
    return _bases[key]


def learns_prompts(model: Any) -> bool:
    """Its file then holds what the prompt encoder puts out, from which training cannot go on."""
    plain = _with_adapters(model)
    return plain is not None and any(config.is_prompt_learning for config in plain.peft_config.values())


def changed_in(model: Any) -> list[str]:
    """The frozen tensors that are no longer as they were."""
    if (base := note(model)) is None:
        return []
    frozen = {name: each for name, each in tensors_of(model).items() if name in base.first and not each.requires_grad}
    return [name for name, each in frozen.items() if base.digest(name, each) != base.first[name]]


def split(
    model: Any, saved: Collection[Any], changed_elsewhere: Collection[str]
) -> tuple[dict[str, str], dict[str, Tensor]]:
    """Of the tensors that are not among `saved`: the digests of those that are as they were, and those to save."""
    digests: dict[str, str] = {}
    changed: dict[str, Tensor] = {}
    if (base := note(model)) is not None:
        adapter_names = set(_with_adapters(model).peft_config)
        held = set() if learns_prompts(model) else {_identity(value) for value in saved if isinstance(value, Tensor)}
        for name, tensor in tensors_of(model).items():
            if _identity(tensor) in held:
                continue
            was_frozen = not tensor.requires_grad and name in base.first and name not in changed_elsewhere
            if was_frozen and base.digest(name, tensor) == base.first[name]:
                digests[name] = base.first[name]
            # What an adapter has drawn at random and frozen is no part of the base, and need not be drawn alike again.
            if name not in digests or not adapter_names.isdisjoint(name.split(".")):
                changed[name] = tensor.detach()
    return digests, changed


def _identity(tensor: Tensor) -> object:
    return memory_of(tensor) or tensor.data_ptr(), tensor.shape


def _comparable(model: Any, digests: Mapping[str, str]) -> dict[str, str]:
    """The present digest of each saved one that was taken of the same shards."""
    base, tensors = note(model), tensors_of(model)
    own = {name: base.digest(name, tensors[name]) for name in digests if name in tensors} if base else {}
    return {name: each for name, each in own.items() if each.rpartition(":")[0] == digests[name].rpartition(":")[0]}


def is_cut_anew(model: Any, digests: Mapping[str, str]) -> bool:
    """Whether `problems_with` cannot tell if the base is the same."""
    return note(model) is not None and len(_comparable(model, digests)) < len(digests.keys() & tensors_of(model).keys())


def problems_with(
    model: Any, digests: Mapping[str, str], in_file: Collection[str], changed: Collection[str]
) -> list[str]:
    if note(model) is None:
        return []
    problems, plain, tensors = [], plain_model(model), tensors_of(model)
    digests = {name: digest for name, digest in digests.items() if name not in changed}
    if other := [name for name, digest in _comparable(model, digests).items() if digest != digests[name]]:
        problems.append(
            f"The adapter was trained on another base model: {some_of(other, 3)} differ. Load the same base, in the "
            "same dtype, and with the same seed if it has new layers that are frozen."
        )
    elif gone := sorted(digests.keys() - dict(plain.named_parameters()).keys() - tensors.keys()):
        problems.append(f"The adapter was trained on another base model, which had {some_of(gone, 3)}.")
    parameters = dict(plain.named_parameters())
    trained = list(adapters.trained_beside(plain, parameters))
    encoder = [name for name in parameters if name.startswith("prompt_encoder.") and parameters[name].requires_grad]
    trained += encoder if len(encoder) > 1 else []  # a lone embedding is its own output
    held = {*in_file, *(adapters.file_key(plain, name) for name in (*in_file, *changed))}
    if lost := [key for key in trained if key not in held]:
        problems.append(f"{some_of(lost, 3)} are trained beside the adapter, and the checkpoint does not hold them.")
    return problems

"""Telling whether an adapter is resumed on the base model that it was trained on, which no checkpoint holds."""

import weakref
from collections.abc import Collection, Mapping
from typing import Any

from torch import Tensor, nn

from safeckpt.core import internals
from safeckpt.core.flatten import flatten
from safeckpt.core.wrappers import unwrap
from safeckpt.distributed.replicas import fingerprint
from safeckpt.engine.pretrained import adapters
from safeckpt.errors import some_of

# Reading a large base at every save would cost more than the save.
_known: "weakref.WeakKeyDictionary[nn.Module, dict[str, tuple[object, str]]]" = weakref.WeakKeyDictionary()


def _with_adapters(model: Any) -> nn.Module | None:
    plain = unwrap(model) if isinstance(model, nn.Module) else None
    return plain if plain is not None and adapters.has_adapters(plain) else None


def _digest(model: nn.Module, name: str, parameter: Tensor) -> str:
    known, stamp = _known.setdefault(model, {}), (parameter.data_ptr(), internals.writes_to(parameter))
    if known.get(name, (None,))[0] != stamp:
        known[name] = stamp, fingerprint(flatten(parameter.data))[:16]
    return known[name][1]


def digests_of(model: Any, saved: Collection[Any]) -> dict[str, str]:
    """One for each parameter that is not among the `saved` values. Empty unless `model` has adapters."""
    if (plain := _with_adapters(model)) is None:
        return {}
    held = {value.data_ptr() for value in saved if isinstance(value, Tensor)}
    return {
        name: _digest(plain, name, parameter)
        for name, parameter in plain.named_parameters()
        if not parameter.requires_grad and not parameter.is_meta and parameter.data_ptr() not in held
    }


def problems_with(model: Any, digests: Mapping[str, str], saved_keys: Collection[str]) -> list[str]:
    if (plain := _with_adapters(model)) is None:
        return []
    problems, parameters = [], dict(plain.named_parameters())
    if other := [
        name
        for name, digest in digests.items()
        if name not in parameters or (not parameters[name].is_meta and _digest(plain, name, parameters[name]) != digest)
    ]:
        problems.append(
            f"The adapter was trained on another base model: {some_of(other, 3)} differ. Load the same base, in the "
            "same dtype, and with the same seed if it has new layers."
        )
    trained = adapters.trained_beside(plain, parameters)
    is_adapter_file = not all(adapters.file_key(plain, name) in saved_keys or name in saved_keys for name in parameters)
    if is_adapter_file and (lost := [key for key in trained if key not in saved_keys]):
        problems.append(f"{some_of(lost, 3)} are trained beside the adapter, and the checkpoint does not hold them.")
    return problems

"""Reading a pickle with all that it asks for, which runs its code. Only `convert(trust_pickle=True)` comes here."""

import pickle
import types
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from safeckpt.core import internals
from safeckpt.core.flatten import flatten
from safeckpt.errors import UnsupportedValueError, some_of
from safeckpt.format.sniff import SNIFFED_BYTES, is_legacy, is_zip
from safeckpt.layouts.torch_save.archive import Archive, blaming_the_file
from safeckpt.runtime.log import logger
from safeckpt.storage.common.interface import Source
from safeckpt.storage.common.streams import as_file
from safeckpt.tensorio.read.checkpoint import Checkpoint
from safeckpt.tensorio.read.in_memory import as_checkpoint


class _Absent:
    """Stands for a class that cannot be imported, as those of a script's `__main__` cannot, and keeps its data."""

    def __new__(cls, *arguments: Any, **named: Any) -> "_Absent":
        made = super().__new__(cls)
        vars(made).update(named, **{"arguments": list(arguments)} if arguments else {})
        return made

    def __setstate__(self, state: Any) -> None:
        vars(self).update(_attributes(state))
        if internals.is_state_of_module(vars(self)):
            module: Any = self
            module.__class__ = nn.Module
            module.__setstate__({})  # which adds what older releases of torch did not have

    def __setitem__(self, key: Any, value: Any) -> None:
        vars(self)[key] = value

    def append(self, item: Any) -> None:
        vars(self).setdefault("items", []).append(item)


def open_trusted(source: Source, wanted: Callable[[str], bool] | None, encoding: str) -> Checkpoint:
    absent: list[str] = []
    reduced: list[str] = []

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            try:
                return super().find_class(module, name)
            except (ImportError, AttributeError):
                absent.append(f"{module}.{name}")
                return type(name, (_Absent,), {"__module__": module})

    def as_plain(value: Any, path: str) -> Any:
        reduced.append(path)
        return _plain(value)

    with blaming_the_file(source.name, "this pickle does not load"):
        state = _load(source, Unpickler, encoding)
    if wanted is not None and isinstance(state, Mapping):  # so that what is left out need not be savable
        state = {key: item for key, item in state.items() if wanted(str(key).partition(".")[0])} or state
    try:
        flat = flatten(state, unpickled={}, as_plain=as_plain)
    except UnsupportedValueError as error:
        raise UnsupportedValueError(f"{error} Or choose an entry that does not hold it.", path=source.name) from error
    if absent:
        logger.warning(
            "%s: %s cannot be imported, so only their data is read. A module among them gives its parameters and "
            "buffers, and no extra state.",
            source.name,
            some_of(dict.fromkeys(absent)),
        )
    if reduced:
        logger.warning(
            "%s: the objects at %s become dicts of their attributes, or names.", source.name, some_of(reduced)
        )
    return as_checkpoint(source.name, "torch.save", flat)


def _load(source: Source, unpickler: type[pickle.Unpickler], encoding: str) -> Any:
    head = bytes(source.read(0, source.extent(SNIFFED_BYTES)))
    file = as_file(source)
    if is_zip(head) and Archive(source).is_torchscript:
        return torch.jit.load(file, "cpu").state_dict()
    if not is_zip(head) and not is_legacy(head):
        return unpickler(file, encoding=encoding).load()
    module = types.SimpleNamespace(__name__="pickle", Unpickler=unpickler, load=pickle.load)
    return torch.serialization.load(file, "cpu", module, weights_only=False, encoding=encoding)


def _plain(value: Any) -> Any:
    if isinstance(value, type) or (callable(value) and hasattr(value, "__qualname__")):
        return f"{value.__module__}.{value.__qualname__}"
    if isinstance(value, Mapping):
        return dict(value)
    kinds: tuple[Any, ...] = (list, tuple, set, str, int, float)
    for kind in kinds:
        if isinstance(value, kind):
            return kind(value)
    _, arguments, *rest = value.__reduce_ex__(2)
    given = [each for each in arguments if each is not type(value)]
    return ({"arguments": given} if given else {}) | _attributes(rest[0] if rest else None)


def _attributes(state: Any) -> dict[Any, Any]:
    """Those in the state that pickle keeps of an object, which is a pair if the object has slots."""
    if type(state) is tuple and len(state) == 2 and all(isinstance(part, dict | None) for part in state):
        return (state[0] or {}) | (state[1] or {})
    return state if isinstance(state, dict) else {} if state is None else {"state": state}

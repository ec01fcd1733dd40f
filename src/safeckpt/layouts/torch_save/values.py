"""From a pickle's records to values. Tensors stay in the file, and what is not allowed stays a record."""

import _codecs
from collections import Counter, OrderedDict
from dataclasses import dataclass
from typing import Any

import torch

from safeckpt.core.kinds.classes import set_pickled_state
from safeckpt.errors import TRUST, some_of
from safeckpt.format.deferred import Unreadable
from safeckpt.format.dtypes import DTYPES
from safeckpt.format.entries import checked_device
from safeckpt.format.strides import checked_sizes, span
from safeckpt.layouts.torch_save.archive import CUT_OR_DAMAGED, blaming_the_file
from safeckpt.layouts.torch_save.contents import Contents, dtype_of_storage
from safeckpt.layouts.torch_save.records import Global, Persistent, Record
from safeckpt.layouts.torch_save.stand_ins import StandIns, name_of_safe_global
from safeckpt.layouts.torch_save.stored import StoredTensor

_TENSORS = {f"torch._utils._rebuild_tensor{suffix}" for suffix in ("", "_v2", "_v3")}
_PARAMETERS = {f"torch._utils._rebuild_parameter{suffix}" for suffix in ("", "_with_state")}
_SUBCLASS = "torch._tensor._rebuild_from_type_v2"
_META = "torch._utils._rebuild_meta_tensor_no_storage"
# Those of torch's own allowed globals that make no tensor.
_PLAIN = {
    "collections.OrderedDict": OrderedDict,
    "collections.Counter": Counter,
    "builtins.set": set,
    "builtins.complex": complex,
    "builtins.bytearray": bytearray,
    "_codecs.encode": _codecs.encode,
    "torch.Size": torch.Size,
    "torch.device": torch.device,
    **{f"torch.{name}": getattr(torch, name) for name in DTYPES if hasattr(torch, name)},
}


@dataclass(eq=False)
class Unknown(Unreadable):
    record: Record | None = None


@dataclass(eq=False)
class LocalShard(Unreadable):
    """One rank's part of a DTensor."""

    shape: tuple[int, ...] = ()
    local: Any = None
    spec: Any = None


def needing_code(classes: list[str]) -> Unreadable:
    return Unreadable(
        f"this pickle needs {some_of(classes, 20)}, and loading those could run any code.",
        "weights_only=False does not change that here. If you trust the file, allow them with "
        f"torch.serialization.add_safe_globals, or {TRUST}.",
        needs_code=True,
    )


def value_in(contents: Contents, stand_ins: StandIns) -> Any:
    with blaming_the_file(contents.name, CUT_OR_DAMAGED):
        contents.require_little_endian()
        return _Evaluation(contents, stand_ins).value(contents.pickle.value)


class _Evaluation:
    def __init__(self, contents: Contents, stand_ins: StandIns) -> None:
        self._contents = contents
        self._users = {
            name_of_safe_global(each): each[0] if isinstance(each, tuple) else each
            for each in (torch.serialization.get_safe_globals() if contents.pickle.names - _PLAIN.keys() else ())
        }
        self._ours = _PLAIN | stand_ins.by_name
        self._done: dict[int, Any] = {}
        self._tensors: dict[tuple[Any, ...], StoredTensor] = {}

    def value(self, parsed: Any) -> Any:
        cls = type(parsed)
        if cls is Global:
            return self._allowed(parsed.name) or self._unknown(parsed.name)
        if cls not in (dict, list, tuple, set, frozenset, Record, Persistent):
            return parsed
        if (key := id(parsed)) in self._done:
            return self._done[key]
        if cls is dict:
            self._done[key] = {}
            self._done[key].update((self.value(name), self.value(item)) for name, item in parsed.items())
        elif cls is list:
            self._done[key] = []
            self._done[key].extend(map(self.value, parsed))
        elif cls is Record:
            self._done[key] = self._unknown(parsed.name, parsed)  # for one that holds itself
            self._done[key] = self._made(parsed)
        else:
            is_bare = cls is Persistent
            self._done[key] = Unreadable("it is a bare storage.") if is_bare else cls(map(self.value, parsed))
        return self._done[key]

    def _allowed(self, name: str) -> Any:
        return self._ours.get(name) or self._users.get(name)

    def _unknown(self, name: str, record: Record | None = None) -> Unknown:
        return Unknown(**vars(needing_code([name])), record=record)

    def _made(self, record: Record) -> Any:
        if record.name in _TENSORS:
            return self._tensor(record.name, record.arguments)
        if record.name in _PARAMETERS:
            return self.value(record.arguments[0])
        if record.name == _SUBCLASS:
            return self._subclass(*record.arguments)
        if record.name == _META:
            return Unreadable("it is a tensor on the meta device, which has no values.")
        callee = self._allowed(record.name)
        is_tensor = isinstance(callee, type) and issubclass(callee, (torch.Tensor, torch.UntypedStorage))
        if callee is None or is_tensor:
            return self._unknown(record.name, record)
        arguments = self.value(record.arguments)
        if unknown := next((each for each in arguments if isinstance(each, Unreadable)), None):
            return unknown
        made = callee(*arguments) if record.is_called else callee.__new__(callee, *arguments)
        return self._filled(made, record)

    def _filled(self, made: Any, record: Record) -> Any:
        if (record.pairs and not isinstance(made, dict)) or (record.items and not isinstance(made, list)):
            return self._unknown(record.name, record)
        for item in record.items:
            made.append(self.value(item))
        for key, item in record.pairs:
            made[self.value(key)] = self.value(item)
        if (state := self.value(record.state)) is None:
            return made
        if not any(type(made) is each for each in (*self._ours.values(), *self._users.values())):
            raise ValueError(f"a {type(made).__name__} is given a state")
        set_pickled_state(made, state)
        return made

    def _subclass(self, function: Global, cls: Global, arguments: tuple[Any, ...], state: Any) -> Any:
        if cls.name == "torch.Tensor" and function.name in _TENSORS:  # a plain one that had attributes
            return self._tensor(function.name, arguments)
        if not cls.name.endswith(".DTensor"):
            return Unreadable(f"it is a {cls.name}, and only plain tensors are read from such a file.")
        attributes = {**(state[0] or {}), **state[1]} if type(state) is tuple else state
        return LocalShard(
            "it is one rank's part of a DTensor.",
            "Pass the folder that has all the ranks' files, with names such as model_rank0.pt.",
            shape=checked_sizes(self.value(arguments[2])),
            local=self.value(attributes["_local_tensor"]),
            spec=attributes["_spec"],
        )

    def _tensor(self, function: str, arguments: tuple[Any, ...]) -> Any:
        (_, cls, key, device, _, *view), offset = arguments[0].id, checked_sizes(arguments[1:2])[0]
        shape, strides = (checked_sizes(self.value(each)) for each in arguments[2:4])
        dtype = arguments[6].name.removeprefix("torch.") if function.endswith("3") else dtype_of_storage(cls)
        flags = arguments[7 if function.endswith("3") else 6 :]
        if dtype not in DTYPES or any(view) or any(any(each.values()) for each in flags if each):
            return Unreadable("it is a quantized tensor or a lazy view, and only plain ones are read from such a file.")
        storage = self._contents.storage(f"data/{key}")
        if (length := span(shape, strides)) and (offset + length) * DTYPES[dtype].itemsize > storage.size:
            raise ValueError("a tensor lies outside its storage")
        made = StoredTensor(storage, offset, shape, strides, dtype, checked_device(device))
        # One object stands for a tie. An empty tensor is tied to nothing.
        return self._tensors.setdefault((key, offset, shape, strides, dtype), made) if length else made

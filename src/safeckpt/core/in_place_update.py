"""Giving loaded data to the containers, arrays and tensors that held the old data, since others may hold those too."""

from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from safeckpt.core import containers
from safeckpt.core.comparison import picture, same
from safeckpt.core.containers import child_path
from safeckpt.core.kinds import configs, records, tensors
from safeckpt.core.kinds.attributes import attributes_of, instance_dict, set_attribute
from safeckpt.core.state_index import memory_of
from safeckpt.format.strides import is_dense


def addresses_of(values: Iterable[Any]) -> set[int]:
    """Where the memory behind each array and dense tensor starts."""
    found = set()
    for value in values:
        if isinstance(value, np.ndarray):
            found.add(_base_of(value).ctypes.data)
        elif type(value) in (Tensor, torch.nn.Parameter) and memory_of(value) is not None:
            found.add(value.untyped_storage().data_ptr())
    return found


def _base_of(array: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array


def _is_whole(value: Any) -> bool:
    """False for a window on something larger, such as a row of a dataset, which is not ours to write over."""
    if isinstance(value, Tensor):
        is_plain = type(value) is Tensor and value.is_leaf and tensors.is_plain(value.detach()) and not value.is_meta
        return is_plain and is_dense(value.shape, value.stride()) and value.nbytes == value.untyped_storage().nbytes()
    base = _base_of(value)
    is_of_tensor = isinstance(base.base, Tensor) and base.nbytes != base.base.untyped_storage().nbytes()
    return bool(value.flags.writeable and value.flags.forc and value.nbytes == base.nbytes and not is_of_tensor)


class InPlaceUpdate:
    """One for a whole load, since a target may have one list or one memory where the checkpoint has two."""

    def __init__(self, taken: Callable[[], set[int]], *, are_entries_apart: bool) -> None:
        """`taken` gives the addresses that live objects load into.

        Where `are_entries_apart`, the checkpoint does not say whether two of them held one object.
        """
        self._find_taken = taken
        self._are_entries_apart = are_entries_apart
        self._filled: dict[int, tuple[Any, Any, str]] = {}
        self.replaced: list[str] = []
        """What is now a new object, though others may hold the old one."""

    @cached_property
    def _taken(self) -> set[int]:
        return self._find_taken()

    def refill(self, old: Any, new: Any, path: str) -> Any:
        """`old`, with the contents of `new`. Where it cannot have those, `new`."""
        if type(old) is not type(new) or type(new) in containers.SCALARS or old is new:
            return new
        if id(old) in self._filled:
            return self._again(old, new, path)
        self._filled[id(old)] = old, new, path
        if (result := self._contents(old, new, path)) is not old:
            del self._filled[id(old)]
        return result

    def _again(self, old: Any, new: Any, path: str) -> Any:
        _, source, first = self._filled[id(old)]
        if source is new:
            return old
        is_other_entry = self._are_entries_apart and first.partition(".")[0] != path.partition(".")[0]
        if not is_other_entry or not same(picture(new), picture(old)):
            return new
        if "." not in first + path and not isinstance(old, (Tensor, np.ndarray)):  # one log under two keys
            return old
        self.replaced.append(path)
        return new

    def _contents(self, old: Any, new: Any, path: str) -> Any:
        if (items := containers.items_of(new)) is not None:
            own = {} if containers.is_only_scalars(new) and type(new) is not tuple else containers.items_of(old) or {}
            items = {
                key: self.refill(own[key], item, child_path(path, key, position)) if key in own else item
                for position, (key, item) in enumerate(items.items())
            }
            if records.is_frozen(old) and same(picture(new), picture(old)):
                return old
            result = containers.with_only(old, new, items)
            if isinstance(new, dict) and instance_dict(new) is not new:
                for name, item in attributes_of(new).items():  # which may repeat its items
                    set_attribute(result, name, items.get(name, item))
            return result
        if isinstance(new, (Tensor, np.ndarray)):
            return self._values(old, new, path)
        if type(new) in (set, bytearray):
            old.clear()
            (old.update if type(new) is set else old.extend)(new)
            return old
        return configs.refill(old, new) if configs.kind_of(new) else new

    def _values(self, old: Any, new: Any, path: str) -> Any:
        is_tensor = isinstance(old, Tensor)
        if is_tensor and (new.is_meta or not tensors.is_plain(new.detach())):
            return new
        # Such as `best = model.state_dict()` at the start of a script, which is the weights themselves.
        if not _is_whole(old) or 0 in old.shape or not self._taken.isdisjoint(addresses := addresses_of([old])):
            return new
        if (old.shape, old.dtype) != (new.shape, new.dtype):
            self.replaced.append(path)
            return new
        self._taken.update(addresses)
        with torch.inference_mode(is_tensor and old.is_inference()):
            (old.detach() if is_tensor else old)[...] = new.detach() if is_tensor else new
        return old

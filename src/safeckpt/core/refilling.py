"""Giving loaded data to the containers, arrays and tensors that held the old data, since others may hold those too."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from safeckpt.core import containers
from safeckpt.core.comparison import picture, same
from safeckpt.core.kinds import configs, records, tensors
from safeckpt.core.kinds.attributes import attributes_of, instance_dict, set_attribute
from safeckpt.core.paths import child_path
from safeckpt.format.strides import is_dense


class Refilling:
    """One for a whole load, since a target may hold one list in places where the checkpoint has two."""

    def __init__(self) -> None:
        self._filled: dict[int, tuple[Any, Any]] = {}
        self.replaced: list[str] = []
        """The arrays and tensors that could not take their saved values, and were not empty."""

    def refill(self, old: Any, new: Any, path: str) -> Any:
        """`old`, with the contents of `new`. Where it cannot have those, `new`."""
        if type(old) is not type(new) or type(new) in containers.SCALARS or old is new:
            return new
        if id(old) in self._filled:
            _, source = self._filled[id(old)]
            return old if source is new or same(picture(new), picture(old)) else new
        self._filled[id(old)] = old, new
        if (result := self._contents(old, new, path)) is not old:
            del self._filled[id(old)]
        return result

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
        if isinstance(old, np.ndarray):
            is_writable = old.flags.writeable
        else:
            is_plain = tensors.is_plain(old) and tensors.is_plain(new) and not old.is_meta and not new.is_meta
            is_writable = is_plain and (0 not in old.stride() or is_dense(old.shape, old.stride()))
        if not is_writable or (old.shape, old.dtype) != (new.shape, new.dtype):
            self.replaced += [path] * (0 not in old.shape and is_writable)
            return new
        with torch.inference_mode(isinstance(old, Tensor) and old.is_inference()):
            old[...] = new
        return old

"""The dtypes of an optimizer's state.

torch's loader casts it all to each parameter's dtype. That is right if the model's precision has changed. Otherwise it
rounds the fp32 moments of bf16 weights and turns masks into floats. It also garbles strings.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from safeckpt.core.comparison import picture, same
from safeckpt.core.kinds.torch_values import name_of
from safeckpt.core.parallel.optimizers import bare, parameters_of
from safeckpt.restore.optimizer_pairing import Pairing


class Dtypes:
    def __init__(self, pairing: Pairing) -> None:
        self._pairing, self._optimizer = pairing, pairing.optimizer
        self._parameters = parameters_of(self._optimizer)

    def follows_parameter(self, position: int, dtype: torch.dtype, *, is_elementwise: bool) -> bool:
        """Whether state of this dtype is to take its parameter's."""
        parameter = self._parameters[position]
        if dtype == parameter.dtype or not dtype.is_floating_point or not parameter.is_floating_point():
            return False
        saved = self._pairing.saved_dtype(position)
        return is_elementwise and (self._optimizer.has_torchs_step if saved is None else saved == name_of(dtype))

    def _keeps(self, position: int, value: Tensor) -> bool:
        return not self.follows_parameter(position, value.dtype, is_elementwise=bool(value.dim()))

    def held_back(self, position: int, state: Any) -> Any:
        """For torch's own loader: with empty tensors in the place of those that it would copy for nothing."""
        if type(state) is not dict:
            return state
        dtype = self._parameters[position].dtype
        odd = {
            key: each for key, each in state.items() if type(each) is Tensor and each.dtype != dtype and key != "step"
        }
        return state | {key: each.new_empty(0) for key, each in odd.items() if self._keeps(position, each)}

    def put_back(self, given: Mapping[int, Any], *, were_held_back: bool) -> None:
        """After the loader has run on each parameter's `given` state."""
        is_verbatim = not self._optimizer.has_own("state_dict")

        def is_wanted(position: int, saved: Tensor, loaded: Tensor) -> bool:
            if were_held_back and loaded.numel() < saved.numel():
                return True
            if not self._keeps(position, saved) or not same(picture(saved), picture(loaded)):
                return False
            # An own state_dict may have chosen the saved dtype, so then we undo only what has lost something.
            return is_verbatim or not same(picture(loaded), picture(saved))

        def restored(position: int, saved: Any, loaded: Any) -> Any:
            if isinstance(saved, str) and isinstance(loaded, str):
                return saved if loaded.startswith("<generator object") else loaded
            if isinstance(saved, Tensor) and isinstance(loaded, Tensor):
                is_cast = saved.dtype != loaded.dtype and is_wanted(position, saved, loaded)
                return saved.to(loaded.device) if is_cast else loaded
            if isinstance(saved, dict) and isinstance(loaded, dict):
                for key in (saved.keys() & loaded.keys()) - {"step"}:
                    loaded[key] = restored(position, saved[key], loaded[key])
            elif type(saved) is type(loaded) in (list, tuple) and len(saved) == len(loaded):
                items = [restored(position, *pair) for pair in zip(saved, loaded, strict=True)]
                if isinstance(loaded, tuple):
                    return tuple(items)
                loaded[:] = items
            return loaded

        states = getattr(bare(self._optimizer.optimizer), "state", {})
        for position, state in given.items():
            if (parameter := self._parameters[position]) in states:
                states[parameter] = restored(position, state, states[parameter])

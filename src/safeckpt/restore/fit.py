"""A target's tensors: whether saved values fit them, how they are tied, and memory for those on the meta device."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from safeckpt.core import internals
from safeckpt.core.kinds.tensors import holds_values_alone
from safeckpt.core.kinds.torch_values import constant, name_of
from safeckpt.core.sharing import homes_by_name, view_of
from safeckpt.format.strides import is_dense, row_major
from safeckpt.format.tree import Node, tag_of, view_fields
from safeckpt.tensorio.read.checkpoint import Checkpoint
from safeckpt.tensorio.read.compare import largest_difference
from safeckpt.tensorio.read.materialize import build, new_tensor


def holds_plain_values(tensor: Tensor) -> bool:
    return not nn.parameter.is_lazy(tensor) and holds_values_alone(tensor.detach())


def misfit(checkpoint: Checkpoint, node: Node, target: Tensor) -> str | None:
    """Why the saved value cannot be copied into `target`, as the rest of a sentence about its key."""
    structure = checkpoint.structure
    if not structure.is_tensor(node):
        return "is not a tensor in the checkpoint"
    if nn.parameter.is_lazy(target):
        return None
    layout = structure.layout(node)
    if layout is None:
        saved = build(checkpoint, {"": node})[""]
        dtype, shape, kind = saved.dtype, tuple(saved.shape), _kind(saved)
    else:
        dtype, shape, kind = constant(layout[0]), layout[1], "plain"
    # torch took a scalar for a tensor of one element before 0.4, and still loads such files.
    if shape != target.shape and (shape, target.shape) != ((1,), ()):
        return f"has shape {list(shape)} in the checkpoint and {list(target.shape)} in the target"
    if kind != _kind(target):
        return f"is {kind} in the checkpoint and {_kind(target)} in the target. Convert the model as it was when saved"
    if not _may_cast(dtype, target):
        return f"is {name_of(dtype)} in the checkpoint and {name_of(target.dtype)} in the target"
    return None


def _kind(tensor: Tensor) -> str:
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__ and hasattr(tensor, "__tensor_flatten__"):
        return f"a {type(tensor).__name__}"
    if tensor.layout is not torch.strided:
        return name_of(tensor.layout)
    return "quantized" if tensor.is_quantized else "plain"


def _may_cast(dtype: torch.dtype, target: Tensor) -> bool:
    """Precision may change. Integers for a float weight are quantized ones, and useless without their scale."""
    if dtype.is_complex or target.is_complex():
        return dtype.is_complex == target.is_complex()
    if dtype.is_floating_point:
        return target.is_floating_point() or target.dtype is torch.bool
    return not (target.is_floating_point() and isinstance(target, nn.Parameter))


class Ties:
    """The names of a target that share memory."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self._tensors = {name: tensor.detach() for name, tensor in tensors.items() if holds_plain_values(tensor)}
        self.homes = homes_by_name(self._tensors)

    def home(self, name: str) -> str:
        return self.homes.get(name, (name,))[0]

    def is_view(self, name: str) -> bool:
        return self.homes.get(name, (name, None))[1] is not None

    def _fills_home(self, name: str) -> bool:
        tensor, home = self._tensors[name], self._tensors[self.home(name)]
        return not self.is_view(name) or (tensor.nbytes == home.nbytes and is_dense(tensor.shape, tensor.stride()))

    def settle(self, checkpoint: Checkpoint, saved: Mapping[str, Node], guessed: Collection[str]) -> "Settlement":
        groups: dict[str, list[str]] = defaultdict(list)
        for name, (home, _) in self.homes.items():
            groups[home].append(name)
        result = Settlement()
        for home, others in groups.items():
            names = [home, *others]
            given = [name for name in names if name in saved and name not in guessed]
            given = given or [name for name in names if name in saved]
            source = next(filter(self._fills_home, sorted(given, key=self.is_view)), None)
            if source is not None:
                result.covered |= {name: source for name in names if name != source}
                result.conflicts += [
                    (source, name)
                    for name in given
                    if name != source and not self._agree(checkpoint, saved, source, name)
                ]
        return result

    def _agree(self, checkpoint: Checkpoint, saved: Mapping[str, Node], source: str, name: str) -> bool:
        structure = checkpoint.structure
        first, second = structure.data(saved[source]), structure.data(saved[name])
        if not self.is_view(source) and not self.is_view(name):
            if first == second:
                return True
            if structure.layout(first) != structure.layout(second):
                return False
            return not largest_difference(checkpoint, first, checkpoint, second)
        if self._is_same_view(checkpoint, first, second, source, name):
            return True
        values = build(checkpoint, {source: first, name: second})
        home = self._tensors[self.home(name)]
        stand_in = torch.empty_strided(home.shape, home.stride(), dtype=home.dtype, device="cpu")
        self.within(stand_in, source).copy_(values[source])
        implied = self.within(stand_in, name)
        return bool(torch.isclose(implied, values[name].to(implied.dtype), 0, 0, equal_nan=True).all())

    def _is_same_view(self, checkpoint: Checkpoint, base: Any, view: Any, source: str, name: str) -> bool:
        if self.is_view(source) or (tag_of(base), tag_of(view)) != ("tensor", "view") or base[1] != view[1]:
            return False
        entry, home, tensor = checkpoint.entries[base[1]], self._tensors[source], self._tensors[name]
        same_base = (entry.dtype, entry.strides or row_major(entry.shape)) == (name_of(home.dtype), home.stride())
        fields = (self.homes[name][1], name_of(tensor.dtype), tuple(tensor.shape), tensor.stride())
        return same_base and view_fields(view) == fields

    def within(self, new_home: Tensor, name: str) -> Tensor:
        """What `name` would be if its home were `new_home`."""
        tensor, offset = self._tensors.get(name), self.homes.get(name, (name, None))[1]
        if tensor is None or offset is None:
            return new_home.detach()
        return view_of(new_home, offset, tensor.dtype, tensor.shape, tensor.stride())


class Settlement:
    def __init__(self) -> None:
        self.covered: dict[str, str] = {}
        """Names that need no loading, and the name through which each gets its values."""
        self.conflicts: list[tuple[str, str]] = []


def materialize(
    tensors: Mapping[str, Tensor], ties: Ties, device_of: Callable[[str], torch.device], initial: Mapping[str, Tensor]
) -> None:
    """The tensors stay the same objects, so that optimizers hold. Those not in `initial` are left unset."""
    homes: dict[str, Tensor] = {}
    for name, tensor in tensors.items():
        if ties.home(name) not in homes:
            home = tensors[ties.home(name)]
            strides = home.stride() if is_dense(home.shape, home.stride()) else None
            homes[ties.home(name)] = new_tensor(home.shape, strides, home.dtype, device_of(name))
        if tensor.is_meta:  # one that has several names is done under the first
            _swap_in(tensor, ties.within(homes[ties.home(name)], name))
        if name in initial:
            tensor.detach().copy_(initial[name])


def _swap_in(tensor: Tensor, data: Tensor) -> None:
    data.requires_grad = tensor.requires_grad
    internals.swap_contents(tensor, data)

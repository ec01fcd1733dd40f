"""Finding the modules, optimizers and parameters in a live state."""

import math
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any

import torch
import xxhash
from torch import Tensor, nn

from safeckpt.core import containers, internals
from safeckpt.core.containers import child_path
from safeckpt.core.internals import quantized
from safeckpt.core.kinds.base import saving_at
from safeckpt.core.kinds.classes import is_stateful
from safeckpt.core.parallel import dtensors, redundancy
from safeckpt.core.parallel.modules import is_sharded, is_sharded_target, plain_model
from safeckpt.core.parallel.optimizers import OptimizerView, bare, is_optimizer, is_partitioned, parameters_of
from safeckpt.core.parallel.pipeline import modules_of, stages_in
from safeckpt.core.parallel.slots import FlatOptimizer
from safeckpt.core.parallel.wrappers import unwrap
from safeckpt.core.tensors.sharded import Sharded
from safeckpt.format.limits import MAX_NESTING
from safeckpt.format.structure import joined

# In longer containers lies data.
_LONGEST = 10_000


class StateIndex:
    def __init__(
        self,
        state: Mapping[str, Any],
        beside: Iterable[nn.Module] = (),
        *,
        is_whole_run: bool = False,
        may_be_alone: bool = False,
    ) -> None:
        """The modules `beside` the state may be the engines or the wrappers that its optimizers belong to.

        `is_whole_run` says that nothing else is saved for the run to resume from. With `may_be_alone`, a rank on which
        a ZeroRedundancyOptimizer has been consolidated saves that without the others.
        """
        self._may_be_alone = may_be_alone
        self.is_whole_run = is_whole_run
        self.modules: list[tuple[str, nn.Module]] = []
        """Those of a pipeline's stages have one path."""
        self.pipelines: list[tuple[str, Any]] = []
        """Each is a stage, or a list of this rank's stages."""
        self.lists: list[tuple[str, Any]] = []
        """Those that hold only stateful objects, as of an optimizer for each stage."""
        self.joined: dict[int, Any] = {}
        """By the id of what holds one rank's part of a pipeline's state, the node and the leaves of the whole."""
        self.replicated_buffers: set[Hashable] = set()
        """The memories of the stages' buffers that are as `joined` has them."""
        self.layers_by_rank: list[str] = []
        """With `joined`, each rank's `layers_digest`."""
        self.optimizers: list[tuple[str, Any]] = []
        self.others: list[tuple[str, Any]] = []
        """The stateful objects that are neither."""
        self._held: list[nn.Module] = []
        self._holders: list[Any] = []
        self._tensors: list[Tensor] = []
        self._seen: set[int] = set()
        self._has_distributed = False
        self._views: dict[int, OptimizerView] = {}
        for key, value in state.items():
            self._visit(value, key, 0)
        self._beside = list(beside)
        self._models = [*(module for _, module in self.modules), *self._held, *self._beside]

    def _visit(self, value: Any, path: str, depth: int) -> None:
        if isinstance(value, nn.Module):
            self.modules.append((path, value))
        elif stages_in(value):
            self.pipelines.append((path, value))
            self.modules += [(path, module) for module in modules_of(value)]
        elif is_optimizer(value):
            self.optimizers.append((path, value))
        elif isinstance(value, Tensor):
            self._has_distributed = self._has_distributed or dtensors.is_distributed(value)
            self._tensors.append(value)
        elif is_stateful(value):  # such as a trainer of the user's own, whose state holds its model's
            self.others.append((path, value))
            held = list(getattr(value, "__dict__", {}).values())
            self._held += [each for each in held if isinstance(each, nn.Module)]
            self._holders += [value] * any(isinstance(each, (nn.Module, nn.Parameter)) for each in held)
        elif id(value) not in self._seen and depth < MAX_NESTING and not containers.is_only_scalars(value):
            self._seen.add(id(value))
            if type(value) in (list, tuple) and value and all(map(is_stateful, value)):
                self.lists.append((path, value))
            items = containers.items_of(value) or {}
            for position, (key, item) in enumerate(items.items() if len(items) <= _LONGEST else ()):
                if type(item) not in containers.SCALARS:
                    self._visit(item, child_path(path, key, position), depth + 1)

    @property
    def has_weights(self) -> bool:
        return bool(self.modules or self.optimizers or self._held or self._has_distributed)

    @property
    def stage_numbers(self) -> list[int]:
        """Ranks that have the same ones are replicas or shards of each other."""
        return [stage.stage_index for _, value in self.pipelines for stage in stages_in(value)]

    def layers_digest(self) -> str:
        """Of the names of the parameters in its stages. Empty without a pipeline."""
        models = (unwrap(module) for _, value in self.pipelines for module in modules_of(value))
        names = sorted(name for model in models for name, _ in model.named_parameters())
        return xxhash.xxh32_hexdigest(ascii(names).encode()) if self.pipelines else ""

    @property
    def rows_of_stages(self) -> int:
        """About how many parameters the whole of its pipelines have."""
        stages = (stage for _, value in self.pipelines for stage in stages_in(value)[:1])
        return sum(stage.num_stages * sum(1 for _ in stage.submod.parameters()) for stage in stages)

    def held_by_models(self) -> list[Tensor]:
        """Also by those beside the state."""
        return [each for model in self._models for each in (*model.parameters(), *model.buffers())]

    def view_of(self, optimizer: Any) -> OptimizerView:
        if id(optimizer) not in self._views:
            self._views[id(optimizer)] = OptimizerView(optimizer, self._models, is_spread=self._is_spread(optimizer))
        return self._views[id(optimizer)]

    def _is_spread(self, optimizer: Any) -> bool:
        return redundancy.is_spread(bare(optimizer), unless_consolidated=self._may_be_alone)

    def unsaved(self, optimizer: OptimizerView, positions: list[int], saved: Callable[[], Iterable[Any]]) -> list[int]:
        """Those of the optimizer's parameters that are neither in the state nor among the values `saved`."""
        if not positions or optimizer.is_zero:  # which saves its own copy of each
            return []
        parameters = parameters_of(optimizer)
        modules = (*(module for _, module in self.modules), *self._beside)
        covered = memories_of([*saved(), *self._tensors, *(each for module in modules for each in module.parameters())])

        def uncovered() -> list[int]:
            # What stands in for FSDP's parameters is part of a module.
            own = (n for n in positions if not isinstance(parameters[n], Sharded))
            return [n for n in own if (memory := memory_of(parameters[n])) is not None and memory not in covered]

        for holder in self._holders if uncovered() else ():
            covered |= memories_of(
                each for each in containers.reachable_from(holder.state_dict()) if isinstance(each, Tensor)
            )
        return uncovered()

    def views(self) -> list[OptimizerView]:
        """For a save."""
        for path, optimizer in self.optimizers:
            with saving_at(path):
                self.view_of(optimizer).check_can_be_divided()
        return [self.view_of(optimizer) for _, optimizer in self.optimizers]

    def uneven_optimizers(self) -> list[FlatOptimizer]:
        """Those of which a rank has no state at all for some parameters."""
        return [view.flat for view in self.views() if view.flat and not view.is_zero]

    def is_partitioned(self, *, as_target: bool = False) -> bool:
        """Whether a save of the state, or a load into it, needs every rank."""
        modules = [module for _, module in self.modules]
        return (
            self._has_distributed
            or bool(self.pipelines)
            or any(
                is_sharded_target(each) if as_target else is_sharded(each, gathered_counts=False) for each in modules
            )
            or any(is_partitioned(optimizer, self._models) for _, optimizer in self.optimizers)
            or (not as_target and any(self._is_spread(optimizer) for _, optimizer in self.optimizers))
        )

    @property
    def parameters(self) -> list[Tensor]:
        """The live ones. What DeepSpeed steps in their place is left out."""
        modules = (*(module for _, module in self.modules), *self._held)
        plain = (optimizer for _, optimizer in self.optimizers if not is_partitioned(optimizer, self._models))
        loose = (each for each in self._tensors if each.requires_grad or isinstance(each, nn.Parameter))
        stepped = (parameter for optimizer in plain for parameter in parameters_of(optimizer))
        return [*(parameter for module in modules for parameter in module.parameters()), *stepped, *loose]

    def weights(self) -> list[Tensor]:
        """The parameters whose elements are numbers, and the stand-ins that a save has for those that are sharded."""
        shadows = (plain_model(module, path) for path, module in self.modules if is_sharded(module))
        found = [*self.parameters, *(parameter for shadow in shadows for parameter in shadow.parameters())]
        return [each for each in found if not quantized.is_packed(each)]

    def trained(self) -> list[Tensor]:
        """Those of the `weights` that require gradients, and that an optimizer steps, as far as that shows."""
        optimizers = [optimizer for _, optimizer in self.optimizers]
        is_known = bool(optimizers) and not any(is_partitioned(each, self._models) for each in optimizers)
        stepped = memories_of(each for optimizer in optimizers if is_known for each in parameters_of(optimizer))
        return [each for each in self.weights() if each.requires_grad and (not is_known or memory_of(each) in stepped)]

    def buffers(self) -> dict[str, Tensor]:
        """The plain ones that state dicts hold, by path."""
        return {
            joined(joined(path, prefix), name): buffer
            for path, model in self.modules
            for prefix, module in unwrap(model).named_modules()
            for name, buffer in internals.persistent_buffers(module).items()
            if memory_of(buffer) is not None and not dtensors.is_distributed(buffer)
        }

    def masks(self) -> list[Tensor]:
        """The parameters that hold -inf right now, as a CRF's forbidden transitions do."""
        weights = (p for p in set(self.weights()) if not nn.parameter.is_lazy(p))
        floats = (p for p in weights if p.is_floating_point() and p.element_size() > 1)
        return [p for p in floats if any(part.detach().min() == -math.inf for part in local_parts(p))]


def local_parts(tensor: Tensor) -> list[Tensor]:
    """The dense tensors that hold this rank's values of it."""
    if isinstance(tensor, Sharded):
        return [shard for _, shard in tensor.shards]
    local = dtensors.local_of(tensor) if dtensors.is_dtensor(tensor) else tensor
    return [] if memory_of(local) is None else [local]


def memory_of(value: Any) -> Hashable:
    """Where a dense tensor's values start, or the key of a sharded one. None for anything else."""
    if isinstance(value, Sharded):
        return value.key
    if dtensors.is_dtensor(value):
        return dtensors.key_of(value)
    if not isinstance(value, Tensor) or nn.parameter.is_lazy(value) or hasattr(value, "__tensor_flatten__"):
        return None
    if value.layout is not torch.strided or value.is_nested or value.is_meta or not value.numel():
        return None
    if internals.is_fsdp_piece(value):  # its memory may have been freed
        return None
    return (value.device, value.data_ptr()) if value.data_ptr() else None


def memories_of(tensors: Iterable[Tensor]) -> set[Hashable]:
    return set(map(memory_of, tensors)) - {None}

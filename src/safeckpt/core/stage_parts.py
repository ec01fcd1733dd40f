"""Finding what in a state is this rank's part of a pipeline's model, of its optimizer or of its scheduler."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from safeckpt.core.parallel.optimizers import bare, parameters_of
from safeckpt.core.parallel.pipeline import stages_in
from safeckpt.core.parameter_names import names_by_parameter
from safeckpt.core.state_index import StateIndex
from safeckpt.core.tensors.sharded import identity_of
from safeckpt.format.structure import joined


class Part(NamedTuple):
    path: str
    value: Any
    """What stands at that path: the one member, or a list of them."""
    members: list[Any]


class StageParts:
    """All are empty unless the state holds a stage."""

    def __init__(self, state_index: StateIndex) -> None:
        self._state_index = state_index
        self.models = [Part(path, value, stages_in(value)) for path, value in state_index.pipelines]
        self._stages: dict[Hashable, set[tuple[str, int]]] = defaultdict(set)
        for path, _, stages in self.models if state_index.optimizers else ():
            for stage in stages:
                for identity in names_by_parameter([(path, stage)]):
                    self._stages[identity].add((path, stage.stage_index))
        found = [pair for pair in state_index.optimizers if self.models and self._steps_stages(pair[1])]
        self.optimizers = self._grouped(found, self._is_one_for_each_stage)
        self._owners = {id(bare(each)): part.path for part in self.optimizers for each in part.members}
        found = [pair for pair in state_index.others if is_scheduler(pair[1]) and self.owner_of(pair[1]) is not None]
        self.schedulers = self._grouped(found, self._is_one_for_each_optimizer)

    def owner_of(self, scheduler: Any) -> str | None:
        """The path of its optimizer's part."""
        return self._owners.get(id(bare(scheduler.optimizer)))

    def _identities(self, optimizer: Any) -> list[Hashable]:
        return list(map(identity_of, parameters_of(self._state_index.view_of(optimizer))))

    def _steps_stages(self, optimizer: Any) -> bool:
        """A stage that trains nothing has an optimizer without parameters."""
        return not (own := self._identities(optimizer)) or any(each in self._stages for each in own)

    def _is_one_for_each_stage(self, optimizers: Sequence[Any]) -> bool:
        """Unlike Muon and AdamW side by side. A weight that two of this rank's stages share says nothing."""
        stepped = [
            {
                stage
                for each in self._identities(optimizer)
                if len(held := self._stages.get(each, ())) == 1
                for stage in held
            }
            for optimizer in optimizers
        ]
        return sum(map(len, stepped)) == len(set().union(*stepped))

    def _is_one_for_each_optimizer(self, schedulers: Sequence[Any]) -> bool:
        optimizers = {id(bare(each.optimizer)) for each in schedulers}
        return len(set(map(self.owner_of, schedulers))) == 1 and len(optimizers) == len(schedulers)

    def _grouped(self, found: list[tuple[str, Any]], is_one_part: Callable[[Sequence[Any]], bool]) -> list[Part]:
        known = {id(each) for _, each in found}
        lists = [
            Part(path, value, list(value))
            for path, value in self._state_index.lists
            if known.issuperset(map(id, value)) and is_one_part(value)
        ]
        listed = {joined(part.path, str(number)) for part in lists for number in range(len(part.members))}
        return lists + [Part(path, each, [each]) for path, each in found if path not in listed]


def is_scheduler(value: object) -> bool:
    """torch's, or another library's such as timm's, which has a base class of its own."""
    is_so_called = isinstance(value, LRScheduler) or any(
        cls.__name__.endswith("Scheduler") for cls in type(value).__mro__
    )
    return is_so_called and isinstance(getattr(value, "optimizer", None), Optimizer)

"""Finding what in a state is this rank's part of a pipeline's model, of its optimizer or of its scheduler."""

from collections.abc import Callable, Sequence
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
    def __init__(self, state_index: StateIndex, *, or_unsplit: bool = False) -> None:
        """All are empty unless the state holds a stage. `or_unsplit` takes a whole model's optimizers for a stage's."""
        self._state_index = state_index
        self.models = [Part(path, value, stages_in(value)) for path, value in state_index.pipelines]
        owners = state_index.pipelines or (state_index.modules if or_unsplit else [])
        self._named = names_by_parameter(owners if state_index.optimizers else ()).keys()
        found = [pair for pair in state_index.optimizers if owners and self._is_of_stages(pair[1])]
        self.optimizers = self._grouped(found, lambda _: True)
        self._owners = {id(bare(each)): part.path for part in self.optimizers for each in part.members}
        found = [pair for pair in state_index.others if is_scheduler(pair[1]) and self.owner_of(pair[1]) is not None]
        self.schedulers = self._grouped(found, self._is_one_for_each_optimizer)

    def owner_of(self, scheduler: Any) -> str | None:
        """The path of its optimizer's part."""
        return self._owners.get(id(bare(scheduler.optimizer)))

    def _is_of_stages(self, optimizer: Any) -> bool:
        """A stage that trains nothing has an optimizer without parameters."""
        view = self._state_index.view_of(optimizer)
        are_named = [identity_of(each) in self._named for each in parameters_of(view)]
        if self.models:
            return any(are_named) or not are_named
        return all(are_named) and view.engine is None and not view.is_zero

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
    names = (cls.__name__ for cls in type(value).__mro__)
    is_so_called = isinstance(value, LRScheduler) or any(name.endswith("Scheduler") for name in names)
    return is_so_called and isinstance(getattr(value, "optimizer", None), Optimizer)

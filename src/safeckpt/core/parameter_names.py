"""Naming an optimizer's parameters, which its own state only numbers, and saving those that nothing else does."""

from collections.abc import Callable, Hashable, Iterable
from typing import Any

from torch import Tensor, nn

from safeckpt.core.kinds.base import Refusal
from safeckpt.core.parallel.modules import plain_model
from safeckpt.core.parallel.optimizers import OptimizerView, parameters_of
from safeckpt.core.parallel.pipeline import modules_of
from safeckpt.core.state_index import StateIndex
from safeckpt.core.tensors.sharded import identity_of
from safeckpt.format.json_text import is_unicode
from safeckpt.format.structure import joined
from safeckpt.format.tree import TRAINABLE, UNNAMED, Node, tag_of


def names_by_parameter(models: Iterable[tuple[str, Any]]) -> dict[Hashable, list[tuple[str, str]]]:
    """By `identity_of`, every name of each parameter: its module's path in the state, and its name within that."""
    names: dict[Hashable, list[tuple[str, str]]] = {}
    for path, module in ((path, module) for path, model in models for module in modules_of(model)):
        for name, parameter in plain_model(module).named_parameters(remove_duplicate=False):
            names.setdefault(identity_of(parameter), []).append((path, name))
    return names


class ParameterNames:
    """Collects the modules and optimizers of a state, which may come in any order."""

    def __init__(self, state_index: StateIndex) -> None:
        self._state_index = state_index
        self._modules = list(state_index.modules)
        self._optimizers: list[tuple[OptimizerView, str, Node]] = []

    def notice(self, value: Any, path: str, node: Node) -> None:
        if isinstance(value, nn.Module):
            self._modules.append((path, value))
        elif isinstance(value, OptimizerView):
            self._optimizers.append((value, path, node))

    def record(self, saved: Callable[[], Iterable[Any]], capture: Callable[[Any, str], Node]) -> None:
        """Turn each optimizer's `dict` node into an `optimizer` node.

        A parameter that is in no module, nor among the tensors `saved`, has its values in the place of a name.
        """
        names = names_by_parameter(self._modules) if self._optimizers else {}
        for optimizer, path, node in self._optimizers:
            parameters = parameters_of(optimizer)
            listed = [_name_node(names.get(identity_of(parameter)), parameter) for parameter in parameters]
            nameless = [n for n, parameter in enumerate(parameters) if identity_of(parameter) not in names]
            outside = self._state_index.unsaved(optimizer, nameless, saved)
            # An optimizer that is saved by itself has its model in another file.
            if not self._modules and not self._state_index.is_whole_run and len(outside) == len(parameters):
                continue
            if tag_of(node) == "dict":  # not yet "optimizer": two wrappers may hand out one state
                for n in outside:
                    listed[n] = [UNNAMED, capture(parameters[n].detach(), joined(path, f"params.{n}"))]
                if self._modules or outside:
                    node[:1] = ["optimizer", ["list", *listed]]
            elif outside and tag_of(node) != "optimizer":
                raise Refusal(
                    f"it trains {len(outside)} parameters that nothing else in the state holds, and its state_dict() "
                    "is no plain dict that they could go with. Add them, or their module, to the state"
                ).at(path)


def _name_node(names: list[tuple[str, str]] | None, parameter: Tensor) -> Node:
    if not names or not is_unicode("".join(names[0])):
        return None
    return [TRAINABLE if parameter.requires_grad else "tuple", *names[0]]

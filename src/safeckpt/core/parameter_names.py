"""Naming an optimizer's parameters, which its own state only numbers."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from safeckpt.core.wrappers import unwrap
from safeckpt.format.json_text import is_unicode
from safeckpt.format.tree import Node, tag_of


def names_by_parameter(modules: Iterable[tuple[str, nn.Module]]) -> dict[Tensor, list[tuple[str, str]]]:
    """Every name of each parameter: its module's path in the state, and its name within that module."""
    names: dict[Tensor, list[tuple[str, str]]] = {}
    for path, module in modules:
        for name, parameter in unwrap(module).named_parameters(remove_duplicate=False):
            names.setdefault(parameter, []).append((path, name))
    return names


def parameters_of(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


class ParameterNames:
    """Collects the modules and optimizers of a state, which may come in any order."""

    def __init__(self, modules: Iterable[tuple[str, nn.Module]] = ()) -> None:
        self._modules = list(modules)
        self._optimizers: list[tuple[torch.optim.Optimizer, Node]] = []

    def notice(self, value: Any, path: str, node: Node) -> None:
        if isinstance(value, nn.Module):
            self._modules.append((path, value))
        elif isinstance(value, torch.optim.Optimizer) and tag_of(node) == "dict":
            self._optimizers.append((value, node))

    def record(self) -> None:
        """Turn each optimizer's `dict` node into an `optimizer` node."""
        if not self._optimizers or not self._modules:
            return
        names = names_by_parameter(self._modules)
        for optimizer, node in self._optimizers:
            firsts = [names.get(parameter, [None])[0] for parameter in parameters_of(optimizer)]
            listed = [["tuple", *name] if name and is_unicode("".join(name)) else None for name in firsts]
            if node[0] == "dict":  # two wrappers may hand out one state
                node[:1] = ["optimizer", ["list", *listed]]

"""The whole model's state dict, from those of its stages."""

from collections import defaultdict
from collections.abc import Callable
from itertools import chain
from typing import Any

from safeckpt.core.capture import Leaf
from safeckpt.core.kinds.base import Refusal
from safeckpt.distributed.pipeline.forms import Value
from safeckpt.errors import some_of
from safeckpt.format.structure import joined
from safeckpt.format.tree import Node

Lookup = Callable[[int, int], Value]
"""From a stage and a number in its rank's description, to that value."""


class WholeModel:
    def __init__(self, path: str, stages: list[tuple[dict[str, Any], Lookup]]) -> None:
        self.path = path
        stages = sorted(stages, key=lambda pair: pair[0]["index"])
        _check_complete([stage for stage, _ in stages], path)
        self.weights: dict[str, Value] = {}
        self.repeated: list[tuple[str, Value, Value]] = []
        """Names that a later stage has too, with the first's value and its own."""
        self.samples: dict[str, str | None] = {}
        """Of the parameters that are matrices."""
        self.embeddings = {name for stage, _ in stages for name in stage["embeddings"]}
        self._versions: dict[str, Value] = {}
        self._homes: dict[str, str] = {}
        for stage, lookup in stages:
            index = stage["index"]
            self.samples |= {name: sample for name, sample in stage["samples"].items() if name not in self.weights}
            for name, number in stage["weights"].items():
                if (first := self.weights.setdefault(name, value := lookup(index, number))) is not value:
                    self.repeated.append((name, first, value))
            for name, number in stage["versions"].items():
                # A stage may have an Identity in the place of a layer, and that has the lowest version.
                first = self._versions.setdefault(name, value := lookup(index, number))
                if first is not value and value.form.content > first.form.content:
                    self._versions[name] = value

    def lookalikes(self) -> list[list[str]]:
        """Parameters that begin with the same values, and are not all in one stage."""
        alike = defaultdict(list)
        for name, sample in self.samples.items():
            if sample is not None:
                alike[sample, self.weights[name].form.content].append(name)
        return [names for names in alike.values() if self.weights[names[0]].stage != self.weights[names[-1]].stage]

    def tie(self, name: str, home: str) -> None:
        self.weights[name] = self.weights[home]
        self._homes |= {name: home, home: home}

    def built(self, leaves: list[Leaf]) -> Node:
        versions = ((name, value.built(self.path, leaves)) for name, value in self._versions.items())
        node = [
            "OrderedDict",
            ["dict", "_metadata", ["OrderedDict", None, *chain(*versions)]] if self._versions else None,
        ]
        for name, value in self.weights.items():
            tie = (self.path, self._homes[name]) if name in self._homes else None
            node += (name, value.built(joined(self.path, name), leaves, tie))
        return node


def _check_complete(stages: list[dict[str, Any]], path: str) -> None:
    if absent := sorted(set(range(max(stage["of"] for stage in stages))) - {stage["index"] for stage in stages}):
        raise Refusal(
            f"no rank has stage {some_of(absent)} of the pipeline there. Put a list of all of the rank's stages under "
            "that one key"
        ).at(path)

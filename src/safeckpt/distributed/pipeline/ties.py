"""Weights that are tied across stages. Each stage has a copy, which the training loop keeps equal, so only values tell.

Under one name, the copies must be equal. Under two names, equal matrices count as tied where that is no coincidence: if
one is an embedding, or if an optimizer has stepped both alike. Layers that are not trained yet may be copies of each
other, and the biases along a residual stream get the same gradients.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain

from safeckpt.core.kinds.base import Refusal
from safeckpt.distributed.pipeline.comparing import digests_of
from safeckpt.distributed.pipeline.model import WholeModel
from safeckpt.distributed.pipeline.optimizer import Parameter, WholeOptimizer
from safeckpt.distributed.ranks import Ranks
from safeckpt.format.structure import joined


def settle_ties(models: Sequence[WholeModel], optimizers: Sequence[WholeOptimizer], ranks: Ranks, call: str) -> None:
    """Collective."""
    candidates = [(model, names) for model in models for names in _candidates(model, optimizers)]
    repeated = chain(*(each.repeated for each in models), *(each.repeated for each in optimizers))
    values = [value for _, first, second in repeated for value in (first, second)]
    for model, names in candidates:
        for name in names:
            values += (model.weights[name], *(each.state for each in _stepped(model, name, optimizers).values()))
    digests = digests_of(list({id(value): value for value in values}.values()), ranks, call)
    _refuse_differences(models, optimizers, digests)
    for model, names in candidates:
        homes: dict[object, str] = {}
        for name in names:
            home = homes.setdefault(digests[id(model.weights[name])], name)
            first, second = _stepped(model, home, optimizers), _stepped(model, name, optimizers)
            both = [each for each in second if each in first]
            if model.weights[name].stage != model.weights[home].stage and all(
                first[each].group is second[each].group
                and digests[id(first[each].state)] == digests[id(second[each].state)]
                for each in both
            ):
                model.tie(name, home)
                for optimizer in both:
                    optimizer.drop((model.path, name))


def _stepped(model: WholeModel, name: str, optimizers: Sequence[WholeOptimizer]) -> dict[WholeOptimizer, Parameter]:
    return {each: each.parameters[model.path, name] for each in optimizers if (model.path, name) in each.parameters}


def _candidates(model: WholeModel, optimizers: Sequence[WholeOptimizer]) -> Iterator[list[str]]:
    for names in model.lookalikes():
        if not model.embeddings.isdisjoint(names):
            yield names
            continue
        alike = defaultdict(list)
        for name in names:
            samples = tuple(each.sample or "" for each in _stepped(model, name, optimizers).values())
            if "".join(samples).strip("0"):
                alike[samples].append(name)
        yield from (each for each in alike.values() if len(each) > 1)


def _refuse_differences(
    models: Sequence[WholeModel], optimizers: Sequence[WholeOptimizer], digests: dict[int, object]
) -> None:
    for model in models:
        for name, first, second in model.repeated:
            if digests[id(first)] != digests[id(second)]:
                raise Refusal(
                    f"stages {first.stage} and {second.stage} hold different values under this name. Each stage must "
                    "keep its layers under their names in the whole model, as a ModuleDict or a slice of a Sequential "
                    "does, and drop the others. If it is one weight that both use, start them from the same values, "
                    "and sum its gradient over them before each step"
                ).at(joined(model.path, name))
    for optimizer in optimizers:
        for what, first, second in optimizer.repeated:
            if digests[id(first)] != digests[id(second)]:
                raise Refusal(
                    f"stages {first.stage} and {second.stage} differ in {what}, and the whole model has only one. For "
                    "a weight that both use, sum its gradient over them before each step. An optimizer that keeps "
                    "statistics of all its parameters needs its own checkpoint for each stage"
                ).at(optimizer.path)

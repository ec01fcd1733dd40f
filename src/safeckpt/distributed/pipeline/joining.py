"""The first rank of each stage describes it, and every rank builds the whole state from those descriptions.

The tensors of other stages stand in it as absent ones. From there on it is saved as any sharded state is.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

from safeckpt.core.capture import Leaf
from safeckpt.core.stage_parts import Part, StageParts
from safeckpt.core.state_index import StateIndex
from safeckpt.distributed.pipeline.description import Description
from safeckpt.distributed.pipeline.forms import Form, Value
from safeckpt.distributed.pipeline.model import Lookup, WholeModel
from safeckpt.distributed.pipeline.optimizer import Member, WholeOptimizer, whole_optimizers
from safeckpt.distributed.pipeline.scheduler import kept_for_groups, whole_schedulers
from safeckpt.distributed.pipeline.ties import settle_ties
from safeckpt.distributed.planner import unshared
from safeckpt.distributed.rank_groups import on_each
from safeckpt.distributed.ranks import Ranks, digest_of
from safeckpt.errors import UnsupportedValueError, some_of
from safeckpt.format.tree import Node

_KINDS = {"models": "a pipeline's stages", "optimizers": "their optimizers", "schedulers": "their schedulers"}


def complete_view(state_index: StateIndex, ranks: Ranks, call: str) -> None:
    """Collective, before flattening. A rank knows nothing of other stages, or of optimizer state that it lacks."""
    stages = state_index.stage_numbers
    heard = ranks.run_on_all(call, lambda: [stages, [flat.news() for flat in state_index.uneven_optimizers()]])
    for number, flat in enumerate(state_index.uneven_optimizers()):
        flat.hear([news[number] for theirs, news in heard if theirs == stages and len(news) > number])
    if any(theirs for theirs, _ in heard):
        _join_stages(state_index, ranks, call)


def _join_stages(state_index: StateIndex, ranks: Ranks, call: str) -> None:
    """It fills in the index's `joined`, `replicated_buffers` and `layers_by_rank`."""
    parts = on_each(ranks, call, lambda: StageParts(state_index))
    own = on_each(ranks, call, lambda: Description(parts, state_index))
    places = sorted(f"{name} at {path!r}" for kind, name in _KINDS.items() for path in own.told[kind])
    heads = ranks.exchange(call, [own.key, places, digest_of(own.listing), state_index.layers_digest()])
    keys = [key for key, *_ in heads]
    _check_agreement(heads, own, ranks, call)
    told = ranks.distinct(call, keys, own.told)
    is_first = keys.index(own.key) == ranks.rank
    lookups = {each: _lookup(told[each], each, own if each == own.key else None, is_first) for each in told}

    def members(kind: str, path: str) -> dict[Member, tuple[dict[str, Any], Lookup]]:
        return {(each, n): (member, lookups[each]) for each in told for n, member in enumerate(told[each][kind][path])}

    # From here on, all ranks decide alike, so they also raise alike.
    paths = {kind: sorted(own.told[kind]) for kind in _KINDS}
    models = {path: WholeModel(path, list(members("models", path).values())) for path in paths["models"]}
    schedulers = {path: _Schedulers.of(members("schedulers", path)) for path in paths["schedulers"]}
    optimizers = {
        path: _optimizers(path, members("optimizers", path), schedulers.values()) for path in paths["optimizers"]
    }
    settle_ties(list(models.values()), list(chain(*optimizers.values())), ranks, call)

    def join(part: Part, build: Callable[[list[Leaf]], list[Node]]) -> None:
        nodes = build(leaves := list[Leaf]())
        state_index.joined[id(part.value)] = (nodes[0] if len(nodes) == 1 else ["list", *nodes]), leaves

    for part in parts.models:
        join(part, partial(_built, [models[part.path]]))
    for part in parts.optimizers:
        join(part, partial(_built, optimizers[part.path]))
    for part in parts.schedulers:
        owner, states = schedulers[part.path]
        join(part, partial(whole_schedulers, part.path, states, optimizers[owner]))
    state_index.layers_by_rank = [layers for *_, layers in heads]
    state_index.replicated_buffers = own.buffers_like(told[own.key])


class _Schedulers(NamedTuple):
    optimizer: str
    states: dict[Member, Node]

    @classmethod
    def of(cls, members: dict[Member, tuple[dict[str, Any], Lookup]]) -> "_Schedulers":
        states = {(stages, told["member"]): told["state"] for (stages, _), (told, _) in members.items()}
        return cls(next(iter(members.values()))[0]["optimizer"], states)


def _optimizers(
    path: str, members: dict[Member, tuple[dict[str, Any], Lookup]], schedulers: Iterable[_Schedulers]
) -> list[WholeOptimizer]:
    own = [each.states for each in schedulers if each.optimizer == path]
    schedules = {
        member: kept_for_groups([states[member] for states in own if member in states], len(told["groups"]))
        for member, (told, _) in members.items()
    }
    return whole_optimizers(path, members, schedules)


def _built(wholes: Sequence[WholeModel | WholeOptimizer], leaves: list[Leaf]) -> list[Node]:
    return [each.built(leaves) for each in wholes]


def _check_agreement(heads: list[Any], own: Description, ranks: Ranks, call: str) -> None:
    firsts: dict[str, int] = {}
    for rank, (key, places, listing, _) in enumerate(heads):
        if places != heads[0][1]:
            raise UnsupportedValueError(
                f"Ranks 0 and {rank} do not both have {' and '.join(sorted(set(places) ^ set(heads[0][1])))} in their "
                "state. Give all the same keys, with a list where a rank has several. A stage that trains nothing "
                "needs an optimizer all the same, which [{'params': []}] makes."
            )
        if listing != heads[first := firsts.setdefault(key, rank)][2]:
            odd = unshared(own.listing, rank, ranks, call, first)
            raise UnsupportedValueError(
                f"Ranks {first} and {rank} hold the same stages, {key}, and "
                f"{f'do not both have {some_of(odd, 3)}' if odd else 'have them in different orders'}. They must be "
                "replicas or shards of each other. Under expert parallelism, make the experts DTensors."
            )


def _lookup(told: dict[str, Any], key: str, own: Description | None, is_first: bool) -> Lookup:
    forms = [Form(node, key) for node in told["forms"]]
    of_value = [forms[number] for number in told["values"]]
    return lambda stage, number: Value(stage, of_value[number], own.own(number, is_first=is_first) if own else None)

"""The first rank of each stage describes it, and every rank builds the whole state from those descriptions.

The tensors of other stages stand in it as absent ones. From there on it is saved as any sharded state is.
"""

from collections.abc import Hashable
from typing import Any

from safeckpt.core.stage_parts import StageParts
from safeckpt.core.state_index import StateIndex
from safeckpt.distributed.pipeline.description import Description
from safeckpt.distributed.pipeline.forms import Form, Value
from safeckpt.distributed.pipeline.model import Lookup, WholeModel
from safeckpt.distributed.pipeline.optimizer import WholeOptimizer
from safeckpt.distributed.pipeline.ties import settle_ties
from safeckpt.distributed.planner import unshared
from safeckpt.distributed.rank_groups import on_each
from safeckpt.distributed.ranks import Ranks, digest_of
from safeckpt.errors import UnsupportedValueError, some_of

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
    heads = ranks.exchange(
        call, [str(state_index.stage_numbers), places, digest_of(own.listing), state_index.layers_digest()]
    )
    keys = [key for key, *_ in heads]
    _check_agreement(heads, own, ranks, call)
    told = ranks.distinct(call, keys, own.told)
    key, is_first = keys[ranks.rank], keys.index(keys[ranks.rank]) == ranks.rank
    lookups = {each: _lookup(told[each], each, own if each == key else None, is_first) for each in told}

    def members(kind: str, path: str) -> dict[Hashable, tuple[dict[str, Any], Lookup]]:
        return {(each, n): (member, lookups[each]) for each in told for n, member in enumerate(told[each][kind][path])}

    # From here on, all ranks decide alike, so they also raise alike.
    models = {part.path: WholeModel(part.path, list(members("models", part.path).values())) for part in parts.models}
    optimizers = {path: WholeOptimizer(path, members("optimizers", path)) for path in told[keys[0]]["optimizers"]}
    settle_ties([models[path] for path in sorted(models)], list(optimizers.values()), ranks, call)
    state_index.joined |= {id(part.value): models[part.path].built() for part in parts.models}
    state_index.joined |= {id(part.value): optimizers[part.path].built() for part in parts.optimizers}
    for path, value, _ in parts.schedulers:
        schedulers = [(each, member) for each in told for member in told[each]["schedulers"][path]]
        states: dict[Hashable, Any] = {(each, member["member"]): member["state"] for each, member in schedulers}
        state_index.joined[id(value)] = optimizers[schedulers[0][1]["optimizer"]].scheduler(path, states)
    state_index.layers_by_rank = [layers for *_, layers in heads]
    state_index.replicated_buffers = own.buffers_like(told[key])


def _check_agreement(heads: list[Any], own: Description, ranks: Ranks, call: str) -> None:
    firsts: dict[str, int] = {}
    for rank, (key, places, listing, _) in enumerate(heads):
        if places != heads[0][1]:
            raise UnsupportedValueError(
                f"Ranks 0 and {rank} do not both have {' and '.join(sorted(set(places) ^ set(heads[0][1])))} in their "
                "state. Give all the same keys. A stage that trains nothing needs an optimizer all the same, which "
                "[{'params': []}] makes."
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

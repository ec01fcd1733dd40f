"""Before a load, which must tell what another stage takes from what none does."""

from safeckpt.core.state_index import StateIndex
from safeckpt.distributed.rank_groups import on_each
from safeckpt.distributed.ranks import Ranks, digest_of
from safeckpt.restore.stages import names_held


def names_in_stages(state_index: StateIndex, ranks: Ranks, call: str) -> dict[str, set[str]]:
    """What `names_held` gives on all ranks together. Collective if there are stages."""
    if not state_index.pipelines:
        return {}
    call = f"{call} of a pipeline's stages"
    own = on_each(ranks, call, lambda: names_held(state_index))
    told = ranks.distinct(call, ranks.exchange(call, digest_of(own)), own).values()
    return {path: {name for theirs in told for name in theirs.get(path, ())} for path in own}

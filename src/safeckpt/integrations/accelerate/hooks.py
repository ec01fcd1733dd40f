"""Running the user's save pre-hooks, which may take weights away or change them."""

from collections.abc import Mapping
from typing import Any

from safeckpt.distributed.ranks import Ranks
from safeckpt.integrations.accelerate import registries
from safeckpt.training.request import MODEL, SAME_AS_RANK_0


def after_hooks(accelerator: Any, ranks: Ranks, models: Mapping[str, Any], staged: str) -> dict[str, Any]:
    """The models, or what the user's hooks have made of their weights."""
    if not (hooks := registries.save_hooks(accelerator)):
        return dict(models)
    given = [] if registries.has_engine(accelerator) else [model.state_dict() for model in models.values()]
    weights, originals = list(given), [dict(state) for state in given]

    def live_or_changed(state: Any) -> Any:
        for model, mine, original in zip(models.values(), given, originals, strict=True):
            if state is mine and list(state) == list(original) and all(state[k] is v for k, v in original.items()):
                return model
        return state

    def call_hooks() -> int:
        for hook in hooks:
            hook(list(models.values()), weights, staged)
        return len(weights)

    # Hooks often act on the main process only, whose weights are the ones that count.
    counts = ranks.run_on_all("save_state()", call_hooks)
    if registries.has_engine(accelerator):
        return dict(models)
    kept = [live_or_changed(state) for state in weights]
    if len(set(counts)) > 1 or len(set(map(str, ranks.exchange("save_state()", _shape_of(kept))))) > 1:
        kept = kept if ranks.leads else [SAME_AS_RANK_0] * counts[0]
    return registries.numbered(MODEL, kept)


def _shape_of(weights: list[Any]) -> list[int]:
    return [len(state) if isinstance(state, Mapping) else -1 for state in weights]

"""What a run hands over to be saved, and the checks on it."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn
from torch.utils.data import DataLoader

from safeckpt.core.kinds.classes import is_stateful
from safeckpt.core.parallel import zero
from safeckpt.core.parallel.modules import engines_in
from safeckpt.core.parallel.optimizers import bare, is_optimizer
from safeckpt.core.state_index import StateIndex
from safeckpt.errors import some_of
from safeckpt.format.manifest import OWN_ENTRIES

MODEL = "model"
SAME_AS_RANK_0 = object()
"""In a rank's state: whatever the first rank has."""

# Those of an optimizer's state, a scheduler's and a GradScaler's.
_TELLTALE_KEYS = ({"state", "param_groups"}, {"last_epoch", "_last_lr"}, {"scale", "_growth_tracker"})


@dataclass
class SaveRequest:
    """What a save is given."""

    state: Mapping[str, Any]
    beside: Mapping[str, nn.Module] = field(default_factory=dict)
    """Modules that are saved in some other way, or the wrappers of those in the state."""
    weights_folder: str = ""
    """Where the entry "model" goes, if the top of the checkpoint is taken."""
    editable: Collection[str] = ()
    """Those of the files already in the staging folder that no resume reads."""
    with_base: bool = False
    """Whether the model is saved whole and under its live keys, even if its library has a layout of its own."""
    masks: Sequence[Tensor] = ()
    """The parameters that may hold -inf. The run fills this in, and the next."""
    is_incremental: bool = False


def check_state(state: Any) -> None:
    if not isinstance(state, Mapping) or not state:
        raise TypeError(f"state takes a dict such as {{'model': model, 'optimizer': optimizer}}, not {state!r:.60}.")
    if odd := [key for key in state if not isinstance(key, str) or not key or key in OWN_ENTRIES]:
        raise ValueError(f"state has the keys {some_of(odd)}. Each names a file, so use plain strings.")


def refuse_stand_ins(state: Mapping[str, Any]) -> None:
    """Entries that look right, and through which a resume would reach nothing."""
    for key, value in state.items():
        if isinstance(value, DataLoader) and not is_stateful(value):
            raise TypeError(f"state[{key!r}] is a DataLoader, which has no state. Wrap it in safeckpt.ResumableLoader.")
        if type(value) is dict and any(value.keys() >= keys for keys in _TELLTALE_KEYS):
            raise TypeError(f"state[{key!r}] is the result of state_dict(). Pass the object itself, to restore it.")


def implied_by_engines(state: Mapping[str, Any]) -> dict[str, Any]:
    """Entries for the optimizer and the scheduler of each DeepSpeed engine, unless the state has them already."""
    state_index, implied = StateIndex(state), dict[str, Any]()
    for path, engine in ((path, engine) for path, module in state_index.modules for engine in engines_in(module)):
        parts = {}
        is_given = any(zero.engine_of(bare(given), [engine]) is engine for _, given in state_index.optimizers)
        if is_optimizer(engine.optimizer) and not is_given:
            parts["optimizer"] = engine.optimizer
        # Accelerate's wrapper holds it as `scheduler`.
        given = (getattr(value, "__dict__", {}).get("scheduler", value) for value in state.values())
        if engine.lr_scheduler is not None and not any(value is engine.lr_scheduler for value in given):
            parts["scheduler"] = engine.lr_scheduler
        for name, part in parts.items():
            implied[f"{path.replace('.', '_')}_{name}" if name in {*state, *implied} else name] = part
    return implied

"""Finding out at the start of a run, and not at its first resume, that its state could not be restored."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from typing import Any

from torch import Tensor, nn

from safeckpt.core import generators
from safeckpt.core.flat import Flat
from safeckpt.core.flatten import flatten
from safeckpt.core.parallel.wrappers import unwrap
from safeckpt.core.state_index import StateIndex
from safeckpt.core.tensors.devices import Placement
from safeckpt.errors import CheckpointError, UnsupportedValueError
from safeckpt.format.tree import Node, tag_of
from safeckpt.pretrained.adapters import has_adapters
from safeckpt.restore.locating import Subtree
from safeckpt.restore.plan import Plan
from safeckpt.restore.stateful_objects import is_checked
from safeckpt.restore.targets import plan_entries, plan_target
from safeckpt.restore.trial_load import small_copy
from safeckpt.runtime.log import logger
from safeckpt.runtime.switches import WAY_ON, only_warns
from safeckpt.tensorio.read.checkpoint import Checkpoint
from safeckpt.tensorio.read.in_memory import MemoryPart
from safeckpt.training.request import MODEL, SAME_AS_RANK_0, implied_by_engines

_NAME = "the dry run"


def refuse_layouts(state: Mapping[str, Any], beside: Mapping[str, nn.Module] | None = None) -> None:
    """What shows before the first step."""
    StateIndex({**state, **implied_by_engines(state)}, (beside or {}).values()).views()


class DryRun:
    """It writes to nothing live. Make it before training starts, and call it after a step."""

    def __init__(self, state: Mapping[str, Any]) -> None:
        self._fresh = {path: small_copy(each) for path, each in _with_own_loaders(state)}
        """As a restarted script would have built them."""

    def __call__(self, state: Mapping[str, Any], beside: Mapping[str, nn.Module] | None = None) -> None:
        random_states = generators.states_of(generators.GLOBALS)
        try:
            _plan_into_itself(state, beside or {})
            for path, live in _with_own_loaders(state):
                self._try_loader(path, live)
        except CheckpointError as error:
            text = f"A dry run shows that this state could be saved, but not restored. {error}"
            if not only_warns():
                raise UnsupportedValueError(f"{text} {WAY_ON}.") from error
            logger.warning("%s", text)
        finally:
            generators.set_states(generators.GLOBALS, random_states)

    def _try_loader(self, path: str, live: Any) -> None:
        if (fresh := self._fresh.pop(path, None)) is None or type(fresh) is not type(live):
            return
        try:
            errors = _load_into_copy(fresh, live, path)
        except CheckpointError:  # unless the script has set it up further since
            if (present := small_copy(live)) is None:
                return
            errors = _load_into_copy(present, live, path)
        if errors:  # the checkpoints are whole, and a fixed loader can take them
            logger.warning("A dry run shows that a resume would fail. %s", " ".join(errors))


def _with_own_loaders(state: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for path, each in StateIndex(state).others:
        if is_checked(each) and not type(each).__module__.startswith("torch."):
            yield path, each


def _in_memory(flat: Flat) -> Checkpoint:
    return Checkpoint(_NAME, "safeckpt", [MemoryPart(_NAME, flat)], lambda _: flat.tree)


def _plan_into_itself(state: Mapping[str, Any], beside: Mapping[str, nn.Module]) -> None:
    """Sharded models and their optimizers are left out: ranks would have to talk, and no code but ours loads those."""
    state_index = StateIndex(state, beside.values())
    is_sharded = state_index.is_partitioned() or state_index.is_partitioned(as_target=True)
    model = state.get(MODEL)
    is_adapter = isinstance(model, nn.Module) and has_adapters(unwrap(model))  # whose base need not be savable
    entries = {
        key: value
        for key, value in state.items()
        if value is not SAME_AS_RANK_0 and not (key == MODEL and is_adapter)
        if not (is_sharded and StateIndex({key: value}).has_weights)
    }
    if not entries or (flat := flatten(entries)).sharded:
        return
    checkpoint = _in_memory(flat)
    copied = checkpoint.structure.entries_under(_built_by_others([flat.tree.root, *flat.tree.shared]))
    checkpoint.lent = {n: each for n, each in enumerate(flat.values) if isinstance(each, Tensor) and n not in copied}
    with ExitStack() as files:
        plan_entries(plan := Plan(checkpoint, Placement(None), files, strict=True), entries, {})
        plan.check(lenient_way="")


def _built_by_others(nodes: list[Node]) -> Iterator[Node]:
    """Their `from_state` or `__setstate__` may change the tensors that it is given."""
    for node in nodes:
        if tag_of(node) in ("registered", "object"):
            yield node
        elif type(node) is list:
            yield from _built_by_others(node)


def _load_into_copy(copy: Any, live: Any, path: str) -> list[str]:
    """Returns what the check finds."""
    if (flat := flatten({path: live})).sharded:
        return []
    checkpoint = _in_memory(flat)
    with ExitStack() as files:
        plan = Plan(checkpoint, Placement(None), files, strict=True)
        plan_target(plan, {path: copy}, Subtree(checkpoint.root, ""))
        plan.check(lenient_way="")
        plan.read()
        try:
            plan.complete()
        except CheckpointError as error:
            raise CheckpointError(
                f"The load_state_dict of {path!r} raises {error.__cause__!r} when it is given its own state_dict()."
            ) from error.__cause__
        return plan.findings().errors()

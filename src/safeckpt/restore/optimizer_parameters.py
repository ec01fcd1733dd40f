"""What a checkpoint knows of an optimizer's parameters themselves, beside their state."""

from collections.abc import Container, Mapping

from safeckpt.core.parallel.optimizers import OptimizerView, parameters_of
from safeckpt.core.state_index import StateIndex
from safeckpt.errors import some_of
from safeckpt.format.structure import joined
from safeckpt.restore.locating import Subtree
from safeckpt.restore.modules import plan_tensors
from safeckpt.restore.optimizer_fit import recorded_parameters
from safeckpt.restore.optimizer_pairing import Models, Pairing
from safeckpt.restore.plan import Plan


def plan_trained(
    plan: Plan, pairing: Pairing, state_index: StateIndex, sources: Mapping[int, int], stepped: Container[int] = ()
) -> None:
    """Load those that are outside the model, and speak of those that are frozen in another way than they were.

    `sources` is as `pairing` gives it. `stepped` are the saved positions that have optimizer state.
    """
    recorded, parameters = pairing.recorded, parameters_of(pairing.optimizer)
    known = {position: recorded[source] for position, source in sources.items() if source < len(recorded)}
    nameless = [position for position in sources if not pairing.has_name(position)]
    supplied = [position for position in nameless if position in known and known[position].values is not None]
    for position in supplied:
        saved = Subtree(["dict", str(position), known[position].values], pairing.subtree.path)
        plan_tensors(plan, {str(position): parameters[position]}, saved, joined(pairing.path, "params"))
    if plan.is_resume:
        unsaved = state_index.unsaved(pairing.optimizer, sorted(set(nameless) - set(supplied)), tuple)
        if lacking := [pairing.label(position) for position in unsaved]:
            plan.warn(
                f"{pairing.path!r} trains {some_of(lacking)}, outside the model. The checkpoint does not hold their "
                "values, so they go on from those that they have now."
            )
    was_trained = {position: each.is_trainable for position, each in known.items() if each.name}
    if not any(was_trained.values()):  # safeckpt 0.1.0 and torch do not record it
        was_trained = {position: True for position, source in sources.items() if source in stepped}
    for was, now, was_before in (("trainable", "frozen", True), ("frozen", "trainable", False)):
        odd = [
            n
            for n, flag in was_trained.items()
            if flag == was_before != parameters[n].requires_grad and pairing.has_name(n)
        ]
        if odd:
            plan.warn(
                f"what was {was} when this was saved is {now} now: {some_of(list(map(pairing.label, odd)))}. "
                "requires_grad is not restored: set it as it was at that step, to go on as before."
            )


def plan_beside_delegation(
    plan: Plan, optimizer: OptimizerView, subtree: Subtree, path: str, models: Models, state_index: StateIndex
) -> None:
    """For an optimizer whose state has a form of its own, which goes by position."""
    pairing = Pairing(plan, optimizer, subtree, optimizer.param_groups, path or "optimizer", models)
    count, recorded = len(parameters_of(optimizer)), recorded_parameters(plan.checkpoint, subtree.node)
    if recorded and len(recorded) != count:
        if any(each.values is not None for each in recorded):
            pairing.problem(f"has {len(recorded)} parameters in the checkpoint and {count} in the target.")
    elif moved := pairing.moved():
        pairing.refuse_order(moved)
    else:
        plan_trained(plan, pairing, state_index, {position: position for position in range(count)})

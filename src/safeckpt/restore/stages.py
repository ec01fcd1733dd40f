"""Narrowing the state of a whole model to what one stage of a pipeline is to load."""

from collections.abc import Collection
from itertools import chain

from safeckpt.core.parallel.modules import StandIns, for_loading
from safeckpt.core.parallel.optimizers import parameters_of
from safeckpt.core.parallel.wrappers import unwrap
from safeckpt.core.parameter_names import names_by_parameter
from safeckpt.core.stage_parts import Part, StageParts
from safeckpt.core.state_index import StateIndex
from safeckpt.core.tensors.sharded import identity_of
from safeckpt.format.structure import parents
from safeckpt.format.tree import MAPPINGS, Node
from safeckpt.pretrained import conversion
from safeckpt.restore.keys import KeyMatch
from safeckpt.restore.locating import Subtree, locate
from safeckpt.restore.modules import plan_module
from safeckpt.restore.plan import Plan, loading_into


def names_held(state_index: StateIndex) -> dict[str, list[str]]:
    """By path, the keys of this rank's stages, and the names of what their optimizers step."""
    parts, held = StageParts(state_index), {}
    for path, _, stages in parts.models:
        with loading_into(path):
            held[path] = [key for stage in stages for key in for_loading(stage.submod, StandIns()).state_dict()]
    names = names_by_parameter(state_index.modules if parts.optimizers else ())
    for path, _, optimizers in parts.optimizers:
        stepped = (each for optimizer in optimizers for each in parameters_of(state_index.view_of(optimizer)))
        held[path] = [name for each in stepped for _, name in names.get(identity_of(each), ())]
    return held


def plan_stages(plan: Plan, part: Part, start: Subtree) -> Subtree:
    """Returns where the whole model's state was found."""
    structure, path, held = plan.checkpoint.structure, part.path, plan.names_in_stages[part.path]

    def matched(node: Node) -> dict[str, str]:
        return KeyMatch(structure.by_label(node), held, str).names

    subtree = locate(plan.checkpoint, start, lambda node: (len(held.intersection(matched(node).values())),)) or start
    if not structure.is_mapping(subtree.node):
        plan.problems.append(f"The checkpoint has no weights for the stages in {path or 'the target'!r}.")
        return subtree
    labels = structure.by_label(subtree.node)
    saved = {name: labels[key] for key, name in matched(subtree.node).items()}
    # A second name of a tied weight needs no stage of its own.
    taken = {repr(structure.data(node)) for name, node in saved.items() if name in held} if saved.keys() - held else ()
    spare = {name: node for name, node in saved.items() if name not in held and repr(structure.data(node)) not in taken}
    places = _places_of(spare, held)
    head, reported = structure.resolve(subtree.node), len(plan.report.unexpected)
    for stage in part.members:
        with loading_into(path):
            keys = for_loading(stage.submod, StandIns()).state_dict()
        # A Hub file has only one name of a tied weight, and the stage may have only the other.
        sources = conversion.ties_as_built(unwrap(stage.submod))
        own = {key: saved[name] for key in keys if (name := key if key in saved else sources.get(key)) in saved}
        modules = {"", *chain(*map(parents, keys))} if spare else set()
        own |= {name: node for name, node in spare.items() if places[name] in modules}
        plan_module(plan, stage.submod, Subtree([*head[: MAPPINGS[head[0]]], *chain(*own.items())], subtree.path), path)
    plan.report.unexpected[reported:] = dict.fromkeys(plan.report.unexpected[reported:])
    plan.left_to_other_stages |= structure.entries_under([subtree.node])
    return subtree


def _places_of(spare: Collection[str], held: Collection[str]) -> dict[str, str]:
    """For a key that no stage has, the innermost module that one has. Its own code, or its library, may rename it."""
    modules = {parent for name in held for parent in parents(name)} if spare else set()
    return {name: max(modules.intersection(parents(name)), key=len, default="") for name in spare}

"""Planning the load of an optimizer whose state is in torch's form: matched by name, and then given to its loader."""

import contextlib
import copy
import warnings
from collections import Counter
from collections.abc import Mapping
from functools import partial
from typing import Any

from safeckpt.core.comparison import LIVE, leaves_of, picture
from safeckpt.core.parallel import dtensors, zero
from safeckpt.core.parallel.masters import SAMPLED, likeness
from safeckpt.core.parallel.optimizers import OptimizerView, parameters_of
from safeckpt.core.parallel.slots import FlatOptimizer
from safeckpt.core.state_index import StateIndex
from safeckpt.core.tensors.sharded import Sharded, identity_of
from safeckpt.errors import some_of
from safeckpt.format.structure import joined
from safeckpt.format.tree import Node, tag_of
from safeckpt.restore import optimizer_fit, round_robin
from safeckpt.restore.captured import keeping_captured_tensors
from safeckpt.restore.empty_groups import regrouping
from safeckpt.restore.flattened_optimizers import is_flattened, unflattened
from safeckpt.restore.locating import Subtree, locate
from safeckpt.restore.optimizer_buffers import Receivers
from safeckpt.restore.optimizer_dtypes import Dtypes
from safeckpt.restore.optimizer_fit import check_groups, recorded_parameters
from safeckpt.restore.optimizer_pairing import Models, Pairing, spans
from safeckpt.restore.optimizer_parameters import plan_trained
from safeckpt.restore.plan import Plan, called
from safeckpt.restore.postcheck import Handover
from safeckpt.tensorio.read.checkpoint import Checkpoint
from safeckpt.tensorio.read.materialize import rebuilder_for


def plan_optimizer(
    plan: Plan, optimizer: OptimizerView, start: Subtree, path: str, models: Models, state_index: StateIndex
) -> bool:
    """False, with nothing planned, for an optimizer whose state is not in torch's form."""
    own = None if optimizer.flat else optimizer.optimizer.state_dict()
    if own is not None and not _is_in_torchs_form(own, optimizer):
        return False
    subtree = locate_optimizer(plan.checkpoint, start)
    if subtree is not None and (reason := _refusal_of_masters(plan.checkpoint, optimizer, subtree)):
        plan.problems.append(reason)
    elif subtree is not None:
        _OptimizerLoad(plan, optimizer, own, subtree, path, models).schedule(state_index)
    elif own is not None and optimizer.has_own("state_dict", "load_state_dict"):
        return False
    else:
        plan.problems.append(f"The checkpoint has no optimizer state for {called(path)}.")
    return True


def locate_optimizer(checkpoint: Checkpoint, start: Subtree) -> Subtree | None:
    structure = checkpoint.structure
    subtree = start if structure.is_optimizer_state(start.node) else None
    subtree = subtree or locate(checkpoint, start, lambda node: (structure.is_optimizer_state(node),))
    if subtree is None and (flat := locate(checkpoint, start, lambda node: (is_flattened(structure, node),))):
        return Subtree(unflattened(structure, flat.node), flat.path)
    return subtree


def _refusal_of_masters(checkpoint: Checkpoint, optimizer: OptimizerView, subtree: Subtree) -> str | None:
    is_round_robin = isinstance(optimizer.flat, zero.ZeroOptimizer) and optimizer.flat.is_round_robin
    # One that was saved without its model can be held only against the live weights.
    if (
        is_round_robin
        and round_robin.is_unchecked(checkpoint, subtree.node)
        and not recorded_parameters(checkpoint, subtree.node)
    ):
        weights = dict(enumerate(each.detach().view(-1)[:SAMPLED] for each in parameters_of(optimizer)))
        round_robin.reorder(checkpoint, subtree, weights.get)
    entries = checkpoint.structure.entries_under([subtree.node]) if checkpoint.refused else ()
    return next(filter(None, map(checkpoint.refused.get, entries)), None)


def _is_in_torchs_form(own: Any, optimizer: OptimizerView) -> bool:
    try:
        sizes = [len(group["params"]) for group in own["param_groups"]]
        fits = isinstance(own["state"], dict) and sizes == [len(group["params"]) for group in optimizer.param_groups]
    except (TypeError, LookupError):
        return False
    fits = fits and all(type(key) is str for key in own)
    # Live objects within it are loaded in place.
    return fits and not any(each is LIVE for each in leaves_of(picture(own)))


class _OptimizerLoad:
    def __init__(
        self, plan: Plan, optimizer: OptimizerView, own: Any, subtree: Subtree, path: str, models: Models
    ) -> None:
        """`own` is its present state. None for one that is in flat shards."""
        self._plan = plan
        self._checkpoint = plan.checkpoint
        self._structure = plan.checkpoint.structure
        self._optimizer = optimizer
        self._parameters = parameters_of(optimizer)
        self._is_plain = own is None or not optimizer.has_own("state_dict", "load_state_dict")
        """Whether we know what loading does, and so may fill the present state and choose the dtypes."""
        self._own_groups = optimizer.param_groups if own is None else own["param_groups"]
        capture, old = (optimizer.flat or optimizer.optimizer).state_dict, [] if self._is_plain else [own]
        self._handover = Handover(optimizer.optimizer, capture, path or "optimizer", *old)
        nodes = self._structure.by_label(subtree.node)
        states = self._structure.children(nodes.pop("state"))
        self._changes_engine = (zero.MASTERS in nodes) != optimizer.is_zero
        """Between ZeRO and anything else, which differ in precision and in which parameters they list."""
        self._masters = self._structure.by_label(nodes.pop(zero.MASTERS, None))
        nodes.pop(zero.CHECKED, None)
        extras = [node for key, node in nodes.items() if key != "param_groups"]
        rebuilder = rebuilder_for(self._checkpoint, nodes.values(), plan.placement)
        self._rest = {key: rebuilder.build(node, joined(subtree.path, key)) for key, node in nodes.items()}
        self._were_live = dict(rebuilder.were_live)
        check_groups(self._checkpoint, self._rest["param_groups"], subtree.path)
        self._groups: list[dict[str, Any]] = self._rest["param_groups"]
        self._lacks_settings = bool(self._masters) and all(group.keys() == {"params"} for group in self._groups)
        """As in an elastic checkpoint of DeepSpeed."""
        if change := regrouping(self._groups, optimizer.param_groups):
            self._groups = change.applied(self._groups, optimizer.param_groups)
            plan.regroupings.append(change)
        self._keys = [key for group in self._groups for key in group["params"]]
        numbers = set(self._keys)
        self._states: dict[Any, Node] = {}
        self._ownerless: dict[str, Node] = {}
        """State that belongs to no parameter, as dicts of one item."""
        for position, child in enumerate(states):
            if type(child.key) is not list and child.key in numbers:
                self._states[child.key] = child.node
            else:
                self._ownerless[f"state.{child.label}#{position}"] = ["dict", child.key, child.node]
        self._has_other_tensors = bool(self._structure.entries_under([*extras, *self._ownerless.values()]))
        self._path = path or "optimizer"
        self._pairing = Pairing(plan, optimizer, subtree, self._groups, self._path, models)
        self._dtypes = Dtypes(self._pairing)

    def schedule(self, state_index: StateIndex) -> None:
        groups = self._optimizer.param_groups
        if len(groups) != len(self._groups):
            self._pairing.problem(
                f"has {len(self._groups)} parameter groups in the checkpoint and {len(groups)} in the target."
            )
            return
        self._check_type()
        sources = self._pairing.sources(self._fits, self._idle())
        if sources is None:
            return
        nodes = {n: self._states[key] for n, source in sources.items() if (key := self._keys[source]) in self._states}
        self._check_order(sources)
        self._check_shapes(nodes)
        self._schedule_masters(sources)
        # Adagrad makes its state for every parameter at once, frozen or not.
        stepped = {sources[n] for n in nodes if (keys := self._structure.by_label(nodes[n])) and "sum" not in keys}
        plan_trained(self._plan, self._pairing, state_index, sources, stepped)
        state, ownerless = self._schedule_state(nodes)
        is_in_order = len(self._keys) == len(self._parameters) and sources == {n: n for n in range(len(self._keys))}
        self._plan.completions.append(partial(self._complete, state, ownerless, is_in_order))
        self._plan.checks.append(self._handover.check)

    def _schedule_state(self, nodes: Mapping[int, Node]) -> tuple[dict[int, Any], dict[Any, Any]]:
        """Returns each parameter's state, which is there once the plan has been read, and the state of none."""
        structure, view = self._structure, self._optimizer
        parts = {n: structure.by_label(node) for n, node in nodes.items() if self._is_dict_of_names(node)}
        uses = Counter(
            index for each in parts.values() for node in each.values() for index in structure.entries_under([node])
        )

        def is_streamed(position: int, key: str, node: Node) -> bool:
            """A tensor that is tied or viewed is read whole, and so stays that."""
            is_sharded = view.flat is not None or dtensors.is_dtensor(self._parameters[position])
            return tag_of(node) == "tensor" and key != "step" and (is_sharded or uses[node[1]] == 1)

        whole = {n: node for n, node in nodes.items() if n not in parts}
        if whole and view.flat is not None:
            self._pairing.problem(f"has state for {self._pairing.label(min(whole))!r} that is no plain dict.")
        eager = {(n, key): node for n in parts for key, node in parts[n].items() if not is_streamed(n, key, node)}
        wanted = [*whole.values(), *eager.values(), *self._ownerless.values()]
        rebuilder = rebuilder_for(self._checkpoint, wanted, self._plan.placement)
        built = {(n, key): rebuilder.build(node, f"{self._path}.state.{n}.{key}") for (n, key), node in eager.items()}
        state: dict[int, Any] = {
            n: rebuilder.build(whole[n], f"{self._path}.state.{n}") if n in whole else {} for n in nodes
        }
        ownerless = dict(rebuilder.build(node, name).popitem() for name, node in self._ownerless.items())
        self._were_live |= rebuilder.were_live
        is_fused = any(group.get("fused") for group in self._groups)
        receivers = Receivers(
            self._plan,
            view,
            self._dtypes,
            is_plain=self._is_plain,
            changes_engine=self._changes_engine,
            is_fused=is_fused,
        )

        def prepare() -> None:
            for n, each in parts.items():
                for key, node in each.items():
                    is_built = (n, key) in built
                    state[n][key] = (
                        receivers.laid_out(n, key, built[n, key]) if is_built else receivers.streamed(n, key, node[1])
                    )

        self._plan.preparations.append(prepare)
        return state, ownerless

    def _is_dict_of_names(self, node: Node) -> bool:
        children = self._structure.children(node)
        return tag_of(self._structure.resolve(node)) == "dict" and all(type(child.key) is str for child in children)

    def _check_order(self, sources: Mapping[int, int]) -> None:
        """We can move the state that is under a parameter's number, and no other."""
        moved = [position for position, source in sources.items() if position != source]
        if moved and self._has_other_tensors and not self._is_plain:
            self._pairing.refuse_order(moved)

    def _check_shapes(self, nodes: Mapping[int, Node]) -> None:
        view, pairing = self._optimizer, self._pairing
        for position, node in nodes.items():
            parameter, label = self._parameters[position], pairing.label(position)
            # Where the model vouches for the parameter, another library's state may have any shape.
            is_vouched_for = not view.has_torchs_step and bool(pairing.recorded) and pairing.has_name(position)
            for key, shape in () if is_vouched_for else optimizer_fit.misshapen(view, parameter, self._structure, node):
                pairing.problem(
                    f"has a {key} of shape {list(shape)} for {label!r}, whose shape is {list(parameter.shape)}."
                )
            for key, shape in optimizer_fit.indivisible(view, parameter, self._structure, node):
                pairing.problem(
                    f"has a {key} of shape {list(shape)} for {label!r}, which cannot be divided into flat shards."
                )

    def _fits(self, position: int, source: int) -> bool:
        node = self._states.get(self._keys[source])
        return not optimizer_fit.misshapen(self._optimizer, self._parameters[position], self._structure, node)

    def _idle(self) -> tuple[set[int], set[int]]:
        if not self._changes_engine:
            return set(), set()
        stateless = {position for position, key in enumerate(self._keys) if key not in self._states}
        return stateless, {position for position, each in enumerate(self._parameters) if not each.requires_grad}

    def _schedule_masters(self, sources: dict[int, int]) -> None:
        flat, plan = self._optimizer.flat, self._plan
        for position, source in sources.items() if isinstance(flat, zero.ZeroOptimizer) and self._masters else ():
            assert isinstance(flat, zero.ZeroOptimizer)
            node, parameter = self._structure.data(self._masters.get(str(source))), self._parameters[position]
            if tag_of(node) != "tensor" or self._checkpoint.entries[node[1]].shape != parameter.shape:
                self._pairing.problem(f"has no master weights of the shape of {self._pairing.label(position)!r}.")
                continue
            plan.preparations.append(partial(plan.stream, self._checkpoint, node[1], flat.master(position)))
            if (stand_in := plan.stand_ins.get(identity_of(parameter))) is not None:
                stand_in.masters.clear()  # or the 16-bit weights would land on them

    def _check_type(self) -> None:
        if self._lacks_settings:
            self._plan.warn(f"{self._path!r} was saved without its settings, such as lr, and keeps those that it has.")
            return
        lacking, extra = optimizer_fit.odd_settings(
            self._optimizer, self._groups[0], self._own_groups[0], changes_engine=self._changes_engine
        )
        if not lacking and not extra:
            return
        cause = f"was saved from another kind of optimizer than {self._optimizer.name}."
        self._plan.report.missing.extend(f"{self._path}.{key}" for key in lacking)
        self._plan.report.unexpected.extend(f"{self._path}.{key}" for key in extra)
        if lacking and extra:
            self._pairing.problem(cause)
        else:  # as between two libraries' AdamW, which strict=False may let pass
            self._plan.hints.append(f"Likely cause: {self._path!r} {cause}")

    def _complete(self, state: dict[int, Any], ownerless: dict[Any, Any], is_in_order: bool) -> None:
        view = self._optimizer
        # An optimizer's own loader may know its parameters by other keys than their numbers.
        own_keys = [key for group in self._own_groups for key in group["params"]]
        is_in_order = is_in_order and set(map(type, self._keys)) == set(map(type, own_keys))
        keys = range(len(own_keys)) if self._is_plain else self._keys if is_in_order else own_keys
        groups = []
        for saved, own, span in zip(self._groups, view.param_groups, spans(view.param_groups), strict=True):
            # The saved names are in the saved order.
            names = {"param_names": own["param_names"]} if "param_names" in own else {}
            settings = {key: value for key, value in saved.items() if key != "param_names"}
            groups.append(
                (own if self._changes_engine else {}) | settings | names | {"params": [keys[n] for n in span]}
            )
        whole: dict[str, Any] = {"state": {keys[n]: each for n, each in state.items()} | ownerless} | self._rest
        whole["param_groups"] = groups
        is_engines = bool(self._masters) or view.engine is not None or self._is_plain
        counters = whole.pop(zero.COUNTERS, None) if is_engines else None
        if view.flat is not None:
            self._complete_flat(view.flat, whole)
        else:
            self._complete_whole(whole, state)
        if view.engine is not None:
            taken = max((int(each.get("step", 0)) for each in state.values() if isinstance(each, dict)), default=0)
            zero.set_counters(view.engine, counters or zero.counters_after(taken, view.engine))

    def _complete_whole(self, whole: dict[str, Any], state: Mapping[int, Any]) -> None:
        if self._masters:
            whole.pop(zero.LOSS_SCALE, None)
        self._handover.expect(whole, were_live=self._were_live)
        if self._is_plain:
            whole["state"] |= {n: self._dtypes.held_back(n, each) for n, each in state.items()}
        given = {n: copy.copy(each) for n, each in state.items()}  # a loader may take them apart
        with keeping_captured_tensors(self._optimizer.optimizer) if self._is_plain else contextlib.nullcontext():
            self._optimizer.optimizer.load_state_dict(whole)
            self._dtypes.put_back(given, were_held_back=self._is_plain)

    def _complete_flat(self, flat: FlatOptimizer, whole: dict[str, Any]) -> None:
        held = {
            n: {key: each for key, each in state.items() if isinstance(each, Sharded) and each.shards}
            for n, state in whole["state"].items()
            if type(n) is int
        }
        self._handover.expect({"state": held})
        if len(steps := flat.load_state_dict(whole)) > 1:
            warnings.warn(
                f"{self._checkpoint.name}: parameters of {self._path!r} that now share a flat shard had taken "
                f"different numbers of steps, {some_of(sorted(steps))}. They go on from the greatest.",
                stacklevel=2,
            )
        is_alone = self._plan.stand_ins.keys().isdisjoint(map(identity_of, self._parameters))
        if (
            self._masters
            and is_alone
            and isinstance(flat, zero.ZeroOptimizer)
            and any(likeness(*pair) for pair in flat.samples().values())
        ):
            warnings.warn(
                f"{self._checkpoint.name}: the fp32 masters of {self._path!r} are not the model's weights, and will "
                "replace them at the next step. Load the model in the same call, or before the optimizer.",
                stacklevel=2,
            )

"""Planning the load of an optimizer's state."""

import copy
import math
import warnings
from collections import Counter, defaultdict
from collections.abc import Mapping
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from safeckpt.core.comparison import LIVE, leaves_of, picture, same
from safeckpt.core.kinds.torch_values import constant, name_of
from safeckpt.core.sharded import dtensors, zero
from safeckpt.core.sharded.masters import SAMPLED
from safeckpt.core.sharded.optimizers import OptimizerView, bare, parameters_of
from safeckpt.core.sharded.slots import FlatOptimizer
from safeckpt.core.sharded.tensor import Sharded, identity_of
from safeckpt.core.survey import Survey, memory_of
from safeckpt.engine import round_robin
from safeckpt.engine.checkpoint import Checkpoint
from safeckpt.engine.filling.locating import Spot, locate
from safeckpt.engine.filling.pairing import Models, Pairing, spans
from safeckpt.engine.filling.plan import Plan, called
from safeckpt.engine.filling.postcheck import Handover
from safeckpt.engine.filling.saved_optimizers import check_groups, recorded_parameters
from safeckpt.engine.filling.state_dtypes import held_back, is_lossy_cast, put_back
from safeckpt.engine.filling.trained import plan_trained
from safeckpt.engine.reading.materialize import dtype_of, new_tensor, rebuilder_for
from safeckpt.errors import some_of
from safeckpt.format.strides import is_dense, row_major
from safeckpt.format.structure import Child, joined
from safeckpt.format.tree import Node, tag_of

# State that torch's optimizers keep for each element. Other state may have any shape.
_ELEMENTWISE = frozenset(
    {"exp_avg", "exp_avg_sq", "max_exp_avg_sq", "exp_inf", "momentum_buffer", "square_avg", "grad_avg"}
    | {"acc_delta", "sum", "ax", "prev", "step_size"}
)
# Settings that tell torch's optimizers apart. Flags such as `fused` come and go with its versions.
_TELLING = frozenset(
    {"amsgrad", "betas", "momentum", "nesterov", "momentum_decay", "rho", "lr_decay", "centered", "lambd", "etas"}
    | {"beta2_decay", "history_size", "ns_steps"}
)


def plan_optimizer(
    plan: Plan, optimizer: OptimizerView, start: Spot, path: str, models: Models, survey: Survey
) -> bool:
    """False, with nothing planned, for an optimizer whose state is not in torch's form."""
    structure = plan.checkpoint.structure
    own = None if optimizer.flat else optimizer.optimizer.state_dict()
    if own is not None and not _is_in_torchs_form(own, optimizer):
        return False
    spot = start if structure.is_optimizer_state(start.node) else None
    spot = spot or locate(plan.checkpoint, start, lambda node: (structure.is_optimizer_state(node),))
    if spot is not None and (reason := _refusal_of_masters(plan.checkpoint, optimizer, spot)):
        plan.problems.append(reason)
    elif spot is not None:
        _OptimizerFilling(plan, optimizer, own, spot, path, models).schedule(survey)
    elif own is not None and optimizer.has_own("state_dict", "load_state_dict"):
        return False
    else:
        plan.problems.append(f"The checkpoint has no optimizer state for {called(path)}.")
    return True


def _refusal_of_masters(checkpoint: Checkpoint, optimizer: OptimizerView, spot: Spot) -> str | None:
    is_round_robin = isinstance(optimizer.flat, zero.ZeroOptimizer) and optimizer.flat.is_round_robin
    # One that was saved without its model can be held only against the live weights.
    if (
        is_round_robin
        and round_robin.is_unchecked(checkpoint, spot.node)
        and not recorded_parameters(checkpoint, spot.node)
    ):
        weights = dict(enumerate(each.detach().view(-1)[:SAMPLED] for each in parameters_of(optimizer)))
        round_robin.reorder(checkpoint, spot, weights.get)
    refused = checkpoint.refused.keys() & checkpoint.structure.entries_under([spot.node]) if checkpoint.refused else ()
    return next((checkpoint.refused[index] for index in refused), None)


def _is_in_torchs_form(own: Any, optimizer: OptimizerView) -> bool:
    try:
        sizes = [len(group["params"]) for group in own["param_groups"]]
        fits = isinstance(own["state"], dict) and sizes == [len(group["params"]) for group in optimizer.param_groups]
    except (TypeError, LookupError):
        return False
    # Live objects among its settings are loaded in place.
    return fits and not any(each is LIVE for each in leaves_of(picture({**own, "state": None})))


def room_for_state(checkpoint: Checkpoint, saved: Node, own: Mapping[str, Any], optimizers: list[Any]) -> Any:
    """The `state` of an optimizer's state dict, with DTensors for what it lacks before its first step.

    `optimizers` are those of the object that gave the state dict.
    """
    structure, sizes = checkpoint.structure, [len(group["params"]) for group in own.get("param_groups", ())]
    owners = [each for each in optimizers if [len(group["params"]) for group in each.param_groups] == sizes]
    for optimizer in owners if not own.get("state") else ():
        parameters, room = dict(enumerate(parameters_of(optimizer))), defaultdict[Any, dict[str, Tensor]](dict)
        for item in structure.children(saved):
            parameter = parameters.get(item.key) if type(item.key) is int else None
            for child in structure.children(item.node) if dtensors.is_dtensor(parameter) else ():
                layout = structure.layout(child.node)
                if parameter is not None and layout and layout[1] == parameter.shape and child.label != "step":
                    room[item.key][child.label] = dtensors.new_like(parameter, layout[1], constant(layout[0]), None)
        if len(room) == len(structure.children(saved)) or (room and len(owners) == 1):
            return room
    return own.get("state")


class _OptimizerFilling:
    def __init__(self, plan: Plan, optimizer: OptimizerView, own: Any, spot: Spot, path: str, models: Models) -> None:
        """`own` is its present state. None for one that is in flat shards."""
        self._plan = plan
        self._checkpoint = plan.checkpoint
        self._structure = plan.checkpoint.structure
        self._optimizer = optimizer
        self._parameters = parameters_of(optimizer)
        self._is_plain = own is None or not optimizer.has_own("state_dict", "load_state_dict")
        """Whether we know what loading does, and so may fill the present state and choose the dtypes."""
        self._own_groups = optimizer.param_groups if own is None else own["param_groups"]
        self._handover = self._handover_for(own, path or "optimizer")
        nodes = self._structure.by_label(spot.node)
        states = self._structure.children(nodes.pop("state"))
        self._changes_engine = (zero.MASTERS in nodes) != optimizer.is_zero
        """Between ZeRO and anything else, which differ in precision and in which parameters they list."""
        self._masters = self._structure.by_label(nodes.pop(zero.MASTERS, None))
        nodes.pop(zero.CHECKED, None)
        extras = [node for key, node in nodes.items() if key != "param_groups"]
        rebuilder = rebuilder_for(self._checkpoint, nodes.values(), plan.placement)
        self._rest = {key: rebuilder.build(node, joined(spot.path, key)) for key, node in nodes.items()}
        self._were_live = dict(rebuilder.were_live)
        check_groups(self._checkpoint, self._rest["param_groups"], spot.path)
        self._groups: list[dict[str, Any]] = self._rest["param_groups"]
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
        self._pairing = Pairing(plan, optimizer, spot, self._groups, self._path, models)

    def _handover_for(self, own: Any, path: str) -> Handover:
        optimizer, flat = self._optimizer.optimizer, self._optimizer.flat
        if flat is not None:
            return Handover(optimizer, flat.state_dict, path)
        return Handover(optimizer, optimizer.state_dict, path, *([] if self._is_plain else [own]))

    def schedule(self, survey: Survey) -> None:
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
        self._check_order(sources)
        self._check_shapes(sources)
        self._schedule_masters(sources)
        nodes = {
            n: self._states[self._keys[source]] for n, source in sources.items() if self._keys[source] in self._states
        }
        plan_trained(
            self._plan, self._pairing, survey, sources, {sources[n] for n in nodes if self._has_stepped(nodes[n])}
        )
        streamed, eager = self._divided(nodes)
        rebuilder = rebuilder_for(self._checkpoint, [*eager.values(), *self._ownerless.values()], self._plan.placement)
        built = {name: rebuilder.build(node, joined(self._path, name[0])) for name, node in eager.items()}
        ownerless = dict(rebuilder.build(node, name).popitem() for name, node in self._ownerless.items())
        self._were_live |= rebuilder.were_live
        state: dict[int, Any] = {}

        def prepare() -> None:
            for position, node in nodes.items():
                state[position] = (
                    built[f"state.{position}", None]
                    if (f"state.{position}", None) in built
                    else {
                        child.key: self._receiver(position, child.key, streamed[position, child.key])
                        if (position, child.key) in streamed
                        else self._laid_out(position, child.key, built[f"state.{position}", child.key])
                        for child in self._structure.children(node)
                    }
                )

        is_in_order = len(self._keys) == len(self._parameters) and sources == {n: n for n in range(len(self._keys))}
        self._plan.preparations.append(prepare)
        self._plan.completions.append(partial(self._complete, state, ownerless, is_in_order))
        self._plan.checks.append(self._handover.check)

    def _divided(
        self, nodes: Mapping[int, Node]
    ) -> tuple[dict[tuple[int, str], int], dict[tuple[str, str | None], Node]]:
        """The entries to stream, and the nodes to read whole. A tensor that is tied or viewed stays so that way."""
        children = {position: self._structure.children(node) for position, node in nodes.items()}
        uses = Counter(
            index
            for each in children.values()
            for child in each
            for index in self._structure.entries_under([child.node])
        )
        streamed: dict[tuple[int, str], int] = {}
        eager: dict[tuple[str, str | None], Node] = {}
        for position, node in nodes.items():
            if tag_of(self._structure.resolve(node)) != "dict" or any(
                type(c.key) is not str for c in children[position]
            ):
                eager[f"state.{position}", None] = node
                if self._optimizer.flat:
                    self._pairing.problem(f"has state for {self._pairing.label(position)!r} that is no plain dict.")
                continue
            for child in children[position]:
                self._check_divisible(position, child)
                data, parameter = self._structure.resolve(child.node), self._parameters[position]
                is_sharded = self._optimizer.flat is not None or dtensors.is_dtensor(parameter)
                if tag_of(data) == "tensor" and child.key != "step" and (uses[data[1]] == 1 or is_sharded):
                    streamed[position, child.key] = data[1]
                else:
                    eager[f"state.{position}", child.key] = child.node
        return streamed, eager

    def _has_stepped(self, state: Node) -> bool:
        """Adagrad makes its state for every parameter at once, frozen or not."""
        return bool(self._structure.children(state)) and "sum" not in self._structure.by_label(state)

    def _check_order(self, sources: Mapping[int, int]) -> None:
        """We can move the state that is under a parameter's number, and no other."""
        moved = [position for position, source in sources.items() if position != source]
        if moved and self._has_other_tensors and not self._is_plain:
            self._pairing.refuse_order(moved)

    def _check_shapes(self, sources: Mapping[int, int]) -> None:
        for position, source in sources.items():
            # Where the model vouches for the parameter, another library's state may have any shape.
            if self._optimizer.has_torchs_step or not (self._pairing.recorded and self._pairing.has_name(position)):
                for key, shape in self._misshapen(position, source):
                    self._pairing.problem(
                        f"has a {key} of shape {list(shape)} for {self._pairing.label(position)!r}, whose shape is "
                        f"{list(self._parameters[position].shape)}."
                    )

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

    def _check_divisible(self, position: int, child: Child) -> None:
        if self._optimizer.flat is None:
            return
        layout, shape = self._structure.layout(child.node), self._parameters[position].shape
        if self._optimizer.flat.cuts_parameters and layout and layout[1] != shape and math.prod(layout[1]) != 1:
            self._pairing.problem(
                f"has a {child.label} of shape {list(layout[1])} for {self._pairing.label(position)!r}, which cannot "
                "be divided into flat shards."
            )

    def _check_type(self) -> None:
        """torch would take another optimizer's settings without a word."""
        saved, own = self._groups[0], self._own_groups[0]
        lacking, foreign = (sorted(_TELLING.intersection(a).difference(b)) for a, b in ((own, saved), (saved, own)))
        if self._changes_engine and not saved.get("amsgrad") and not own.get("amsgrad"):  # DeepSpeed's Adam lacks it
            lacking, foreign = ([key for key in keys if key != "amsgrad"] for keys in (lacking, foreign))
        if not lacking and not self._optimizer.has_torchs_step:  # its steps, or a scheduler, may add settings
            foreign = []
        decay = "decoupled_weight_decay"
        if saved.get("weight_decay") and decay in saved and decay in own and saved[decay] != own[decay]:
            foreign.append(f"{decay}={saved[decay]}")
        if not lacking and not foreign:
            return
        cause = f"was saved from another kind of optimizer than {self._optimizer.name}."
        self._plan.report.missing.extend(f"{self._path}.{key}" for key in lacking)
        self._plan.report.unexpected.extend(f"{self._path}.{key}" for key in foreign)
        if lacking and foreign:
            self._pairing.problem(cause)
        else:  # as between two libraries' AdamW, which strict=False may let pass
            self._plan.hints.append(f"Likely cause: {self._path!r} {cause}")

    def _misshapen(self, position: int, source: int) -> list[tuple[str, tuple[int, ...]]]:
        """The saved state of parameter `source` that the parameter at `position` cannot have."""
        parameter, children = self._parameters[position], self._structure.children(self._states.get(self._keys[source]))
        if nn.parameter.is_lazy(parameter):
            return []
        layouts = {child.label: self._structure.layout(child.node) for child in children if child.label in _ELEMENTWISE}
        odd = [(key, layout[1]) for key, layout in layouts.items() if layout and layout[1] != parameter.shape]
        if not odd or self._optimizer.has_torchs_step:
            return odd
        # Others use these names for projected, factored and flattened state too.
        is_like_torchs = len(odd) == len([child for child in children if child.label != "step"])
        return [each for each in odd if is_like_torchs and math.prod(each[1]) not in (1, parameter.numel())]

    def _fits(self, position: int, source: int) -> bool:
        return not any(self._misshapen(position, source))

    def _follows_parameter(self, position: int, dtype: torch.dtype, *, is_elementwise: bool) -> bool:
        """Whether state of this dtype is to take its parameter's, as after a change of the model's precision."""
        parameter = self._parameters[position]
        if dtype == parameter.dtype or not dtype.is_floating_point or not parameter.is_floating_point():
            return False
        saved = self._pairing.saved_dtype(position)
        return is_elementwise and (self._optimizer.has_torchs_step if saved is None else saved == name_of(dtype))

    def _receiver(self, position: int, key: str, index: int) -> Tensor:
        """The tensor into which an entry is streamed. For a plain optimizer, the present one if that fits."""
        parameter, entry = self._parameters[position], self._checkpoint.entries[index]
        dtype, is_lazy = dtype_of(self._checkpoint, entry), nn.parameter.is_lazy(parameter)
        alike = not is_lazy and entry.shape == parameter.shape
        if self._changes_engine and dtype.is_floating_point and alike:
            dtype = self._optimizer.stepped(position).dtype
        elif (
            self._is_plain
            and not self._optimizer.is_zero
            and self._follows_parameter(position, dtype, is_elementwise=bool(entry.shape) or key in _ELEMENTWISE)
        ):
            dtype = parameter.dtype
        if (sharded := self._sharded_receiver(position, key, entry.shape, dtype)) is not None:
            self._plan.stream(self._checkpoint, index, sharded)
            return sharded
        strides = entry.strides or row_major(entry.shape)
        # A fused step walks a parameter and its state side by side. Other code may count on the state's own layout.
        if (
            alike
            and self._is_walked_in_step
            and parameter.layout is torch.strided
            and is_dense(entry.shape, parameter.stride())
        ):
            strides = parameter.stride()
        device = parameter.device if self._is_plain else self._plan.placement.device(entry.device)
        tensor = self._present(position, key) if self._is_plain else None
        traits = (entry.shape, strides, dtype, device)
        reusable = type(tensor) is Tensor and tensor.layout is torch.strided
        if (
            not reusable
            or (tensor.shape, tensor.stride(), tensor.dtype, tensor.device) != traits
            or self._users[tensor.untyped_storage().data_ptr()] > 1
        ):
            tensor = new_tensor(*traits)
        self._plan.stream(self._checkpoint, index, tensor)
        receiver: Tensor = tensor
        return receiver

    @cached_property
    def _is_walked_in_step(self) -> bool:
        is_fused = "fused" in self._optimizer.name.lower() or any(group.get("fused") for group in self._groups)
        return is_fused or self._optimizer.has_torchs_step

    @cached_property
    def _users(self) -> Counter[int]:
        """By storage. State that shares its memory with other state, or with a parameter, cannot be written over."""
        states = [each for each in self._optimizer.optimizer.state.values() if isinstance(each, dict)]
        held = [*self._parameters, *(value for state in states for value in state.values())]
        return Counter(
            each.untyped_storage().data_ptr() for each in held if memory_of(each) and not dtensors.is_distributed(each)
        )

    def _present(self, position: int, key: str) -> Any:
        if self._optimizer.flat is not None:  # whose state is never that of one parameter
            return None
        state = getattr(bare(self._optimizer.optimizer), "state", {}).get(self._parameters[position])
        return state.get(key) if isinstance(state, dict) else None

    def _sharded_receiver(self, position: int, key: Any, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor | None:
        """None for state that every rank holds as a plain tensor."""
        parameter, flat, present = self._parameters[position], self._optimizer.flat, self._present(position, key)
        if key == "step" or (not shape and key not in _ELEMENTWISE and not dtensors.is_dtensor(present)):
            return None
        if flat is not None:
            return flat.receiver(position, key, shape, dtype)
        return dtensors.new_like(parameter, shape, dtype, present) if dtensors.is_dtensor(parameter) else None

    def _laid_out(self, position: int, key: Any, value: Any) -> Any:
        """For state that could not be streamed, and has been read whole."""
        if type(value) is not Tensor:
            return value
        if (sharded := self._sharded_receiver(position, key, tuple(value.shape), value.dtype)) is None:
            return value
        dtensors.stand_in(sharded).copy_(value)
        return sharded

    def _complete(self, state: dict[int, Any], ownerless: dict[Any, Any], is_in_order: bool) -> None:
        view = self._optimizer
        # An optimizer's own loader may know its parameters by other keys than their numbers.
        own_keys = [key for group in self._own_groups for key in group["params"]]
        keys = range(len(own_keys)) if self._is_plain else self._keys if is_in_order else own_keys
        groups = []
        for saved, own, span in zip(self._groups, view.param_groups, spans(view.param_groups), strict=True):
            # The saved names are in the saved order.
            names = {"param_names": own["param_names"]} if "param_names" in own else {}
            settings = {key: value for key, value in saved.items() if key != "param_names"}
            groups.append(
                (own if self._changes_engine else {}) | settings | names | {"params": [keys[n] for n in span]}
            )
        whole = (
            {"state": {keys[n]: each for n, each in state.items()} | ownerless} | self._rest | {"param_groups": groups}
        )
        counters = (
            whole.pop(zero.COUNTERS, None) if self._masters or view.engine is not None or self._is_plain else None
        )
        if view.flat is not None:
            self._complete_flat(view.flat, whole)
        else:
            whole.pop(zero.LOSS_SCALE if self._masters else None, None)
            self._complete_whole(whole, state)
        if view.engine is not None:
            taken = max((int(each.get("step", 0)) for each in state.values() if isinstance(each, dict)), default=0)
            zero.set_counters(view.engine, counters or zero.counters_after(taken, view.engine))

    def _complete_whole(self, whole: dict[str, Any], state: Mapping[int, Any]) -> None:
        optimizer = self._optimizer.optimizer
        self._handover.expect(whole, were_live=self._were_live)
        if self._is_plain:
            whole["state"] |= {n: held_back(each, partial(self._is_held_back, n)) for n, each in state.items()}
        given = {n: copy.copy(each) for n, each in state.items()}  # a loader may take them apart
        optimizer.load_state_dict(whole)
        is_verbatim = not self._optimizer.has_own("state_dict")
        loaded = getattr(bare(optimizer), "state", {})
        for position, parameter in enumerate(self._parameters):
            if position in given and parameter in loaded:
                wanted = partial(self._keeps_dtype, position, is_verbatim)
                loaded[parameter] = put_back(loaded[parameter], given[position], wanted)

    def _is_held_back(self, position: int, value: Tensor) -> bool:
        if value.dtype == self._parameters[position].dtype:
            return False
        return not self._follows_parameter(position, value.dtype, is_elementwise=bool(value.dim()))

    def _keeps_dtype(self, position: int, is_verbatim: bool, given: Tensor, loaded: Tensor) -> bool:
        """`is_verbatim` says that the optimizer itself had the dtypes that were saved."""
        if self._is_plain and loaded.numel() < given.numel():  # it was held back
            return True
        if self._follows_parameter(position, given.dtype, is_elementwise=bool(given.dim())):
            return False
        return same(picture(given), picture(loaded)) if is_verbatim else is_lossy_cast(given, loaded)

    def _complete_flat(self, flat: FlatOptimizer, whole: dict[str, Any]) -> None:
        held = {
            n: {key: each for key, each in state.items() if isinstance(each, Sharded) and each.pieces}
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
        if self._masters and is_alone and isinstance(flat, zero.ZeroOptimizer) and any(flat.likenesses().values()):
            warnings.warn(
                f"{self._checkpoint.name}: the fp32 masters of {self._path!r} are not the model's weights, and will "
                "replace them at the next step. Load the model in the same call, or before the optimizer.",
                stacklevel=2,
            )

"""Shadow modules: unwrapped copies of sharded and offloaded models, with stand-ins for the absent parameters."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, TypeAlias

from torch import Tensor, nn

from safeckpt.core import internals
from safeckpt.core.internals import offloading
from safeckpt.core.kinds.base import Refusal, saving_at
from safeckpt.core.parallel import dtensors, fsdp1, placeholders, zero
from safeckpt.core.parallel.wrappers import innermost, unwrap
from safeckpt.core.tensors.sharded import Sharded

_Given: TypeAlias = Mapping[nn.Module, Mapping[str, Tensor | None]]
"""The tensors that a shadow is to have, by module and name."""


class StandIns(dict[Hashable, Sharded]):
    """For the sharded parameters of one load's target, by identity."""

    def __init__(self) -> None:
        self.buffers = zero.FlatBuffers()


def _tensors_in(module: nn.Module) -> Iterator[Tensor]:
    return (tensor for inner in module.modules() for tensor in internals.own_tensors(inner).values())


def _may_be_sharded() -> bool:
    """Spares every other process a walk through its model."""
    return any(internals.imported(*cls) for cls in (internals.DTENSOR, internals.FSDP, internals.DEEPSPEED_ENGINE))


def is_sharded(module: nn.Module, *, gathered_counts: bool = True) -> bool:
    """Whether this rank lacks some of its weights. Unless `gathered_counts`, ZeRO-3's are taken as they are now."""
    if not _may_be_sharded():
        return False
    return any(map(fsdp1.is_wrapper, module.modules())) or any(
        dtensors.is_distributed(tensor)
        or (internals.is_zero3_parameter(tensor) and (gathered_counts or not zero.is_gathered(tensor)))
        for tensor in _tensors_in(module)
    )


def is_sharded_target(module: nn.Module) -> bool:
    """Whether a load must reach every rank. Under ZeRO, each has its own part of the master weights."""
    return is_sharded(module) or (
        _may_be_sharded() and any(zero.is_managed(each) or _is_unplaced(each) for each in module.parameters())
    )


def engines_in(module: nn.Module) -> list[Any]:
    return list(filter(zero.is_engine, module.modules())) if internals.imported(*internals.DEEPSPEED_ENGINE) else []


def drop_engines_gradients(module: nn.Module) -> None:
    for inner in module.modules() if _may_be_sharded() else ():
        if zero.is_engine(inner):
            zero.drop_gradients(inner)
        elif internals.is_instance(inner, *internals.FSDP2):
            internals.drop_unreduced_gradients(inner)


def for_saving(module: nn.Module, *, gathered_counts: bool = True) -> nn.Module:
    """The module itself, unless it `is_sharded` or offloaded. DTensors stay, so that hooks can compute with them."""
    for engine in engines_in(module):
        zero.check_engine(engine)
    if not is_sharded(module, gathered_counts=gathered_counts):
        return _onloaded(module)
    _reshard(module)
    return _shadow(
        module,
        _flattened(fsdp1.units_in([module])),
        lambda each: zero.partitioned(each) if internals.is_zero3_parameter(each) else each,
    )


def plain_model(module: nn.Module, path: str = "") -> nn.Module:
    """Unwrapped, and with every parameter under its own name and in its whole shape."""
    with saving_at(path):
        return unwrap(for_saving(module))


def for_loading(module: nn.Module, stand_ins: StandIns) -> nn.Module:
    """An unwrapped module through which a load reaches all that this rank holds. It adds to `stand_ins`."""
    engines = engines_in(module)
    for engine in engines:
        zero.check_engine(engine)
        zero.check_masters_are_known(engine)
        stand_ins.buffers.add(engine.optimizer)
    if not is_sharded_target(module):
        return unwrap(_onloaded(module))
    _reshard(module)
    zero.finish_prefetching(module.parameters(), next(iter(engines), None))
    units = fsdp1.units_in([module])
    for unit in units:
        unit.include_gathered()

    return _shadow(module, _flattened(units), lambda tensor: tensor_for_loading(tensor, stand_ins))


def tensor_for_loading(tensor: Tensor, stand_ins: StandIns) -> Tensor:
    """The tensor itself, or its stand-in."""
    if id(tensor) in stand_ins:
        return stand_ins[id(tensor)]
    if zero.is_managed(tensor):
        stand_ins[id(tensor)] = zero.as_target(tensor, stand_ins.buffers)
    elif dtensors.is_distributed(tensor):
        stand_ins[id(tensor)] = dtensors.stand_in(tensor)
        if isinstance(tensor, nn.Parameter):
            stand_ins[id(tensor)].as_parameter(tensor.requires_grad)
    elif _is_unplaced(tensor):
        placeholders.check_whole(tensor)
    return stand_ins.get(id(tensor), tensor)


def _is_unplaced(tensor: Tensor) -> bool:
    """Whether it is one rank's part of a weight, and does not say which."""
    return internals.is_fsdp_piece(tensor) or internals.is_localized_dtensor(tensor)


def _reshard(module: nn.Module) -> None:
    """After a forward pass, FSDP2 may have gathered parameters in the place of its own."""
    for inner in module.modules():
        if internals.is_instance(inner, *internals.FSDP2):
            resharding: Any = inner
            resharding.reshard()


def _onloaded(module: nn.Module) -> nn.Module:
    """With the weights that Accelerate has offloaded in the place of their meta tensors."""
    stored = offloading.stored_tensors(module)
    return _shadow(module, stored, lambda tensor: tensor) if stored else module


def _flattened(units: list[fsdp1.Unit]) -> _Given:
    given: dict[nn.Module, dict[str, Tensor | None]] = defaultdict(dict)
    for unit in units:
        for owner, name, stand_in in unit.names():
            given[owner][name] = stand_in
        for name, tensor in internals.own_tensors(owner := innermost(unit.wrapper)).items():
            if tensor is unit.flat:
                given[owner][name] = None
    return given


def _shadow(root: nn.Module, given: _Given, replace: Callable[[Tensor], Tensor]) -> nn.Module:
    shadows: dict[nn.Module, nn.Module] = {}

    def shadow_of(module: nn.Module, prefix: str) -> nn.Module:
        module = innermost(module)
        if module not in shadows:
            tensors: dict[str, Tensor | None] = {}
            for name, tensor in internals.own_tensors(module).items():
                try:
                    tensors[name] = None if name in given.get(module, ()) else replace(tensor)
                except Refusal as refusal:
                    raise Refusal(f"its {prefix + name!r} is out of reach: {refusal}") from None
            children = {
                name: child if child is None else shadow_of(child, f"{prefix}{name}.")
                for name, child in internals.children(module).items()
            }
            shadows[module] = internals.without_sharding(module, children, tensors | dict(given.get(module, {})))
        return shadows[module]

    return shadow_of(root, "")

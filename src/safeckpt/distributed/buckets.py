"""DDP's gradient buckets, whose layout decides the order in which three or more ranks' gradients are added.

DDP lays them out anew after its first step. Left alone, the first step after a resume would be rounded
differently from the same step of an unbroken run.
"""

import gc
import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from safeckpt.core.internals import groups
from safeckpt.core.parallel.wrappers import unwrap
from safeckpt.core.tensors.devices import rank_and_count
from safeckpt.format.structure import joined
from safeckpt.runtime.log import logger

_wrappers: "weakref.WeakKeyDictionary[nn.Module, weakref.ref[nn.Module]]" = weakref.WeakKeyDictionary()
_known: "weakref.WeakKeyDictionary[nn.Module, list[str]]" = weakref.WeakKeyDictionary()


def wrapper_of(module: nn.Module) -> nn.Module:
    """The DDP around a module, for a framework that keeps only the module. Else the module itself."""
    if rank_and_count()[1] > 2 and module not in _wrappers:
        found = (each for each in gc.get_objects() if issubclass(type(each), DistributedDataParallel))
        _wrappers[module] = weakref.ref(next((ddp for ddp in found if ddp.module is module), module))
    wrapper = _wrappers[module]() if module in _wrappers else None
    return module if wrapper is None else wrapper


def _affected(modules: Iterable[tuple[str, nn.Module]]) -> Iterator[tuple[str, Any]]:
    wrappers = defaultdict[str, list[Any]](list)
    for path, model in modules:  # a pipeline's stages have one path
        wrappers[path] += [inner for inner in model.modules() if isinstance(inner, DistributedDataParallel)]
    for path, found in wrappers.items():
        for number, ddp in enumerate(found):
            if ddp.process_group.size() > 2 and (ddp.static_graph or not ddp.find_unused_parameters):
                yield joined(path, str(number)), ddp


def bucket_orders(modules: Iterable[tuple[str, nn.Module]]) -> dict[str, list[str]]:
    """For each DDP module that has laid out its buckets, the names of its parameters in their order. Collective."""
    orders = {}
    for key, ddp in _affected(modules):
        if ddp not in _known and (order := groups.ddp_bucket_order(ddp)) is not None:
            names: dict[Any, str] = {parameter: name for name, parameter in unwrap(ddp).named_parameters()}
            _known[ddp] = [names[parameter] for parameter in order]
        if ddp in _known:
            orders[key] = _known[ddp]
    return orders


def restore_buckets(modules: Iterable[tuple[str, nn.Module]], orders: Mapping[str, list[str]]) -> None:
    """Collective, and leaves gradients behind."""
    for key, ddp in _affected(modules):
        parameters = dict(unwrap(ddp).named_parameters())
        if key not in orders or not parameters.keys() >= set(orders[key]):
            continue
        if groups.ddp_can_be_primed(ddp):
            groups.prime_ddp(ddp, [parameters[name] for name in orders[key]])
        else:
            logger.warning(
                "With static_graph, sparse gradients or a stateful hook, DDP's first step after a resume adds "
                "gradients in another order. The run will differ from an unbroken one by rounding."
            )

"""Keeping a resumed pipeline's first step like any other step."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from safeckpt.core import internals
from safeckpt.core.internals import pipelining
from safeckpt.core.rng import GlobalRandomState


def undo_shape_inference(stage: Any) -> None:
    """A resumed run infers its shapes again, with a forward pass that an unbroken run does not make at that step."""
    pipelining.around_shape_inference(stage, partial(_leaving_no_trace, stage.submod))


@contextmanager
def _leaving_no_trace(model: nn.Module) -> Iterator[None]:
    random = GlobalRandomState()
    drawn = random.state_dict()
    buffers = [
        (module, name, buffer.detach().to("cpu", copy=True))
        for module in model.modules()
        for name, buffer in internals.persistent_buffers(module).items()
    ]
    keepers = [each for each in model.modules() if type(each).get_extra_state is not nn.Module.get_extra_state]
    extras = [copy.deepcopy(each.get_extra_state()) for each in keepers]
    if isinstance(model, DistributedDataParallel):
        # As between a schedule's steps. Else DDP would broadcast its buffers, and reduce the first microbatch too.
        model.require_forward_param_sync = False
        with model.no_sync():
            yield
    else:
        yield
    for module, name, values in buffers:
        # Through `data`, which autograd does not count: the backward pass that infers the gradients' shapes is to come.
        getattr(module, name).data.copy_(values)
    for module, extra in zip(keepers, extras, strict=True):
        module.set_extra_state(extra)
    random.load_state_dict(drawn)

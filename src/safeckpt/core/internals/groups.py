"""Private names of torch's process groups and of DDP."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def default_store() -> Any:
    """The key-value store through which the ranks found each other."""
    return torch.distributed.distributed_c10d._get_default_store()


def ddp_can_be_primed(ddp: Any) -> bool:
    """False where a pass of ours would be miscounted: by a static graph or a hook with a state, for example."""
    hooks_have_state = any(state is not None and state is not ddp.process_group for _, state in ddp._comm_hooks)
    has_sparse_gradients = any(ddp._build_params_for_reducer()[1])
    return not (ddp.static_graph or hooks_have_state or ddp._delay_all_reduce_params or has_sparse_gradients)


def ddp_bucket_order(ddp: Any) -> list[Tensor] | None:
    """The parameters as DDP will bucket them from the next step on. None for its first layout. Collective."""
    if not ddp._has_rebuilt_buckets and not ddp.static_graph and ddp.reducer._rebuild_buckets():
        ddp._has_rebuilt_buckets = True  # as the next forward pass would have done
    if not ddp._has_rebuilt_buckets:
        return None
    if logged := ddp._get_ddp_logging_data().get("rebuilt_per_bucket_param_indices"):
        parameters = ddp._build_params_for_reducer()[0]
        return [parameters[int(index)] for index in logged.replace(",", " ").split()]
    # The log lags by a step. This way allocates a copy of the gradients.
    return [parameter for bucket in ddp.reducer._get_zeros_like_grad_buckets() for parameter in bucket.parameters()]


def prime_ddp(ddp: Any, order: Sequence[Tensor]) -> None:
    """Have DDP lay out its buckets as after a backward pass that reached the parameters in `order`. Collective."""
    if ddp._has_rebuilt_buckets or set(order) != set(ddp._build_params_for_reducer()[0]):
        return
    if not ddp.reducer._rebuild_buckets():
        ddp.reducer.prepare_for_forward()
        ddp.reducer.prepare_for_backward([])
        for parameter in order:
            parameter.backward(torch.zeros_like(parameter))
        ddp.reducer._rebuild_buckets()
    ddp._has_rebuilt_buckets = True

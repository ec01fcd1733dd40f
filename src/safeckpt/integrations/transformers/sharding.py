"""What a Trainer does in other ways under DeepSpeed and FSDP."""

import contextlib
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any

import transformers.trainer

from safeckpt.core.capture import state_of
from safeckpt.core.parallel.modules import is_sharded
from safeckpt.distributed.gathering import whole_state
from safeckpt.distributed.rank_groups import index_if_distributed, joined_ranks, on_each

LOADER = "deepspeed_load_checkpoint"
ALL_RANKS_SAVE = tuple(map(int, transformers.__version__.split(".")[:2])) >= (5, 23)
"""Whether the Trainer calls `_save` on every rank. If not, a subclass's own writes wherever it is called."""
HAS_OWN_SET_UP = hasattr(transformers.Trainer, "_prepare_for_training")


def has_sharded_weights(trainer: Any) -> bool:
    return is_sharded(trainer.model, gathered_counts=False)


def has_engine(trainer: Any) -> bool:
    """Whether the Trainer's own `save_model` would gather the weights, or write none."""
    return bool(trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled or has_sharded_weights(trainer))


def loads_late(trainer: Any) -> bool:
    """Whether the weights are loaded only once the engine is set up."""
    return bool(trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled)


@contextlib.contextmanager
def keeping(accelerator: Any, prepared: object) -> Iterator[None]:
    """The Trainer's loop begins with a call that would destroy an engine which is `prepared` already."""
    if prepared is not None:
        accelerator.free_memory = lambda: vars(accelerator).pop("free_memory")
    try:
        yield
    finally:
        vars(accelerator).pop("free_memory", None) if prepared is not None else None


def weights_on_first_rank(trainer: Any, timeout: timedelta) -> dict[str, Any]:
    """For code that needs them all in memory. Empty on the other ranks."""
    call = "save_model() of sharded weights"
    with joined_ranks(True, timeout, call) as ranks:
        state = on_each(ranks, call, lambda: state_of(trainer.model))
        return whole_state(state, index_if_distributed(trainer.model), ranks, call, everywhere=False)


@contextlib.contextmanager
def deepspeed_loading_through(trainer: Any, load: Callable[[str], None]) -> Iterator[None]:
    """Under DeepSpeed, the Trainer resumes through a function of its module, which no subclass can override."""
    if not trainer.is_deepspeed_enabled:
        yield
        return
    stock = getattr(transformers.trainer, LOADER)

    def ours(engine: Any, path: str, *args: Any, **kwargs: Any) -> Any:
        return load(path) if engine is trainer.model_wrapped else stock(engine, path, *args, **kwargs)

    setattr(transformers.trainer, LOADER, ours)
    try:
        yield
    finally:
        setattr(transformers.trainer, LOADER, stock)

"""What is relied on in the loaders that Accelerate prepares. Each function takes a plain DataLoader too."""

from collections.abc import Callable, Iterator
from typing import Any

from safeckpt.core import internals


def set_class(loader: Any, cls: type) -> None:
    """A prepared loader has a `__class__` of its own making."""
    vars(object)["__class__"].__set__(loader, cls)


def loader_within(loader: Any) -> Any:
    return vars(loader).get("base_dataloader", loader)


def epoch_of(loader: Any) -> int | None:
    epoch: int | None = vars(loader).get("iteration")
    return epoch


def is_at_last_batch(loader: Any) -> bool:
    return bool(vars(loader).get("end_of_dataloader"))


def is_finished(own_state: Any) -> bool:
    return bool(own_state.get("_iterator_finished"))


def fetches_alone(loader: Any) -> bool:
    """False where rank 0 fetches for all, and hands the batches out."""
    return not internals.is_instance(loader, "accelerate.data_loader", "DataLoaderDispatcher")


def seedable_sampler(loader: Any) -> Any:
    """The sampler, if it is one that seeds itself from `initial_seed` and the epoch."""
    sampler = loader.get_sampler() if hasattr(type(loader), "get_sampler") else None
    return sampler if internals.is_instance(sampler, "accelerate.data_loader", "SeedableRandomSampler") else None


def iterate_over(cls: Any, loader: Any, fetch: Callable[[], Iterator[Any]]) -> Iterator[Any]:
    """`cls.__iter__(loader)`, drawing on `fetch()` in place of the loader within."""
    batches, within = cls.__iter__(loader), vars(loader_within(loader))
    within["__iter__"] = fetch  # which it looks up on the instance, at its first batch
    try:
        first = [next(batches)]
    except StopIteration:
        return
    finally:
        del within["__iter__"]
    yield first.pop()
    yield from batches

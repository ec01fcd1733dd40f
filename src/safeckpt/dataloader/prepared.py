"""What is relied on in the loaders that Accelerate prepares. Each function takes a plain DataLoader too."""

from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import IterableDataset

from safeckpt.core import internals


def set_class(loader: Any, cls: type) -> None:
    """A prepared loader has a `__class__` of its own making."""
    vars(object)["__class__"].__set__(loader, cls)


def reduced_as(cls: type, loader: Any, protocol: int) -> Any:
    """For pickle and copy: the loader as it would be if it were still a `cls`."""
    plain: Any = object.__new__(cls)
    vars(plain).update(vars(loader))
    function, arguments, *rest = plain.__reduce_ex__(protocol)
    # pickle would compare the class that `copyreg.__newobj__` is given with the loader's present one.
    return (
        (_new, arguments, *rest) if getattr(function, "__name__", "") == "__newobj__" else (function, arguments, *rest)
    )


def _new(cls: type) -> Any:
    return object.__new__(cls)


def skipped_by(copy: Any, loader: Any) -> int | None:
    """If `skip_first_batches` has made `copy` of `loader`, how many batches it skips."""
    if copy.dataset is not loader.dataset or copy.collate_fn is not loader.collate_fn:
        return None
    for sampler in (copy.batch_sampler, copy.sampler):
        if internals.is_instance(sampler, "accelerate.data_loader", "SkipBatchSampler"):
            is_its = any(sampler.batch_sampler is each for each in (loader.batch_sampler, loader.sampler))
            return int(sampler.skip_batches) if is_its else None
    return (
        int(copy.skip_batches)
        if isinstance(copy.dataset, IterableDataset) and copy.batch_size == loader.batch_size
        else None
    )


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

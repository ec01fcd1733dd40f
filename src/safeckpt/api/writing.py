"""What the calls that save have in common: one process writes, and where the state is partitioned all take part."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import Any, TypeAlias

from safeckpt.core.flat import Flat
from safeckpt.core.parallel.optimizers import flat_shards_among
from safeckpt.core.state_index import StateIndex
from safeckpt.core.tensors.devices import rank_and_count
from safeckpt.distributed.gathering import Gathering
from safeckpt.distributed.pipeline.joining import complete_view
from safeckpt.distributed.rank_groups import index_if_distributed, joined_ranks, on_each
from safeckpt.distributed.ranks import Ranks
from safeckpt.errors import CheckpointError, UnsupportedValueError, some_of
from safeckpt.runtime.progress import shown
from safeckpt.storage.locations import PathOrFile, path_of
from safeckpt.tensorio.write import background

Prepared: TypeAlias = tuple[list[Flat], Callable[[list[Flat]], None]]
"""A flattened state, and what writes it or a copy of it."""


@dataclass
class Job:
    flats: list[Flat]
    write: Callable[[list[Flat]], None]
    ranks: Ranks
    held: ExitStack
    """Whoever writes after the block has ended takes this over."""


@contextmanager
def job_for(
    obj: Any, f: PathOrFile, timeout: float | timedelta, prepare: Callable[[StateIndex, Ranks], Prepared]
) -> Iterator[Job]:
    """Every refusal comes before the first write."""
    state_index, call = index_if_distributed(obj), "the save of sharded state"
    with ExitStack() as held:
        is_collective = state_index.is_partitioned()
        ranks = held.enter_context(joined_ranks(is_collective, timeout, call))
        if is_collective:
            _check_one_place(f, ranks, call)
            complete_view(state_index, ranks, call)
        flats, write = on_each(ranks, call, partial(prepare, state_index, ranks))
        if not is_collective and any(flat.sharded for flat in flats):  # deep within, or in an object's own state
            is_collective, ranks = True, held.enter_context(joined_ranks(True, timeout, call))
            _check_one_place(f, ranks, call)
        on_each(ranks, call, lambda: _check_flat_shards(flats, is_collective))
        if is_collective:
            gathering = Gathering(flats, state_index, ranks, call)
            flats, write = gathering.held, partial(gathering.run, use=write)
        yield Job(flats, write, ranks, held)


def _check_flat_shards(flats: list[Flat], is_collective: bool) -> None:
    named = ({e.name: value for e, value in zip(flat.entries, flat.values, strict=True)} for flat in flats)
    if rank_and_count()[1] == 1 or not (found := [name for each in named for name in flat_shards_among(each)]):
        return
    fact = f"{some_of(found, 2)} are one rank's part of a sharded optimizer's state"
    fix = "Pass the live model and optimizer in place of their state dicts, on every rank."
    if is_collective:
        raise UnsupportedValueError(f"Cannot save: {fact}. {fix}")
    warnings.warn(f"{fact}. Unless each rank saves to a path of its own, the other parts are lost. {fix}", stacklevel=2)


def _check_one_place(f: PathOrFile, ranks: Ranks, call: str) -> None:
    paths = ranks.run_on_all(call, lambda: path_of(f))
    if stray := next((rank for rank, path in enumerate(paths) if None not in (path, paths[0]) and path != paths[0]), 0):
        raise CheckpointError(
            f"Rank 0 saves to {paths[0]}, and rank {stray} to {paths[stray]}. Sharded state becomes one checkpoint, "
            "which rank 0 writes. Give every rank the same path."
        )


def write_now(
    obj: Any,
    f: PathOrFile,
    timeout: float | timedelta,
    progress: bool | None,
    prepare: Callable[[StateIndex, Ranks], Prepared],
) -> None:
    background.wait_until_written()  # or an earlier save_async could land on top of this one
    with job_for(obj, f, timeout, prepare) as job, shown("Saving", f, progress):
        job.write(job.flats)

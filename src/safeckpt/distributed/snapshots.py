"""Taking a snapshot on every rank, or on none."""

import functools
import socket
from collections.abc import Sequence

from safeckpt.core.flat import Flat
from safeckpt.distributed.rank_groups import all_or_none
from safeckpt.distributed.ranks import Ranks
from safeckpt.runtime.free_memory import free_memory
from safeckpt.runtime.log import logger
from safeckpt.tensorio.write.snapshot import Snapshots

# Training needs room too, and what it will need is not known.
_SHARE_OF_FREE_MEMORY = 0.8


def snapshot_of(
    flats: Sequence[Flat], snapshots: Snapshots | None, name: str, ranks: Ranks, call: str
) -> list[Flat] | None:
    """None on all ranks if any has no `snapshots`, or if what the ranks of a host need together does not fit there."""
    host, lacking = socket.gethostname(), 0 if snapshots is None else snapshots.lacking(flats)
    free = free_memory() if lacking else None  # before any rank takes some
    needs = filter(None, ranks.exchange(call, [host, lacking] if lacking else None))
    needed = sum(nbytes for theirs, nbytes in needs if theirs == host)

    def take() -> list[Flat] | None:
        if snapshots is None:
            return None
        copies = snapshots.take(flats) if free is None or needed <= free * _SHARE_OF_FREE_MEMORY else None
        if copies is None:
            _mention_shortage(name, f"{needed / 1e9:.2g}")
        return copies

    return all_or_none(ranks, call, take)


@functools.lru_cache(16)
def _mention_shortage(name: str, gigabytes: str) -> None:
    logger.warning(
        "%s: a snapshot of %s GB would not fit in memory, so it is saved in the foreground.", name, gigabytes
    )

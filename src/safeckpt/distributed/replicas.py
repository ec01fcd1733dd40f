"""Telling whether ranks hold the same state, without sending it."""

from collections.abc import Container

import numpy as np
import xxhash
from torch import Tensor

from safeckpt.core.flat import Flat
from safeckpt.core.tensors import transfer
from safeckpt.core.tensors.sharded import ABSENT, Sharded
from safeckpt.tensorio.blocks import BLOCK


def fingerprint(flat: Flat, *, skipped: Container[int] = (), weights: bool = False) -> str:
    """Equal on ranks whose states are equal, wherever they lie. Sharded entries and `skipped` values do not count.

    `weights` says that no rank holds another's values in a different order. Summing their bits on the
    device is then enough, which spares every rank a copy to the host.
    """
    digest = xxhash.xxh3_128(flat.tree.dumps().encode())
    summed, buffer = [], None
    for index, (entry, value) in enumerate(zip(flat.entries, flat.values, strict=True)):
        if value is ABSENT or isinstance(value, Sharded):  # the planner compares their names and shapes
            continue
        digest.update(ascii((entry.name, entry.dtype, entry.shape)).encode())
        if index in skipped or not entry.nbytes:
            continue
        if isinstance(value, Tensor) and (memory := transfer.host_bytes(value)) is not None:
            digest.update(memory)
        elif isinstance(value, np.ndarray) and value.dtype == np.uint8 and value.flags.c_contiguous:
            digest.update(value.data)
        elif weights and isinstance(value, Tensor) and not value.is_cpu and transfer.can_sum_bits(value):
            summed.append(value)
        else:
            buffer = buffer or memoryview(bytearray(BLOCK))
            for start in range(0, entry.nbytes, BLOCK):
                transfer.gather(value, start, part := buffer[: entry.nbytes - start])
                digest.update(part)
    digest.update(repr(transfer.sums_of_bits(summed)).encode())
    return digest.hexdigest()

"""The CRC-32 of zip archives, in stretches that threads can share."""

import zlib
from collections.abc import Callable
from functools import partial

from safeckpt.runtime.workers import Workers

# CRC-32's polynomial, and 1 and x**8, with the lowest power in the highest bit.
_POLYNOMIAL, _ONE, _ONE_BYTE = 0xEDB88320, 1 << 31, 1 << 23
_SHORTEST_STRETCH = 2 << 20


def crc_of(size: int, stretch: Callable[[int, int], int], threads: int) -> int:
    """`stretch` gives the CRC of the bytes from a start to a stop."""
    step = max(_SHORTEST_STRETCH, -(-size // threads))
    spans, crc = [(start, min(size, start + step)) for start in range(0, size, step)], zlib.crc32(b"")
    with Workers(len(spans) * (len(spans) > 1)) as workers:
        jobs = [workers.submit(partial(stretch, *span)) for span in spans]
        for (start, stop), job in zip(spans, jobs, strict=True):
            crc = _shifted(crc, stop - start) ^ job.result()
    return crc


def _shifted(crc: int, nbytes: int) -> int:
    """What a CRC contributes once so many more bytes follow. zlib has this, and Python does not expose it."""
    power = _ONE_BYTE
    while nbytes and crc:
        crc = _product(crc, power) if nbytes & 1 else crc
        power, nbytes = _product(power, power), nbytes >> 1
    return crc


def _product(first: int, second: int) -> int:
    total = 0
    for bit in range(32):
        total ^= second if first & (_ONE >> bit) else 0
        second = (second >> 1) ^ (_POLYNOMIAL if second & 1 else 0)
    return total

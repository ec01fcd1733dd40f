import random
import zlib

import pytest

from safeckpt.format import crc


@pytest.mark.parametrize("threads", [1, 2, 7])
@pytest.mark.parametrize("size", [0, 1, 5, 1000, 65_537])
def test_it_is_zlibs(monkeypatch, size, threads):
    monkeypatch.setattr(crc, "_SHORTEST_STRETCH", 1)
    data = random.Random(size).randbytes(size)
    assert crc.crc_of(size, lambda start, stop: zlib.crc32(data[start:stop]), threads) == zlib.crc32(data)

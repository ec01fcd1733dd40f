import pytest

from safeckpt.format.index import parse_size


@pytest.mark.parametrize(
    ("size", "expected"), [("5GB", 5 * 10**9), ("500MiB", 500 << 20), ("1.5 kb", 1500), (123, 123), ("123", 123)]
)
def test_sizes(size, expected):
    assert parse_size(size) == expected


@pytest.mark.parametrize("size", [0, -1, "5G", "GB", "", True, "5,5GB"])
def test_what_is_no_size(size):
    with pytest.raises(ValueError, match="max_shard_size"):
        parse_size(size)

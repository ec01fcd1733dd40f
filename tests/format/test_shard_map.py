import json

import pytest

import safeckpt
from safeckpt.format.shard_map import dump_shard_map, parse_shard_map

SIZES = {"a": 100, "b": 100}


def stored(**changes):
    layout = {"shape": [4, 2], "pieces": [[0, [0, 0], [3, 2]], [1, [3, 0], [1, 2]]]}
    return {"files": {"0": "a", "1": "b"}, "layouts": [layout], "tensors": {"w": 0}, "strides": {"w": [1, 4]}} | changes


def test_a_list_comes_back_as_it_was():
    assert json.loads(dump_shard_map(parse_shard_map("list", json.dumps(stored()).encode(), SIZES))) == stored()


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"layouts": [{"shape": [4, 2], "pieces": [[0, [0, 0], [3, 2]]]}]}, "leave a gap"),
        ({"layouts": [{"shape": [4, 2], "pieces": [[0, [0], [4]]]}]}, "not valid"),
        ({"layouts": [{"shape": [2**40], "pieces": [[0, [0], [2**40]]]}], "strides": {}}, "larger than their files"),
        ({"files": {"0": "a"}}, "refers to 1"),
        ({"files": {"0": "a", "1": "../elsewhere"}}, "elsewhere"),
        ({"tensors": {"w": -1}}, "refers to -1"),
        ({"strides": {"w": [0, 1]}}, "strides"),
    ],
)
def test_a_list_that_makes_no_sense_is_refused(changes, cause):
    with pytest.raises(safeckpt.CorruptCheckpointError, match=f"list: .*{cause}"):
        parse_shard_map("list", json.dumps(stored(**changes)).encode(), SIZES)

"""Files whose checksums are good and whose records make no sense."""

import pytest
import torch

import safeckpt
from tests.support.files import forge_tree

HUGE = 2**40
EXPANDED = ["view", 0, 0, "int64", ["tuple", 1, HUGE], ["tuple", 0, 0]]
QINT8, QUINT4 = ["torch.constant", "qint8"], ["torch.constant", "quint4x2"]
SCHEME = ["dict", "scale", 1.0, "zero_point", 0]

NONSENSE = {
    "missing tensor": ["tensor", 9],
    "negative tensor": ["tensor", -1],
    "no tag": [],
    "object": {"a": 1},
    "odd dict": ["dict", "key"],
    "unhashable key": ["dict", ["list"], 1],
    "view past the end": ["view", 0, 8, "int64", ["tuple", 4], ["tuple", 1]],
    "view before the start": ["view", 0, -8, "int64", ["tuple", 1], ["tuple", 1]],
    "view with a negative stride": ["view", 0, 0, "int64", ["tuple", 2], ["tuple", -1]],
    "bytes from a count": ["bytearray", HUGE],
    "set from a range": ["set", ["range", 0, HUGE, 1]],
    "one blob twice": ["list", ["bytes", ["blob", 1]], ["bytes", ["blob", 1]]],
    "blob as a tensor": ["tensor", 1],
    "one run twice": ["list", *[["dict", ["names", 0], ["tensors", 0, 1]]] * 2],
    "run without tensors": ["dict", ["names", 0], ["list", 0, 2]],
    "array larger than its data": ["numpy.array", ["numpy.dtype", "<f8"], ["tuple", HUGE], True, ["blob", 1]],
    "objects from nothing": ["numpy.objects", ["tuple", HUGE], ["list"]],
    "quantized larger than its data": ["quantized", QINT8, ["tuple", HUGE], ["tensor", 0], SCHEME],
    "packed quantized larger than its data": ["quantized", QUINT4, ["tuple", HUGE], ["tensor", 0], SCHEME],
    "sparse from expanded parts": [
        *("sparse", ["torch.constant", "sparse_coo"], ["tuple", 9], False),
        ["dict", "indices", EXPANDED, "values", ["view", 0, 0, "int64", ["tuple", HUGE], ["tuple", 0]]],
    ],
    "sparse index out of range": [
        *("sparse", ["torch.constant", "sparse_coo"], ["tuple", 2], False),
        ["dict", "indices", ["view", 0, 0, "int64", ["tuple", 1, 4], ["tuple", 4, 1]], "values", ["tensor", 0]],
    ],
}


@pytest.fixture(autouse=True)
def a_tensor_and_a_blob(path):
    safeckpt.save([torch.arange(4), bytes(2048)], path)


@pytest.mark.parametrize("name", NONSENSE)
def test_nonsense_is_corruption(path, name):
    forge_tree(path, NONSENSE[name])
    with pytest.raises(safeckpt.CorruptCheckpointError, match=path.name):
        safeckpt.load(path)


@pytest.mark.parametrize(
    ("root", "shared"),
    [(["ref", 0], ["list", ["ref", 0]]), (["ref", 0], ["tuple"]), (["set", ["ref", 0]], ["list", 1])],
    ids=["cycle", "shared tuple", "shared part"],
)
def test_sharing_cannot_loop_or_multiply(path, root, shared):
    forge_tree(path, root, [shared])
    with pytest.raises(safeckpt.CorruptCheckpointError):
        safeckpt.load(path)


def test_an_unknown_kind_asks_for_an_upgrade(path):
    forge_tree(path, ["dict", "x", ["hologram", 1]])
    with pytest.raises(safeckpt.UnsupportedValueError, match=r"'x'.*'hologram'.*Upgrade"):
        safeckpt.load(path)

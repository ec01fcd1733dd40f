import numpy as np
import pytest
import torch

import safeckpt
from tests.support.compare import assert_same
from tests.support.files import stock_tensors

GRID = np.arange(24.0).reshape(4, 6)
VALUES = {
    "scalars": [np.float32(0.1), np.float64("nan"), np.int8(-3), np.bool_(True), np.complex128(1j), np.uint64(2**63)],
    "other scalars": [np.str_("é"), np.str_(""), np.bytes_(b"ab"), np.datetime64("2024-01-02"), np.timedelta64(3, "s")],
    "dtypes": [np.dtype("float32"), np.dtype(">i2"), np.dtype([("a", "<f4", (2,)), ("b", "U3")]), np.dtype(object)],
    "shapes": [np.array(1.5), np.empty((0, 3)), GRID],
    "strides": [GRID.T, GRID[::-1, ::2], np.broadcast_to(np.arange(3), (4, 3))],
    "kinds": [GRID.astype(kind) for kind in ("float16", "complex128", "bool", ">f8", "uint32", "U5", "M8[s]")],
    "structured": np.array([(1, b"abc"), (2, b"d")], [("n", "i4"), ("s", "S3")]),
    "objects": np.array([[1, "a"], [None, {"k": 2}]], object),
    "odd item size across blocks": np.arange(2_000_000).astype("S7")[::-1],
    "legacy state": np.random.RandomState(1).get_state(),
}


@pytest.mark.parametrize("name", VALUES)
def test_round_trip(round_trip, name):
    assert_same(round_trip(VALUES[name]), VALUES[name])


def test_arrays_come_back_writable_and_in_their_order(round_trip):
    loaded = round_trip(np.asfortranarray(GRID))
    assert loaded.flags.f_contiguous and loaded.flags.writeable


def test_stock_reader_sees_an_array_as_a_tensor(path):
    safeckpt.save({"grid": GRID.T}, path)
    assert torch.equal(stock_tensors(path)["grid"], torch.from_numpy(GRID.T))


@pytest.mark.parametrize("bits", ["MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64"])
@pytest.mark.parametrize("interface", [np.random.Generator, np.random.RandomState])
def test_generators_go_on_where_they_were(round_trip, interface, bits):
    generator = interface(getattr(np.random, bits)(4))
    generator.standard_normal(3)
    assert_same(round_trip(generator).standard_normal(5), generator.standard_normal(5))


@pytest.mark.parametrize("value", [np.ma.masked_array([1], [True]), np.zeros(1, [("a", object)])])
def test_arrays_that_would_lose_something_are_refused(path, value):
    with pytest.raises(safeckpt.UnsupportedValueError, match="'x'"):
        safeckpt.save({"x": value}, path)

import pytest
import torch
from torch import nn

import safeckpt
from tests.support.compare import assert_same, bits, shares_memory
from tests.support.files import stock_tensors
from tests.support.versions import is_older

ALL_DTYPES = sorted({value for value in vars(torch).values() if isinstance(value, torch.dtype)}, key=str)
QUANTIZED = [dtype for dtype in ALL_DTYPES if str(dtype).startswith("torch.q")]


@pytest.mark.parametrize("dtype", [dtype for dtype in ALL_DTYPES if dtype not in QUANTIZED], ids=str)
def test_every_dtype_in_every_layout(round_trip, dtype):
    if is_older("safetensors", "0.8") and str(dtype).endswith(("complex64", "fnuz")):
        pytest.skip("the stock reader does not know this dtype")

    def grid():
        top = 2 if dtype is torch.bool else 256
        return torch.randint(top, (24 * dtype.itemsize,), dtype=torch.uint8).view(dtype).view(4, 6)

    base = grid()
    state = [base, base[1:, ::2], grid().t(), grid()[:, 1::2], grid()[2, 3], grid()[:0], torch.ones(3).bool()]
    assert_same(round_trip(state), state)


@pytest.mark.parametrize("dtype", QUANTIZED, ids=str)
def test_quantized_per_tensor(round_trip, dtype):
    tensor = torch.quantize_per_tensor(torch.rand(3, 5), 0.11, 1, dtype)
    loaded = round_trip(tensor)
    assert (loaded.dtype, loaded.q_scale(), loaded.q_zero_point()) == (dtype, 0.11, 1)
    assert_same(loaded.dequantize(), tensor.dequantize())


@pytest.mark.parametrize("zero_points", [torch.tensor([0, 1, 2]), torch.tensor([0.0, 0.5, 1.0])])
def test_quantized_per_channel(round_trip, zero_points):
    tensor = torch.quantize_per_channel(torch.rand(4, 3), torch.tensor([0.1, 0.2, 0.3]), zero_points, 1, torch.quint8)
    assert_same(round_trip(tensor), tensor)


def test_quantized_views(round_trip):
    tensor = torch.quantize_per_tensor(torch.randn(4, 6), 0.1, 0, torch.qint8)
    assert_same(round_trip([tensor.t(), tensor[1:, ::2]]), [tensor.t(), tensor[1:, ::2]])
    assert_same(round_trip(tensor[1:, ::2]), tensor[1:, ::2])


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:TypedStorage")
def test_dynamically_quantized_model(round_trip):
    def build():
        return torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(4, 4)), dtype=torch.qint8)

    model, fresh, batch = build(), build(), torch.randn(2, 4)
    fresh.load_state_dict(round_trip(model))
    assert_same(fresh(batch), model(batch))


@pytest.mark.parametrize("layout", ["coo", "csr", "csc", "bsr", "bsc"])
def test_sparse(round_trip, layout):
    blocks = {"blocksize": (2, 2)} if layout.startswith("b") else {}
    state = [
        dense.to_sparse(layout=getattr(torch, f"sparse_{layout}"), **blocks)
        for dense in (torch.randn(4, 6).relu(), torch.zeros(2, 2))
    ]
    assert_same(round_trip(state), state)


def test_sparse_that_is_not_coalesced_stays_so(round_trip):
    tensor = torch.sparse_coo_tensor([[1, 1, 0]], torch.rand(3, 2), (10**12, 2), check_invariants=True)
    loaded = round_trip(nn.Parameter(tensor))
    assert type(loaded) is nn.Parameter and not loaded.is_coalesced()
    assert_same(loaded.detach()._values(), tensor._values())


def test_sparse_that_would_not_load_is_refused(path):
    tensor = torch.sparse_coo_tensor([[5]], [1.0], (2,), check_invariants=False)
    with pytest.raises(safeckpt.UnsupportedValueError, match=r"'s'.*malformed"):
        safeckpt.save({"s": tensor}, path)


def test_jagged(round_trip):
    tensor = torch.nested.nested_tensor([torch.randn(2, 3), torch.randn(4, 3)], layout=torch.jagged)
    assert_same(round_trip(tensor).unbind(), tensor.unbind())


def test_parameters_keep_type_flags_attributes_and_identity(round_trip):
    weight, frozen = nn.Parameter(torch.ones(2)), nn.Parameter(torch.ones(2), requires_grad=False)
    weight.no_decay = True
    state = [weight, frozen, weight, nn.Parameter(weight.data), torch.ones(1, requires_grad=True) * 2]
    loaded = round_trip(state)
    assert_same(loaded, state)
    assert loaded[0].no_decay and loaded[0] is loaded[2] and loaded[4].is_leaf
    assert loaded[3] is not loaded[0] and shares_memory(loaded[3], loaded[0])


def test_tied_parameters_are_written_under_each_name_on_request(round_trip, path):
    weight = nn.Parameter(torch.ones(2))
    loaded = round_trip({"a": weight, "b": weight}, dedupe=False)
    assert set(stock_tensors(path)) == {"a", "b"} and loaded["a"] is loaded["b"]


class Tagged(torch.Tensor):
    pass


def test_subclass_goes_by_safe_globals(round_trip, path):
    tensor = torch.rand(3).as_subclass(Tagged)
    tensor.unit = "m"
    with pytest.raises(safeckpt.UnsupportedValueError, match=r"'t'.*add_safe_globals\(\[Tagged\]\)"):
        safeckpt.save({"t": tensor}, path)
    with torch.serialization.safe_globals([Tagged]):
        loaded = round_trip(tensor)
    assert (type(loaded), loaded.unit, bits(loaded)) == (Tagged, "m", bits(tensor))


@pytest.mark.parametrize("config", ["Int8WeightOnlyConfig", "Int8DynamicActivationInt8WeightConfig"])
def test_torchao(round_trip, config):
    quantization = pytest.importorskip("torchao.quantization")
    model, fresh, batch = nn.Linear(32, 16), nn.Linear(32, 16), torch.randn(20, 32)
    quantization.quantize_(model, getattr(quantization, config)(version=2))
    loaded = round_trip(model)
    assert type(loaded["weight"]).__name__ == "Int8Tensor"
    fresh.requires_grad_(False).load_state_dict(loaded, assign=True)
    assert torch.equal(fresh(batch), model(batch))
    assert isinstance(round_trip(model.weight), nn.Parameter)


def test_kinds_that_cannot_come_back_are_refused(path):
    with pytest.raises(safeckpt.UnsupportedValueError, match=r"'n'.*unbind"):
        safeckpt.save({"n": torch.nested.nested_tensor([torch.ones(1), torch.ones(2)])}, path)

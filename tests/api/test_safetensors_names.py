import inspect

import pytest
import safetensors.torch as stock
import torch
from torch import nn

import safeckpt
from tests.support.compare import assert_same
from tests.support.files import split
from tests.support.models import Tied, WithExtraState
from tests.support.versions import is_older, needs

BOTH = [stock, safeckpt]


@pytest.mark.parametrize("name", ["save_file", "load_file", "save_model", "load_model"])
@needs("safetensors", "0.8", "has other signatures")
def test_signatures(name):
    def described(module):
        return [(p.name, p.kind, p.default) for p in inspect.signature(getattr(module, name)).parameters.values()]

    assert described(safeckpt) == described(stock)


@pytest.mark.parametrize("reader", BOTH)
def test_save_file_writes_every_name_whatever_the_layout(path, reader):
    base = torch.rand(3, 4)
    tensors = {"a": base, "b": base, "c": base.t(), "d": nn.Parameter(torch.ones(1))}
    assert safeckpt.save_file(tensors, path, {"note": "x"}) is None
    assert_same(dict(sorted(reader.load_file(path).items())), {name: t.detach() for name, t in tensors.items()})
    assert split(path)[0]["__metadata__"]["note"] == "x"


@pytest.mark.parametrize("tensors", [[torch.ones(1)], {"step": 1}, {1: torch.ones(1)}])
def test_save_file_raises_value_error_as_stock_does(path, tensors):
    with pytest.raises(ValueError, match="save_file takes"):
        safeckpt.save_file(tensors, path)


@pytest.mark.parametrize("writer", BOTH)
@pytest.mark.parametrize("reader", BOTH)
def test_models_with_ties_go_both_ways(path, writer, reader):
    model, fresh = Tied(), Tied()
    writer.save_model(model, path)
    assert reader.load_model(fresh, path) == (
        set(),
        set() if reader is stock and is_older("safetensors", "0.7") else [],
    )
    assert_same(fresh.state_dict(), model.state_dict())


def test_save_model_records_ties_as_stock_does_and_leaves_the_metadata_alone(path):
    metadata = {"note": "x"}
    safeckpt.save_model(nn.DataParallel(Tied()), path, metadata)
    assert split(path)[0]["__metadata__"]["head.weight"] == "embed.weight" and metadata == {"note": "x"}


@needs("safetensors", "0.8", "returns other types")
def test_load_model_reports_what_differs(path):
    safeckpt.save_model(nn.ModuleDict({"a": nn.Linear(1, 1), "b": nn.Linear(1, 1, bias=False)}), path)
    target = nn.ModuleDict({"a": nn.Linear(1, 1), "c": nn.Linear(1, 1, bias=False)})
    assert safeckpt.load_model(target, path, strict=False) == stock.load_model(target, path, strict=False)
    with pytest.raises(RuntimeError, match=r"(?s)c.weight.*b.weight"):
        safeckpt.load_model(target, path)


def test_extra_state_goes_through_save_model(path):
    fresh = WithExtraState()
    safeckpt.save_model(WithExtraState({"seen": 3}), path)
    safeckpt.load_model(fresh, path)
    assert fresh.notes == {"seen": 3}


def test_load_file_of_a_nested_state_is_what_stock_sees(path):
    safeckpt.save({"model": {"w": torch.ones(2)}, "step": 1}, path)
    assert_same(safeckpt.load_file(path), stock.load_file(path))

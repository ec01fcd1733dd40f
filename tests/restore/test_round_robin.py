"""The fixture is as 0.1.0 wrote it: under round_robin_gradients, with its optimizer's state under the wrong names."""

import pytest
import torch

import safeckpt
from tests.fixtures.contents import ROUND_ROBIN
from tests.support.compare import assert_same
from tests.support.files import stock_tensors
from tests.support.stacks import assert_close_to_plain, plain, stack

SAVED = ROUND_ROBIN / "checkpoint-3"
WEIGHTS = stock_tensors(SAVED / "model.safetensors")


def test_it_is_read_in_the_right_order(tmp_path, caplog):
    assert_close_to_plain(SAVED, WEIGHTS, "bf16")
    assert "under the wrong names. It is read in the right order" in caplog.text
    safeckpt.convert(SAVED, tmp_path / "file")
    assert_close_to_plain(tmp_path / "file", WEIGHTS, "bf16")
    safeckpt.convert(SAVED, f"{tmp_path}/fp32/", dtype="float32")
    assert_same(
        {name: value.bfloat16() for name, value in stock_tensors(tmp_path / "fp32/model.safetensors").items()}, WEIGHTS
    )
    whole = safeckpt.load(tmp_path / "file")["optimizer"]
    assert_same(safeckpt.load(SAVED, keys="optimizer", mmap=True)["optimizer"], whole)


def test_an_order_that_cannot_be_worked_out_costs_the_optimizer_and_not_the_weights(path):
    safeckpt.convert(SAVED, path)
    content = bytearray(path.read_bytes())
    for name, tensor in stock_tensors(path).items():
        if ".masters." in name:
            old = tensor.numpy().tobytes()
            start = content.rindex(old)
            content[start : start + len(old)] = torch.randn_like(tensor).numpy().tobytes()
    path.write_bytes(content)
    with pytest.raises(safeckpt.MismatchError, match=r"(?s)nothing was changed.*wrong names.*load the model alone"):
        safeckpt.load_into(plain(1), path, verify=False)
    with pytest.raises(safeckpt.MismatchError, match="wrong names"):
        safeckpt.load(path, verify=False)
    safeckpt.load_into(model := stack(1).bfloat16(), path, verify=False)
    for found in (model.state_dict(), safeckpt.load(path, keys="model", verify=False)["model"]):
        assert_same(sorted(found.items()), sorted(WEIGHTS.items()))

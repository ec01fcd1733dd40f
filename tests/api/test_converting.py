import os

import numpy as np
import pytest
import torch

import safeckpt
from tests.support.compare import assert_same, shares_memory
from tests.support.files import flip, offset_of, stock_tensors
from tests.support.models import Tied, snapshot, tiny


@pytest.mark.parametrize("write", [safeckpt.save, torch.save])
@pytest.mark.parametrize("size", [None, "15MB"])
def test_everything_survives(path, tmp_path, large_state, write, size):
    weight, log = torch.nn.Parameter(torch.rand(3, 4)), [1]
    state = large_state | {"model": Tied().state_dict(), "p": [weight, weight], "view": weight.data.t()[1:]}
    state |= {"logs": (log, log), "array": np.arange(3), "sparse": torch.eye(2).to_sparse(), 5: bytes(3000)}
    write(state, path)
    safeckpt.convert(path, tmp_path / "new", max_shard_size=size)
    loaded = safeckpt.load(tmp_path / "new")
    assert_same(loaded, state)
    assert loaded["p"][0] is loaded["p"][1] and loaded["logs"][0] is loaded["logs"][1]
    assert (
        shares_memory(loaded["view"], loaded["p"][0]) and loaded["transposed"].stride() == state["transposed"].stride()
    )
    assert safeckpt.diff(path, tmp_path / "new").equal


def test_a_subtree_gets_plain_names_and_views_of_what_is_left_behind(path, tmp_path):
    model, flat = Tied(), torch.rand(8)
    model.register_buffer("part", flat[2:6:2])
    safeckpt.save({"flat": flat, "run": torch.nn.ModuleDict({"net": model})}, path)
    safeckpt.convert(path, f"{tmp_path}/new/", entry="run.net")
    assert set(stock_tensors(tmp_path / "new" / "model.safetensors")) == set(model.state_dict())
    assert_same(safeckpt.load(tmp_path / "new"), model.state_dict())


@pytest.mark.parametrize("dtype", [torch.bfloat16, "float64"])
def test_a_cast_takes_floating_point_tensors_only(path, tmp_path, large_state, dtype):
    cast = {name: large_state[name] for name in ("odd", "transposed", "gaps")} | {"view": large_state["odd"][1::2]}
    kept = {"step": torch.tensor(1001.0), "ids": torch.arange(3), "array": np.ones(2, "float32")}
    kept["quantized"] = torch.quantize_per_channel(
        torch.rand(1), torch.tensor([0.1]), torch.tensor([0]), 0, torch.qint8
    )
    kept["optimizer"] = {"state": {0: {"exp_avg_sq": torch.tensor([1e-9])}}, "param_groups": [{"params": [0]}]}
    safeckpt.save(cast | kept, path)
    safeckpt.convert(path, tmp_path / "new", dtype=dtype)
    real = getattr(torch, dtype) if isinstance(dtype, str) else dtype
    assert_same(safeckpt.load(tmp_path / "new"), {name: tensor.to(real) for name, tensor in cast.items()} | kept)


def test_nothing_is_written_from_damage_or_by_overflow(path, tmp_path):
    safeckpt.save({"w": torch.tensor([1e6, float("inf")])}, path)
    with pytest.raises(safeckpt.UnsupportedValueError, match="'w' has values too large for float16"):
        safeckpt.convert(path, tmp_path / "new", dtype=torch.float16)
    with pytest.raises(ValueError, match="dtype is"):
        safeckpt.convert(path, tmp_path / "new", dtype=torch.int8)
    flip(path, offset_of(path, "w"))
    with pytest.raises(safeckpt.CorruptCheckpointError, match="'w'"):
        safeckpt.convert(path, tmp_path / "new")
    assert os.listdir(tmp_path) == [path.name]


def test_the_source_is_never_replaced(path, tmp_path):
    safeckpt.save(Tied(), path)
    safeckpt.save(Tied(), tmp_path / "folder", max_shard_size=200)
    for place in (path, tmp_path / "folder"):
        with pytest.raises(safeckpt.CheckpointError, match="would replace the source"):
            safeckpt.convert(place, place, dtype="float16")


def test_a_pickled_model_folder_becomes_one_that_from_pretrained_opens(tmp_path):
    model = tiny("GPT2LMHeadModel")
    model.config.dtype = "float32"
    model.config.save_pretrained(tmp_path / "old")
    torch.save(model.state_dict(), tmp_path / "old" / "pytorch_model.bin")
    safeckpt.convert(tmp_path / "old", tmp_path / "new", dtype=torch.bfloat16, max_shard_size="8KB")
    assert_same(snapshot(type(model).from_pretrained(tmp_path / "new", dtype="auto")), snapshot(model.bfloat16()))


def test_prefixes_go_from_every_state_dict_and_its_versions(path, tmp_path):
    model = torch.nn.Sequential(torch.nn.BatchNorm1d(2), Tied())
    wrapped = torch.nn.DataParallel(torch.nn.Sequential(model[0], torch.compile(model[1]))).state_dict()
    torch.save({"model": wrapped, "again": [wrapped], "step": 3}, path)
    safeckpt.convert(path, tmp_path / "new", strip_prefix=["module.", "_orig_mod."])
    loaded = safeckpt.load(tmp_path / "new")
    assert_same(loaded, {"model": model.state_dict(), "again": [model.state_dict()], "step": 3})
    assert loaded["model"]._metadata == model.state_dict()._metadata and loaded["again"][0] is loaded["model"]
    safeckpt.save({"net.w": 1, "w": 2}, path)
    with pytest.raises(safeckpt.MismatchError, match="would both become 'w'"):
        safeckpt.convert(path, tmp_path / "other", strip_prefix="net.")


@pytest.mark.parametrize("options", [{}, {"dtype": "float16"}, {"max_shard_size": 200}])
def test_the_output_is_compared_with_the_source(path, tmp_path, monkeypatch, options):
    from safeckpt.conversion import extract

    safeckpt.save(Tied(), path)
    monkeypatch.setattr(extract._Extraction, "_filler", lambda *_: lambda start, out: None)
    with pytest.raises(safeckpt.CorruptCheckpointError, match=r"what was written differs.*embed.weight"):
        safeckpt.convert(path, tmp_path / "new", **options)


def test_a_source_folder_keeps_its_meaning(tmp_path):
    torch.save(weights := Tied().state_dict(), tmp_path / "pytorch_model.bin")
    (tmp_path / "config.json").write_text('{"dtype": "float32"}')
    for name, dtype in (("", "float16"), ("model.safetensors", "float16"), ("config.json", None)):
        with pytest.raises(safeckpt.CheckpointError, match="would change the source"):
            safeckpt.convert(tmp_path, tmp_path / name, dtype=dtype)
    safeckpt.convert(tmp_path, tmp_path)
    assert_same(safeckpt.load(tmp_path / "model.safetensors"), weights)
    (tmp_path / "model.safetensors").rename(tmp_path / "adapter_model.safetensors")
    with pytest.raises(safeckpt.CheckpointError, match="would change the source"):
        safeckpt.convert(tmp_path, tmp_path / "model.safetensors")

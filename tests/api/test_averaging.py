import math
import os

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_model

import safeckpt
from safeckpt.core import computed
from tests.fixtures.contents import STOCK
from tests.support import stock
from tests.support.compare import assert_same, shares_memory
from tests.support.models import Tied, snapshot, tiny

pytestmark = pytest.mark.filterwarnings("ignore:.*(single process|known hole)")


def saved(folder, states):
    for number, state in enumerate(states):
        safeckpt.save(state, folder / f"{number}.safetensors")
    return sorted(folder.glob("?.safetensors"))


@pytest.mark.parametrize("weights", [None, (1, 0, 2.5, 4)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_mean_of_any_formats(tmp_path, monkeypatch, weights, dtype):
    monkeypatch.setattr(computed, "_ELEMENTS_AT_ONCE", 7)
    models = [Tied().to(dtype) for _ in range(4)]
    for number, model in enumerate(models):
        model.body[1].num_batches_tracked += number
    paths = [tmp_path / name for name in ("a.pt", "b.safetensors", "run/checkpoint-1", "dcp")]
    torch.save({"epoch": 1, "state_dict": models[0].state_dict()}, paths[0])
    save_model(models[1], paths[1])
    with safeckpt.Checkpointer(tmp_path / "run", {"model": models[2], "other": Tied()}) as ckpt:
        ckpt.save(1)
    dcp.save({"app": {"model": models[3].state_dict()}}, checkpoint_id=paths[3])
    safeckpt.average(paths, tmp_path / "mean", weights=weights)
    mean, shares = safeckpt.load(tmp_path / "mean"), weights or [1] * 4
    for name, last in snapshot(models[3]).items():
        total = sum(share * model.state_dict()[name].double() for share, model in zip(shares, models, strict=True))
        assert_same(mean[name], (total / sum(shares)).to(dtype) if last.is_floating_point() else last)
    assert mean.keys() == snapshot(models[0]).keys() and shares_memory(mean["head.weight"], mean["embed.weight"])


def test_it_is_accumulated_wider_than_it_is_stored(tmp_path, path):
    states = [{"w": torch.tensor([value, 60000.0, -math.inf]).half()} for value in (2048.0, 1.0, 1.0, 2.0)]
    safeckpt.average(saved(tmp_path, states), path)
    assert safeckpt.load(path)["w"].tolist() == [513, 60000, -math.inf]


def test_float32_takes_zeros_masters(path):
    safeckpt.average([STOCK / "zero2", STOCK / "zero3"], path, dtype="float32")
    first, second = (stock.live_state(STOCK / name)["masters"]["embed.weight"] for name in ("zero2", "zero3"))
    assert_same((mean := safeckpt.load(path))["head.weight"], ((first.double() + second.double()) / 2).float())
    assert mean["notes._extra_state"] == {"steps": 3}


@pytest.mark.parametrize(
    ("other", "words"),
    [
        ({"a": (ones := torch.ones(2)), "b": ones}, "It lacks: 'c'"),
        ({"a": ones, "b": ones, "c": ones, "d": torch.ones(2)}, "Only it has: 'd'"),
        ({"a": ones, "b": ones, "c": torch.ones(3)}, r"'c' has the shape \[3\]"),
        ({"a": ones, "b": ones, "c": ones.half()}, "'c' is float16.*Pass dtype="),
        ({"a": ones, "b": ones * 2, "c": torch.ones(2)}, "'a', 'b' differ here"),
    ],
)
def test_a_mismatch_writes_nothing(tmp_path, other, words):
    paths = saved(tmp_path, [{"a": ones, "b": ones, "c": torch.ones(2)}, other])
    with pytest.raises(safeckpt.MismatchError, match=f"(?s)1.safetensors.*{words}"):
        safeckpt.average(paths, f"{tmp_path}/mean/")
    assert len(os.listdir(tmp_path)) == 2


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float8_e4m3fn])
def test_quantized_weights_are_refused(tmp_path, path, dtype):
    with pytest.raises(safeckpt.UnsupportedValueError, match="quantized"):
        safeckpt.average(saved(tmp_path, [{"fc.weight": torch.ones(2).to(dtype)}] * 2), path)


def test_bad_arguments(tmp_path, path):
    paths = saved(tmp_path, [{"w": torch.ones(2)}] * 2)
    for weights in ([1], [0, 0], [1, -1], [1, math.nan]):
        with pytest.raises(ValueError, match="Pass 2 numbers"):
            safeckpt.average(paths, path, weights=weights)
    with pytest.raises(TypeError, match="a list"):
        safeckpt.average(paths[0], path)
    with pytest.raises(ValueError, match="empty"):
        safeckpt.average([], path)
    with pytest.raises(safeckpt.CheckpointError, match="replace the source"):
        safeckpt.average(paths, paths[1])


def test_a_folder_opens_in_transformers(tmp_path, cli):
    models = [tiny("GPT2LMHeadModel") for _ in range(2)]
    for number, model in enumerate(models):
        model.save_pretrained(tmp_path / str(number))
    sources = tmp_path / "0", tmp_path / "1"
    assert cli("average", *sources, f"{tmp_path}/mean/", "--weights", "1,3").status == 0
    mean = type(model).from_pretrained(tmp_path / "mean")
    torch.testing.assert_close(mean.lm_head.weight, (models[0].lm_head.weight + 3 * models[1].lm_head.weight) / 4)
    assert "--overwrite" in cli("average", *sources).err and cli("average", *sources, "x", "--weights", "a").status == 2


def test_a_forgotten_destination(tmp_path, cli):
    for step in (1, 2):
        dcp.save({"model": {"w": torch.ones(2)}}, checkpoint_id=tmp_path / f"checkpoint-{step}/pytorch_model_fsdp_0")
        (tmp_path / f"checkpoint-{step}/trainer_state.json").write_text(f'{{"global_step": {step}}}')
    before = sorted(tmp_path.rglob("*"))
    assert cli("average", *sorted(tmp_path.iterdir())).status == 2 and sorted(tmp_path.rglob("*")) == before

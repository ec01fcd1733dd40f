import json
import shutil

import pytest
from torch import nn

import safeckpt
from tests.support.compare import assert_same
from tests.support.files import flip
from tests.support.models import tiny
from tests.support.runs import outcome, resumed, save_steps, small_state, train, training_state


@pytest.fixture
def folder(tmp_path):
    save_steps(tmp_path / "run", [3])
    return tmp_path / "run" / "checkpoint-3"


def test_load_and_load_into_read_a_training_checkpoint(tmp_path):
    train(tmp_path, saved := training_state(), stop=4)
    assert list(safeckpt.load(tmp_path / "checkpoint-4")) == list(saved)
    assert list(safeckpt.load(tmp_path / "checkpoint-4", keys="loss")) == ["loss"]
    safeckpt.load_into(state := training_state(seed=1), tmp_path / "checkpoint-4")
    assert_same(outcome(state), outcome(saved))
    summary = safeckpt.inspect(tmp_path / "checkpoint-4")
    assert (summary.metadata["step"], summary.checksummed) == ("4", True)
    assert "model.0.weight" in summary.tensors


def test_a_model_is_found_under_any_name(tmp_path):
    with safeckpt.Checkpointer(tmp_path, {"net": (saved := nn.Linear(2, 2)), "step": 1}) as ckpt:
        ckpt.save(1)
    safeckpt.load_into(model := nn.Linear(2, 2), tmp_path / "checkpoint-1")
    assert_same(model.state_dict(), saved.state_dict())


def test_the_weights_load_without_the_rest(folder):
    shutil.rmtree(folder / "state")
    safeckpt.load_into(model := nn.Linear(3, 2), folder)
    assert model.bias[0] == 3
    with pytest.raises(safeckpt.CorruptCheckpointError, match=r"optimizer.safetensors.*missing"):
        safeckpt.load(folder)


def test_verify_names_every_damaged_file(folder):
    files = list(folder.rglob("*.safetensors"))
    for file in files:
        flip(file, -1)
    assert [problem.partition(":")[0] for problem in safeckpt.verify(folder).problems] == sorted(map(str, files))


def test_an_edited_config_is_reported_and_stops_no_resume(tmp_path):
    with safeckpt.Checkpointer(tmp_path, {"model": tiny("GPT2LMHeadModel")}) as ckpt:
        ckpt.save(1)
        ckpt.wait()
        flip(tmp_path / "checkpoint-1" / "config.json", 1, 0x2A)
        assert "config.json: the file has changed" in safeckpt.verify(tmp_path / "checkpoint-1").problems[0]
        assert ckpt.resume() == 1


def test_no_flipped_bit_in_the_manifest_changes_its_meaning_unnoticed(folder):
    path = folder / "safeckpt_manifest.json"
    meaning = json.loads(path.read_bytes())
    for offset in range(path.stat().st_size):
        flip(path, offset, 1 << offset % 8)
        assert not safeckpt.verify(folder).ok or json.loads(path.read_bytes()) == meaning
        flip(path, offset, 1 << offset % 8)


def test_a_reflowed_manifest_is_still_sound(folder):
    path = folder / "safeckpt_manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()), sort_keys=True), encoding="utf-8-sig")
    assert resumed(folder.parent) == (3, 3)


def test_nothing_overwrites_a_part_of_it(folder, tmp_path):
    with pytest.raises(safeckpt.CheckpointError, match="training checkpoint"):
        safeckpt.save(small_state()["model"], folder)
    with pytest.raises(safeckpt.CheckpointError, match="replace the source"):
        safeckpt.convert(folder, folder / "state" / "optimizer.safetensors", entry="model")
    safeckpt.convert(folder, f"{tmp_path}/weights/", entry="model")
    assert safeckpt.load(tmp_path / "weights")["bias"][0] == 3
    assert safeckpt.verify(folder).ok


def test_without_its_manifest_it_gives_the_weights_and_says_so(folder, caplog):
    (folder / "safeckpt_manifest.json").unlink()
    assert list(safeckpt.load(folder)) == ["weight", "bias"]
    assert "has lost its manifest, so only its weights are read" in caplog.text
    assert not safeckpt.verify(folder).ok

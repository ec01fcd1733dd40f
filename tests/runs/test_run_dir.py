import os
import shutil

import pytest
import torch

import safeckpt
from safeckpt.storage.common import syscalls
from tests.support.runs import resumed, save_steps, small_state, steps_in


def test_the_best_are_remembered_across_resumes(tmp_path, caplog):
    for step, loss in enumerate([3, torch.tensor(1.0, requires_grad=True), 2, None, 4], 1):
        with safeckpt.Checkpointer(tmp_path, small_state(), keep_last=1, keep_best=1, metric="loss") as ckpt:
            ckpt.resume()
            ckpt.save(step, {"loss": loss})
    assert steps_in(tmp_path) == [2, 5]
    assert not caplog.records


def test_a_misspelt_metric_is_mentioned_once(tmp_path, caplog):
    with safeckpt.Checkpointer(tmp_path, small_state(), keep_best=1, metric="los") as ckpt:
        ckpt.save(1, {"loss": 1})
        ckpt.save(2, {"loss": 1})
    assert ["lack 'los'" in message for message in caplog.messages] == [True]


def test_retention_removes_nothing_that_it_did_not_write(tmp_path):
    root = tmp_path / "run"
    save_steps(tmp_path / "other", [2])
    save_steps(root, [3])
    (root / "checkpoint-2").symlink_to(tmp_path / "other" / "checkpoint-2")
    theirs = ["checkpoint-1/optimizer.pt", "checkpoint-3/eval.json", "checkpoint-3/state/notes/a", "checkpoint-best/a"]
    for name in theirs:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text("theirs")
    save_steps(root, [4, 5], keep_last=1)
    left = {str(path.relative_to(root)) for path in root.rglob("*") if path.is_file()}
    assert {name for name in left if not name.startswith(("checkpoint-5", "checkpoint-2"))} == set(theirs)
    assert safeckpt.verify(root / "checkpoint-2").ok


def test_a_checkpoint_that_has_lost_a_file_does_not_count_as_kept(tmp_path):
    save_steps(tmp_path, [1, 2])
    with safeckpt.Checkpointer(tmp_path, small_state(), keep_last=2) as ckpt:
        os.unlink(tmp_path / "checkpoint-2" / "model.safetensors")
        ckpt.save(3)
    assert steps_in(tmp_path) == [1, 2, 3]


@pytest.mark.parametrize("can_exchange", [True, False])
def test_saving_a_step_again_keeps_what_others_put_there(tmp_path, monkeypatch, can_exchange):
    if not can_exchange:
        monkeypatch.setattr(syscalls, "_libc", None)
    with safeckpt.Checkpointer(tmp_path, small_state(7), background=False) as ckpt:
        ckpt.save(1)
    (tmp_path / "checkpoint-1" / "eval.json").write_text("theirs")
    save_steps(tmp_path, [1])
    assert resumed(tmp_path) == (1, 1)
    assert (tmp_path / "checkpoint-1" / "eval.json").read_text() == "theirs"
    assert os.listdir(tmp_path) == ["checkpoint-1"]


def test_a_foreign_folder_in_the_way_is_set_aside(tmp_path):
    with safeckpt.Checkpointer(tmp_path, small_state(1)) as ckpt:
        (tmp_path / "checkpoint-1" / "state").mkdir(parents=True)
        ckpt.save(1)
    assert resumed(tmp_path) == (1, 1)
    assert (tmp_path / "set-aside" / "checkpoint-1" / "state").is_dir()


def test_a_failure_to_remove_is_a_warning_and_is_made_up_for(tmp_path, monkeypatch, caplog):
    def busy(path):
        raise OSError("busy")

    with monkeypatch.context() as patch:
        patch.setattr(shutil, "rmtree", busy)
        save_steps(tmp_path, [1, 2], keep_last=1)
    assert "Could not remove" in caplog.text
    assert resumed(tmp_path) == (2, 2)
    assert os.listdir(tmp_path) == ["checkpoint-2"]

import json
import math
import random
import shutil
import threading

import numpy as np
import pytest
import torch

import safeckpt
from tests.support.processes import python, run
from tests.support.runs import resumed, save_steps, small_state, steps_in


def test_a_root_with_no_checkpoint(tmp_path):
    (tmp_path / "checkpoint-best").mkdir()
    assert safeckpt.latest(tmp_path) is None
    assert safeckpt.latest(tmp_path / "absent") is None


def test_steps_are_numbers_and_torch_is_not_needed(tmp_path):
    save_steps(tmp_path, [9, 10])
    code = "import sys, safeckpt; print(safeckpt.latest(sys.argv[1])); assert 'torch' not in sys.modules"
    assert run(python(code, tmp_path)).strip() == str(tmp_path / "checkpoint-10")


def test_it_keeps_up_with_a_live_run(tmp_path, caplog):
    save_steps(tmp_path, [0])
    options = {"keep_last": 1, "signals": ()}
    writer = threading.Thread(target=save_steps, args=(tmp_path, range(1, 100)), kwargs=options)
    writer.start()
    seen = []
    while writer.is_alive():
        seen.append(int(safeckpt.latest(tmp_path).rpartition("-")[2]))
    assert seen == sorted(seen)
    assert len(set(seen)) > 1
    assert not caplog.records


def test_a_resume_takes_a_name_with_leading_zeros_as_latest_does(tmp_path):
    save_steps(tmp_path, [3, 5])
    (tmp_path / "checkpoint-5").rename(tmp_path / "checkpoint-0005")
    assert safeckpt.latest(tmp_path) == str(tmp_path / "checkpoint-0005") and resumed(tmp_path) == (5, 5)
    with safeckpt.Checkpointer(tmp_path, small_state(7), keep_last=1) as ckpt:
        with pytest.raises(safeckpt.CheckpointError, match="checkpoint-0005 has a higher step"):
            ckpt.save(4)
        ckpt.save(5)
    assert safeckpt.latest(tmp_path) == str(tmp_path / "checkpoint-5") and resumed(tmp_path) == (5, 7)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["checkpoint-0005", "checkpoint-5"]


def save_as_a_trainer(folder, step, state):
    folder.mkdir()
    torch.save(state["model"].state_dict(), folder / "pytorch_model.bin")
    torch.save(state["optimizer"].state_dict(), folder / "optimizer.pt")
    torch.save({}, folder / "scheduler.pt")
    random_state = {"python": random.getstate(), "numpy": np.random.get_state(), "cpu": torch.get_rng_state()}
    torch.save(random_state, folder / "rng_state.pth")
    (folder / "trainer_state.json").write_text(json.dumps({"global_step": step}))


@pytest.mark.parametrize("save", [save_as_a_trainer, lambda folder, _, state: safeckpt.save(state, f"{folder}/")])
def test_a_resume_takes_another_layout_as_latest_does(tmp_path, save):
    save_steps(tmp_path, [5])
    save(tmp_path / "checkpoint-9", 9, small_state(9))
    assert safeckpt.latest(tmp_path) == str(tmp_path / "checkpoint-9") and resumed(tmp_path) == (9, 9)
    with (
        safeckpt.Checkpointer(tmp_path, small_state() | {"ema": torch.nn.Linear(1, 1)}) as ckpt,
        pytest.raises(safeckpt.MismatchError, match=r"(?s)checkpoint-9.*ema"),
    ):
        ckpt.resume()
    assert steps_in(tmp_path) == [5, 9]


def test_a_trainers_checkpoint_may_have_a_state_folder(tmp_path):
    save_as_a_trainer(folder := tmp_path / "checkpoint-9", 9, small_state(9))
    (folder / "state").mkdir()
    (folder / "state/notes.json").write_text("{}")
    assert safeckpt.verify(folder).ok and safeckpt.latest(tmp_path) == str(folder)


def test_a_saved_state_with_nan_weights_is_skipped(tmp_path):
    save_steps(tmp_path, [1])
    safeckpt.save(small_state(math.nan), f"{tmp_path}/checkpoint-2/")
    assert safeckpt.latest(tmp_path) == str(tmp_path / "checkpoint-1") and resumed(tmp_path) == (1, 1)
    safeckpt.save(small_state(3) | {"best": torch.tensor(math.nan)}, f"{tmp_path}/checkpoint-3/")
    assert safeckpt.latest(tmp_path) == str(tmp_path / "checkpoint-3")


@pytest.mark.parametrize("name", ["scaler.pt", "optimizer.bin", "rng_state.pth", "training_args.bin"])
def test_a_saved_state_may_have_a_scripts_pickle_beside_it(tmp_path, name):
    safeckpt.save(small_state(2), f"{tmp_path}/checkpoint-2/")
    torch.save({}, tmp_path / "checkpoint-2" / name)
    assert safeckpt.latest(tmp_path) == str(tmp_path / "checkpoint-2") and resumed(tmp_path) == (2, 2)


def test_a_frameworks_odd_random_state_is_damage(tmp_path):
    save_as_a_trainer(tmp_path / "checkpoint-9", 9, small_state(9))
    torch.save({"seed": 1}, tmp_path / "checkpoint-9/rng_state.pth")
    with pytest.raises(safeckpt.CorruptCheckpointError, match=r"rng_state\.pth: this is not a valid random state"):
        resumed(tmp_path)


def test_a_copy_with_leading_zeros_is_a_checkpoint_of_its_own(tmp_path):
    save_steps(tmp_path, [3, 9])
    shutil.copytree(tmp_path / "checkpoint-9", tmp_path / "checkpoint-0009")
    (tmp_path / "checkpoint-9/model.safetensors").unlink()
    assert safeckpt.latest(tmp_path) == str(tmp_path / "checkpoint-0009") and resumed(tmp_path) == (9, 9)
    save_steps(tmp_path, [9])
    with safeckpt.Checkpointer(tmp_path, small_state()) as ckpt:
        ckpt.resume(step=3)
        ckpt.save(4)
        ckpt.save(5)
    assert resumed(tmp_path) == (5, 3)

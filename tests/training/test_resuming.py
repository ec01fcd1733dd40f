import errno
import json
import math
import os
import re
import shutil

import pytest
import torch
from torch import nn

import safeckpt
from safeckpt.format import manifest
from tests.support.files import flip, offset_of
from tests.support.models import Tied
from tests.support.runs import resumed, save_steps, set_value, small_state, steps_in, value_of

MANIFEST = "safeckpt_manifest.json"


def edit_manifest(folder):
    stored = json.loads((folder / MANIFEST).read_text())
    del stored["entries"]["optimizer"]
    (folder / MANIFEST).write_text(json.dumps(stored))


def replace_with(folder, make):
    shutil.rmtree(folder)
    make(folder)


DAMAGE = {
    "weights": (lambda f: flip(f / "model.safetensors", -1), "fails its checksum"),
    "header": (lambda f: flip(f / "state/optimizer.safetensors", 200), "header fails"),
    "random state": (lambda f: flip(f / "state/safeckpt_rng.safetensors", -1), "rng"),
    "cut": (lambda f: os.truncate(f / "model.safetensors", 4100), "4,100 bytes"),
    "no optimizer": (lambda f: os.unlink(f / "state/optimizer.safetensors"), "optimizer.safetensors.*missing"),
    "no random state": (lambda f: os.unlink(f / "state/safeckpt_rng.safetensors"), "missing"),
    "no manifest": (lambda f: os.unlink(f / MANIFEST), "half written"),
    "cut manifest": (lambda f: os.truncate(f / MANIFEST, 50), "manifest is not valid"),
    "edited manifest": (edit_manifest, "manifest fails"),
    "mixed": (lambda f: shutil.copy(f.parent / "checkpoint-600/model.safetensors", f), "not the file that was saved"),
    "empty": (lambda f: replace_with(f, os.mkdir), "half written"),
    "a file": (lambda f: replace_with(f, lambda path: path.write_text("x")), "half written"),
    "renamed": (lambda f: replace_with(f, lambda path: shutil.copytree(f.parent / "checkpoint-600", path)), "renamed"),
}


@pytest.mark.parametrize(("damage", "pattern"), DAMAGE.values(), ids=DAMAGE)
def test_an_unsound_checkpoint_is_passed_over_and_set_aside(tmp_path, caplog, damage, pattern):
    save_steps(tmp_path, [600, 900])
    damage(tmp_path / "checkpoint-900")
    assert safeckpt.latest(tmp_path) == str(tmp_path / "checkpoint-600")
    assert steps_in(tmp_path) == [600, 900]
    assert resumed(tmp_path) == (600, 600)
    assert len(caplog.messages) == 2
    assert all(re.search(f"{pattern}.*300 steps are lost", message) for message in caplog.messages)
    save_steps(tmp_path, [700], keep_last=1)
    assert steps_in(tmp_path) == [700]
    save_steps(tmp_path, [900], keep_last=1)
    assert resumed(tmp_path) == (900, 900)
    assert os.listdir(tmp_path / "set-aside") == ["checkpoint-900"]


def test_a_step_can_be_set_aside_twice(tmp_path):
    save_steps(tmp_path, [1])
    for _ in range(2):
        save_steps(tmp_path, [2])
        flip(tmp_path / "checkpoint-2/model.safetensors", -1)
    resumed(tmp_path)
    assert sorted(os.listdir(tmp_path / "set-aside")) == ["checkpoint-2", "checkpoint-2-2"]


def test_damage_to_bytes_that_no_load_needs_counts_too(tmp_path):
    with safeckpt.Checkpointer(tmp_path, {"model": Tied()}) as ckpt:
        ckpt.save(1)
        ckpt.save(2)
        ckpt.wait()
        weights = tmp_path / "checkpoint-2/model.safetensors"
        flip(weights, offset_of(weights, "head.weight"))
        assert ckpt.resume() == 1


def test_with_none_usable_it_raises_every_time(tmp_path):
    save_steps(tmp_path, [1, 2])
    flip(tmp_path / "checkpoint-1/model.safetensors", -1)
    os.unlink(tmp_path / "checkpoint-2" / MANIFEST)
    for look in (resumed, resumed, safeckpt.latest):
        with pytest.raises(safeckpt.CorruptCheckpointError, match=r"(?s)none of its 2.*half written.*checksum"):
            look(tmp_path)
    assert steps_in(tmp_path) == [1, 2]


@pytest.mark.parametrize("poison", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("background", [True, False])
def test_the_last_finite_checkpoint_stays_and_is_resumed(tmp_path, caplog, poison, background):
    state = small_state()
    with safeckpt.Checkpointer(tmp_path, state, keep_last=2, background=background) as ckpt:
        for step in range(1, 7):
            set_value(state, step)
            state["model"].bias.data[1] = poison if step > 2 else step
            ckpt.save(step)
    assert steps_in(tmp_path) == [2, 5, 6]
    assert (
        "checkpoint-3 has NaN or infinite parameters, buffers or optimizer state, such as 'model.bias'" in caplog.text
    )
    with safeckpt.Checkpointer(tmp_path, small_state()) as ckpt:
        assert ckpt.resume(step=6) == 6
    assert resumed(tmp_path) == (2, 2)
    assert "4 steps are lost" in caplog.text


def test_infinity_by_design_is_no_divergence(tmp_path):
    model = nn.Linear(2, 2)
    model.register_buffer("mask", torch.full((2,), -math.inf))
    model.weight.data[0, 0] = -math.inf
    with safeckpt.Checkpointer(tmp_path, {"model": model, "best": torch.tensor(math.inf)}) as ckpt:
        ckpt.save(1)
        model.weight.data[0, 1] = -math.nan
        ckpt.save(2)
        assert ckpt.resume() == 1


@pytest.mark.parametrize("wrap", [lambda m: {"net": m}, lambda m: {"nets": [m]}, lambda m: {"model": m.state_dict()}])
def test_nan_is_found_wherever_the_model_is(tmp_path, wrap):
    model = nn.Linear(2, 2).bfloat16()
    with safeckpt.Checkpointer(tmp_path, wrap(model)) as ckpt:
        ckpt.save(1)
        model.bias.data[0] = math.nan
        ckpt.save(2)
        assert ckpt.resume() == 1
    assert model.bias.isfinite().all()


@pytest.mark.parametrize("change", [{"model": nn.Linear(4, 2)}, {"more": 0}], ids=["shape", "entry"])
def test_a_state_that_does_not_fit_is_no_reason_to_fall_back(tmp_path, change):
    save_steps(tmp_path, [1, 2])
    with (
        safeckpt.Checkpointer(tmp_path, small_state() | change) as ckpt,
        pytest.raises(safeckpt.MismatchError) as caught,
    ):
        ckpt.resume()
    assert "checkpoint-2" in str(caught.value)
    assert "strict" not in str(caught.value)
    assert steps_in(tmp_path) == [1, 2]


def test_an_entry_that_is_left_out_is_mentioned(tmp_path, caplog):
    save_steps(tmp_path, [1])
    with safeckpt.Checkpointer(tmp_path, {"model": nn.Linear(3, 2)}) as ckpt:
        assert ckpt.resume() == 1
    assert "'optimizer', which the state lacks" in caplog.text


@pytest.mark.parametrize("call", ["os.preadv", "io.FileIO", "os.listdir"])
def test_a_failing_disk_is_no_reason_to_fall_back(tmp_path, monkeypatch, no_waiting, call):
    def fail(*_, **__):
        raise OSError(errno.ESTALE, os.strerror(errno.ESTALE))

    save_steps(tmp_path, [1, 2])
    with safeckpt.Checkpointer(tmp_path, small_state()) as ckpt, monkeypatch.context() as patch:
        patch.setattr(call, fail)
        for look in (ckpt.resume, lambda: safeckpt.latest(tmp_path)):
            with pytest.raises(OSError, match="Stale"):
                look()
    assert resumed(tmp_path) == (2, 2)


def test_a_newer_format_is_no_reason_to_fall_back_or_remove(tmp_path, monkeypatch):
    save_steps(tmp_path, [1])
    with monkeypatch.context() as patch, safeckpt.Checkpointer(tmp_path, small_state()) as ckpt:
        patch.setattr(manifest, "VERSION", 2)
        ckpt.save(2)
        ckpt.wait()
    with pytest.raises(safeckpt.CheckpointError, match="Upgrade"):
        resumed(tmp_path)
    with safeckpt.Checkpointer(tmp_path, small_state(), keep_last=1) as ckpt:
        ckpt.save(3)
    assert steps_in(tmp_path) == [2, 3]


def test_going_back_sets_the_later_steps_aside_at_the_first_save(tmp_path, caplog):
    save_steps(tmp_path, [1, 5, 9])
    assert resumed(tmp_path, step=1) == (1, 1)
    assert steps_in(tmp_path) == [1, 5, 9]
    state = small_state()
    with safeckpt.Checkpointer(tmp_path, state, keep_last=1) as ckpt:
        ckpt.resume(step=1)
        ckpt.save(5)
        ckpt.save(6)
    assert resumed(tmp_path) == (6, value_of(state))
    assert steps_in(tmp_path / "set-aside") == [5, 9]
    assert "went on from step 1" in caplog.text


def test_a_step_picked_by_hand_never_falls_back(tmp_path):
    save_steps(tmp_path, [1, 2])
    flip(tmp_path / "checkpoint-2/model.safetensors", -1)
    with pytest.raises(safeckpt.CorruptCheckpointError, match="fails its checksum"):
        resumed(tmp_path, step=2)
    with pytest.raises(safeckpt.CheckpointError, match=r"checkpoint-3 does not exist.*steps 2, 1"):
        resumed(tmp_path, step=3)
    assert steps_in(tmp_path) == [1, 2]


def test_forgetting_to_resume_destroys_nothing(tmp_path):
    save_steps(tmp_path, [1, 2])
    refusal = pytest.raises(safeckpt.CheckpointError, match=r"checkpoint-2 has a higher step. Call resume")
    with safeckpt.Checkpointer(tmp_path, small_state(), keep_last=1) as ckpt, refusal:
        ckpt.save(1)
    assert resumed(tmp_path, step=1) == (1, 1)


def test_a_state_of_bare_tensors(tmp_path):
    state = {"a": torch.ones(2), "b": torch.nn.Parameter(torch.ones(3))}
    with safeckpt.Checkpointer(tmp_path, state) as ckpt:
        ckpt.save(1)
        state["a"].zero_()
        ckpt.resume()
    assert state["a"].tolist() == [1, 1]


def test_a_mismatch_after_a_damaged_checkpoint_does_not_claim_that_nothing_was_changed(tmp_path):
    for step, width in ((1, 3), (2, 2)):
        with safeckpt.Checkpointer(tmp_path, {"model": torch.nn.Linear(width, 2)}) as ckpt:
            ckpt.save(step)
    flip(tmp_path / "checkpoint-2/model.safetensors", -1)
    with (
        safeckpt.Checkpointer(tmp_path, {"model": torch.nn.Linear(2, 2)}) as ckpt,
        pytest.raises(safeckpt.MismatchError, match=r"(?s)checkpoint-1 does not fit.*partly written") as caught,
    ):
        ckpt.resume()
    assert "nothing was changed" not in str(caught.value)

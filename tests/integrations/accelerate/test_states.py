import os
from pathlib import Path

import pytest
import torch

import safeckpt
from tests.support.accelerators import Job, Progress, SafeCheckpointPlugin, accelerate, automatic
from tests.support.compare import assert_same
from tests.support.files import flip, full_disk
from tests.support.trainers import lora, pickles_in
from tests.support.versions import needs

SEEDED = {"loader": {}, "data": torch.rand(22, 4, generator=torch.Generator().manual_seed(0))}


def test_automatic_names_go_on_counting_and_pass_over_damage(tmp_path, caplog):
    unbroken = Job(**automatic(tmp_path, total_limit=2)).train(tmp_path).outcome()
    root = tmp_path / "checkpoints"
    assert sorted(os.listdir(root)) == ["checkpoint_10", "checkpoint_11"] and os.listdir(tmp_path) == ["checkpoints"]
    assert not pickles_in(root)
    flip(root / "checkpoint_11/state/optimizer_1.safetensors", -1)
    assert safeckpt.latest(root) == str(root / "checkpoint_10")
    job = Job(1, **automatic(tmp_path, total_limit=2)).resumed()
    assert_same(job.train(tmp_path).outcome(), unbroken)
    assert sorted(os.listdir(root)) == ["checkpoint_10", "checkpoint_12"] and "optimizer_1" in caplog.text
    assert job.accelerator.save_state() == root / "checkpoint_13"


def test_a_run_that_does_not_load_cannot_rotate_out_the_one_before(tmp_path):
    with pytest.raises(FileNotFoundError, match="holds no checkpoint"):
        Job(**automatic(tmp_path)).resumed()
    Job(**automatic(tmp_path, total_limit=1)).train(tmp_path)
    with pytest.raises(ValueError, match="checkpoint_11 already exists"):
        Job(**automatic(tmp_path, total_limit=1)).accelerator.save_state()


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("named", [False, True])
def test_a_failed_save_leaves_the_one_before(tmp_path, monkeypatch, background, named):
    job = Job(plugin={"background": background}, **{} if named else automatic(tmp_path, total_limit=1))
    path, before = job.accelerator.save_state(tmp_path / "last"), job.outcome()
    job.train().plugin.wait()
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(os, "pwrite", full_disk)
        job.accelerator.save_state(tmp_path / "last")
        job.plugin.wait()
    assert_same(job.resumed(path).outcome(), before)
    assert not list(tmp_path.rglob("?safeckpt*"))


def test_a_folder_in_use_keeps_its_other_files_and_loses_stale_state(tmp_path, monkeypatch):
    Job(safe=False, tied=False).accelerator.save_state(tmp_path)
    (tmp_path / "log.txt").write_text("a")
    monkeypatch.chdir(tmp_path)
    job = Job(tied=False)
    for _ in range(2):
        job.train(epochs=job.loader.iteration + 1).accelerator.save_state(".")
    assert Path("log.txt").exists() and not pickles_in(tmp_path) and safeckpt.verify(".").ok
    assert_same(Job(1, tied=False).resumed(".").outcome(), job.outcome())


@needs("numpy", "1.25", "has a random state that Accelerate cannot load")
def test_a_stock_folder_and_the_way_back(tmp_path):
    def go_on(job, path):
        job.resumed(path)
        for batch in job.accelerator.skip_first_batches(job.loader, 3):
            job.step(batch)
        return job.outcome()

    Job(safe=False, tied=False, **SEEDED).train(tmp_path / "stock")
    expected = go_on(Job(1, safe=False, tied=False, **SEEDED), tmp_path / "stock/step_3")
    job = Job(1, tied=False, **SEEDED).resumed(tmp_path / "stock/step_3")
    job.accelerator.save_state(tmp_path / "ours")
    with pytest.raises(FileNotFoundError):
        Job(safe=False, tied=False).resumed(tmp_path / "ours")
    safeckpt.convert(tmp_path / "ours", tmp_path / "back", layout="stock")
    assert_same(go_on(Job(2, safe=False, tied=False, **SEEDED), tmp_path / "back"), expected)
    (tmp_path / "stock/step_3/optimizer_1.bin").unlink()
    with pytest.raises(safeckpt.MismatchError, match="optimizer_1"):
        job.resumed(tmp_path / "stock/step_3")


def test_a_run_begun_without_the_plugin_goes_on_exactly(tmp_path):
    stock = Job(safe=False, tied=False, **SEEDED, **automatic(tmp_path))
    for batch in stock.loader:
        stock.step(batch)
        if stock.progress.step == 3:
            stock.accelerator.save_state()
    job = Job(1, tied=False, **SEEDED, **automatic(tmp_path)).resumed()
    for batch in job.accelerator.skip_first_batches(job.loader, 3):
        job.step(batch)
    assert_same(job.outcome(), stock.outcome())
    assert job.accelerator.save_state().name == "checkpoint_1"


def test_custom_objects_must_match_and_the_scaler_comes_back(tmp_path):
    first, second = Job(), Job()
    first.accelerator.scaler, second.accelerator.scaler = (torch.amp.GradScaler("cpu", scale) for scale in (8, 2))
    first.accelerator.save_state(tmp_path)
    assert second.resumed(tmp_path).accelerator.scaler.get_scale() == 8
    second.accelerator.register_for_checkpointing(Progress())
    with pytest.raises(safeckpt.MismatchError, match="1 custom objects, and 2"):
        second.resumed(tmp_path)


def hooked(job, name):
    def save(models, weights, folder):
        os.makedirs(os.path.join(folder, os.path.dirname(name)), exist_ok=True)
        safeckpt.save(models[1], os.path.join(folder, name))
        weights.pop()

    def load(models, folder):
        safeckpt.load_into(models.pop(), os.path.join(folder, name))

    job.accelerator.register_save_state_pre_hook(save)
    job.accelerator.register_load_state_pre_hook(load)
    return job


@pytest.mark.parametrize("name", ["unet/inner/weights.safetensors", "model.safetensors"])
def test_the_users_hooks_run_and_their_files_are_checked(tmp_path, name):
    unbroken = hooked(Job(), name).train(tmp_path).outcome()
    assert "model_1" not in safeckpt.load(tmp_path / "step_3")
    assert_same(hooked(Job(1), name).resumed(tmp_path / "step_3").train().outcome(), unbroken)
    flip(tmp_path / "step_3" / name, -1)
    with pytest.raises(safeckpt.CorruptCheckpointError, match="has changed since"):
        hooked(Job(), name).resumed(tmp_path / "step_3")


def test_a_hook_that_trims_the_weights_and_one_that_fails(tmp_path):
    job = Job()
    with job.accelerator.register_save_state_pre_hook(lambda _, weights, __: weights[0].pop("0.bias")):
        job.accelerator.save_state(tmp_path / "a")
    with pytest.raises(safeckpt.MismatchError, match=r"0\.bias"):
        job.resumed(tmp_path / "a")
    job.accelerator.load_state(tmp_path / "a", strict=False)
    job.accelerator.register_save_state_pre_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        job.accelerator.save_state(tmp_path / "b")
    assert os.listdir(tmp_path) == ["a"]


def test_a_save_amid_accumulation_is_mentioned(tmp_path, caplog):
    job = Job(gradient_accumulation_steps=2)
    job.step(torch.rand(4, 4))
    job.accelerator.save_state(tmp_path)
    assert "Accumulated gradients" in caplog.text
    assert Job(gradient_accumulation_steps=2).resumed(tmp_path).accelerator.step == 1


def test_a_peft_model_is_saved_whole_and_save_model_may_follow(tmp_path):
    def prepared(model):
        accelerator = accelerate.Accelerator(cpu=True)
        SafeCheckpointPlugin().attach(accelerator)
        return accelerator, accelerator.prepare(model)

    (first, model), (second, other) = prepared(lora(1)), prepared(lora(2))
    first.save_state(tmp_path)
    first.save_model(model, tmp_path)
    with pytest.raises(safeckpt.CheckpointError, match="it is a training checkpoint"):
        second.save_model(other, tmp_path)
    second.load_state(tmp_path)
    assert_same(other.state_dict(), model.state_dict())

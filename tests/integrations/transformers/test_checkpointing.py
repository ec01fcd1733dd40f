import json
import math
import os
import shutil
import time

import pytest
import torch

import safeckpt
from safeckpt.training.writing import WriteJob
from tests.support.compare import assert_same
from tests.support.files import flip, full_disk
from tests.support.models import tiny
from tests.support.runs import steps_in
from tests.support.trainers import (
    MODELS,
    Plain,
    Rows,
    gpt2,
    lora,
    on,
    pickles_in,
    trained,
    trainer,
    transformers,
    weights,
)


def scores(*values):
    """A compute_metrics that gives these in turn, and then 9."""
    left = list(values)
    return lambda _: {"score": left.pop(0) if left else 9}


BEST = {"eval_strategy": "steps", "eval_steps": 4, "load_best_model_at_end": True, "metric_for_best_model": "score"}
BEST |= {"greater_is_better": False}


def test_a_checkpoint_is_whole_in_on_save_and_holds_no_pickle_and_no_token(tmp_path):
    seen = []
    look = on("on_save", lambda step: seen.append(safeckpt.verify(tmp_path / f"checkpoint-{step}").ok))
    made = trained(tmp_path, gpt2, callbacks=[look], hub_token="hf_secret", run_name="by hf_secret")
    made.save_model()
    assert seen == [True] * 5 and not pickles_in(tmp_path)
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and b"hf_secret" in path.read_bytes()]
    assert json.loads((tmp_path / "checkpoint-8/trainer_state.json").read_text())["global_step"] == 8
    assert json.loads((tmp_path / "training_args.json").read_text())["learning_rate"] == 0.02
    assert_same(weights(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "checkpoint-18")), weights(made))
    assert not [name for name in os.listdir(tmp_path) if name[0] in "._"]


DAMAGES = {
    "a flipped bit": lambda folder: flip(folder / "state/optimizer.safetensors", -3),
    "no optimizer": lambda folder: (folder / "state/optimizer.safetensors").unlink(),
    "no random state": lambda folder: (folder / "state/safeckpt_rng.safetensors").unlink(),
    "no manifest": lambda folder: (folder / "safeckpt_manifest.json").unlink(),
    "an altered trainer state": lambda folder: flip(folder / "trainer_state.json", 200),
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_true_passes_over_damage_and_a_path_raises(tmp_path, damage, caplog):
    unbroken = trained(tmp_path, save_total_limit=2)
    DAMAGES[damage](tmp_path / "checkpoint-18")
    with pytest.raises(safeckpt.CorruptCheckpointError, match="checkpoint-18"):
        trained(tmp_path, resume=tmp_path / "checkpoint-18")
    assert safeckpt.latest(tmp_path) == str(tmp_path / "checkpoint-16")
    assert_same(weights(trained(tmp_path, resume=True, seed=1, save_total_limit=1)), weights(unbroken))
    assert "2 steps are lost" in caplog.text and steps_in(tmp_path) == [18]
    assert os.listdir(tmp_path / "_safeckpt/set-aside") == ["checkpoint-18"]


def test_true_needs_a_checkpoint_and_latest_serves_both_launches(tmp_path):
    with pytest.raises(ValueError, match="No valid checkpoint found"):
        trained(tmp_path, resume=True)

    def die(step):
        if step == 10:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        trained(tmp_path, resume=safeckpt.latest(tmp_path), callbacks=[on("on_step_end", die)])
    resumed = trained(tmp_path, resume=safeckpt.latest(tmp_path), seed=1)
    assert_same(weights(resumed), weights(trained(tmp_path / "unbroken")))
    for step in steps_in(tmp_path):
        flip(tmp_path / f"checkpoint-{step}/model.safetensors", -1)
    with pytest.raises(safeckpt.CorruptCheckpointError, match="none of its 5"):
        trained(tmp_path, resume=True)


@pytest.mark.parametrize("background", [False, True])
def test_a_failed_save_leaves_the_one_before(tmp_path, monkeypatch, background):
    def fill(step):
        if step == 8:
            safeckpt.latest(tmp_path)
            monkeypatch.setattr(os, "pwrite", full_disk)

    with pytest.raises(OSError, match="No space"):
        trained(tmp_path, save_total_limit=1, background=background, callbacks=[on("on_step_end", fill)])
    assert os.listdir(tmp_path) == ["checkpoint-4"] and safeckpt.verify(tmp_path / "checkpoint-4").ok


def test_the_last_finite_checkpoint_stays(tmp_path):
    spoil = on("on_step_end", lambda step: step == 6 and made.model.head.bias.data.fill_(math.nan))
    made = trainer(tmp_path, save_total_limit=1, callbacks=[spoil])
    made.train()
    assert steps_in(tmp_path) == [4, 18] and safeckpt.latest(tmp_path).endswith("-4")


@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.parametrize(
    ("limit", "background", "kept"), [(2, False, [8, 18]), (3, True, [8, 16, 18]), (1, True, [8, 18])]
)
def test_the_best_model_is_kept_and_loaded(tmp_path, monkeypatch, kind, limit, background, kept):
    commit, at = WriteJob.__call__, {}
    monkeypatch.setattr(WriteJob, "__call__", lambda self: (time.sleep(0.1 * background), commit(self)))
    note = on("on_step_end", lambda step: at.update({step: weights(made)}))
    settings = {"compute_metrics": scores(5, 1), "callbacks": [note], "background": background}
    made = trainer(tmp_path, MODELS[kind], save_total_limit=limit, **settings | BEST)
    made.train()
    assert made.state.best_model_checkpoint == str(tmp_path / "checkpoint-8") and steps_in(tmp_path) == kept
    assert made.args.save_total_limit == limit
    assert_same(weights(made), at[8])
    assert json.loads((tmp_path / "checkpoint-8/trainer_state.json").read_text())["best_model_checkpoint"].endswith(
        "-8"
    )


def test_the_best_is_found_after_the_folder_has_moved(tmp_path):
    first = trained(tmp_path / "a", compute_metrics=scores(5, 1), **BEST)
    shutil.move(tmp_path / "a", tmp_path / "b")
    second = trained(tmp_path / "b", resume=tmp_path / "b/checkpoint-12", compute_metrics=scores(), seed=1, **BEST)
    assert_same(weights(second), weights(first))


def test_the_other_strategies(tmp_path):
    made = trained(tmp_path / "best", save_strategy="best", compute_metrics=scores(5, 6, 1), **BEST)
    assert steps_in(tmp_path / "best")[:2] == [4, 12] and made.state.best_model_checkpoint.endswith("-12")
    trained(tmp_path / "no", save_strategy="no")
    assert os.listdir(tmp_path / "no") == []


def test_save_only_model_cannot_be_resumed(tmp_path):
    made = trained(tmp_path, gpt2, save_only_model=True)
    assert list(safeckpt.load(tmp_path / "checkpoint-18")) == ["model"]
    assert_same(weights(type(made.model).from_pretrained(tmp_path / "checkpoint-18")), weights(made))
    with pytest.raises(safeckpt.MismatchError, match="save_only_model"):
        trained(tmp_path, gpt2, resume=True)


def test_a_new_run_in_a_used_folder_sets_the_old_one_aside(tmp_path):
    trained(tmp_path)
    trained(tmp_path, num_train_epochs=1)
    assert steps_in(tmp_path) == [4, 6] and steps_in(tmp_path / "_safeckpt/set-aside") == [4, 8, 12, 16, 18]


def test_another_model_or_base_is_refused(tmp_path):
    trained(tmp_path / "gpt2", gpt2, max_steps=4)
    with pytest.raises(safeckpt.MismatchError, match=r"Missing from the checkpoint.*h\.2"):
        trained(tmp_path / "gpt2", lambda: tiny("GPT2LMHeadModel", num_hidden_layers=3), resume=True)
    trained(tmp_path / "lora", lora, max_steps=4)
    with pytest.raises(safeckpt.MismatchError, match="another base model"):
        trained(tmp_path / "lora", lambda: lora(base_seed=8), resume=True)


def test_stateful_callbacks(tmp_path):
    def run(root, values, **settings):
        stopper = transformers.EarlyStoppingCallback(early_stopping_patience=2)
        settings |= {"restore_callback_states_from_checkpoint": True, "compute_metrics": scores(*values)}
        return trained(root, callbacks=[stopper], **settings | BEST).state.global_step

    assert run(tmp_path, [1]) == 12
    assert run(tmp_path, [], resume=tmp_path / "checkpoint-8") == 12


def test_files_from_callbacks_go_with_their_checkpoint_and_overwriting_ours_raises(tmp_path):
    write = on("on_save", lambda step: (tmp_path / f"checkpoint-{step}/samples.txt").write_text("a"))
    trained(tmp_path, save_total_limit=1, callbacks=[write])
    assert os.listdir(tmp_path) == ["checkpoint-18"] and (tmp_path / "checkpoint-18/samples.txt").exists()
    again = on("on_save", lambda step: made.model.save_pretrained(tmp_path / f"other/checkpoint-{step}"))
    made = trainer(tmp_path / "other", gpt2, callbacks=[again])
    with pytest.raises(safeckpt.CheckpointError, match="has changed it since the save"):
        made.train()


def test_a_loss_scale_is_restored(tmp_path):
    def with_scaler(**settings):
        made = trainer(tmp_path, max_steps=8, **settings)
        made.accelerator.scaler = torch.amp.GradScaler("cpu", growth_interval=1)
        return made

    (first := with_scaler()).train()
    (second := with_scaler(seed=1)).train(str(tmp_path / "checkpoint-4"))
    assert second.accelerator.scaler.get_scale() == first.accelerator.scaler.get_scale() > 2**17


def test_one_trainer_trains_twice_and_leaves_the_folder_free(tmp_path):
    made = trained(tmp_path, Plain, data=Rows(), model_init=True)
    first = weights(made)
    made.train(resume_from_checkpoint=str(tmp_path / "checkpoint-8"))
    assert_same(weights(made), first)


@pytest.mark.parametrize("steps", [6, 8])
def test_a_finished_run_that_is_started_again_stays_as_it_is(tmp_path, steps):
    settings = {"max_steps": steps, "lr_scheduler_type": "constant", "save_total_limit": 1}
    first, second = (trained(tmp_path, resume=safeckpt.latest(tmp_path), **settings) for _ in "ab")
    assert_same(weights(second), weights(first))
    assert steps_in(tmp_path) == [steps] == [second.state.global_step]
    second.args.run_name = "another"
    second.save_model(tmp_path / f"checkpoint-{steps}")
    assert safeckpt.verify(tmp_path / f"checkpoint-{steps}").ok


def test_starting_over_with_a_smaller_batch_starts_from_the_checkpoint(tmp_path):
    def run_out(step):
        if step == 6 and not seen:
            seen.append(step)
            raise RuntimeError("CUDA out of memory.")

    seen, starts = [], []
    trained(tmp_path, gpt2, max_steps=4)
    callbacks = [on("on_step_end", run_out), on("on_train_begin", lambda _: starts.append(weights(made)))]
    made = trainer(tmp_path, gpt2, max_steps=8, auto_find_batch_size=True, callbacks=callbacks)
    made.train(True)
    assert_same(starts[1], starts[0])


@pytest.mark.gpu
def test_gpu_resume(tmp_path):
    settings = {"use_cpu": False, "full_determinism": True, "fp16": True}
    unbroken = trained(tmp_path, gpt2, **settings)
    resumed = trained(tmp_path / "again", gpt2, resume=tmp_path / "checkpoint-8", seed=1, **settings)
    assert resumed.model.device.type == "cuda"
    assert_same(weights(resumed), weights(unbroken))

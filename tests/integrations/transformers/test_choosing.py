import json
import shutil

import pytest

import safeckpt
from tests.support.compare import assert_same
from tests.support.files import flip
from tests.support.trainers import Plain, gpt2, on, trained, trainer, weights

AS_IS = "SAFECKPT_RESUME_AS_IS"


@pytest.mark.parametrize("damaged", [None, "model.safetensors", "state/optimizer.safetensors", "trainer_state.json"])
def test_resume_starts_afresh_and_then_takes_the_newest_valid_checkpoint(tmp_path, damaged, caplog):
    unbroken, began = weights(trained(tmp_path, gpt2, resumes=True, neftune_noise_alpha=1)), []
    shutil.rmtree(tmp_path / "checkpoint-18")
    if damaged:
        flip(tmp_path / "checkpoint-16" / damaged, -1)
    callbacks = [on("on_train_begin", began.append)]
    resumed = trained(tmp_path, gpt2, resumes=True, seed=1, neftune_noise_alpha=1, callbacks=callbacks)
    assert began == [12 if damaged else 16] and ("4 steps are lost" in caplog.text) == bool(damaged)
    assert_same(weights(resumed), unbroken)


def test_it_raises_if_every_checkpoint_is_damaged(tmp_path):
    trained(tmp_path, max_steps=8)
    for step in (4, 8):
        flip(tmp_path / f"checkpoint-{step}/state/optimizer.safetensors", -1)
    with pytest.raises(safeckpt.CorruptCheckpointError, match="none of its 2 checkpoints"):
        trained(tmp_path, resumes=True)


def only_the_model(root):
    trained(root, max_steps=4, save_only_model=True)


def edited(root):
    trained(root, max_steps=4)
    state = json.loads((path := root / "checkpoint-4/trainer_state.json").read_text())
    path.write_text(json.dumps(state | {"save_steps": 1}))


def without_optimizer(root):
    trained(root, max_steps=4)
    (root / "checkpoint-4/state/optimizer.safetensors").unlink()


def stock_without_optimizer(root):
    trained(root, lambda: Plain(awkward=False), max_steps=4, safe=False)
    (root / "checkpoint-4/optimizer.pt").unlink()


@pytest.mark.parametrize("by_name", [False, True])
@pytest.mark.parametrize("prepare", [only_the_model, edited, without_optimizer, stock_without_optimizer])
def test_a_refusal_names_a_way_on_that_works(tmp_path, prepare, by_name, monkeypatch):
    prepare(tmp_path)
    path, began = tmp_path / "checkpoint-4", []

    def resume():
        made = trainer(tmp_path, lambda: Plain(awkward=prepare is not stock_without_optimizer), seed=1, max_steps=6)
        made.add_callback(
            on("on_train_begin", lambda step: began.append((step, made.model.head.bias.detach().clone())))
        )
        made.train(resume_from_checkpoint=path if by_name else True)
        return made

    monkeypatch.setenv(AS_IS, str(tmp_path / "checkpoint-8"))
    with pytest.raises(safeckpt.CheckpointError, match=f"set {AS_IS}={path} "):
        resume()
    monkeypatch.setenv(AS_IS, f"{path}/")
    steps = {int(state["step"]) for state in resume().optimizer.state.values()}
    assert steps == ({6} if prepare is edited else {2})
    assert_same(began, [(4, safeckpt.load(path / "model.safetensors")["head.bias"])])


def test_damaged_tensors_are_never_taken_as_they_are(tmp_path, monkeypatch):
    trained(tmp_path, max_steps=4)
    flip(tmp_path / "checkpoint-4/state/optimizer.safetensors", -1)
    monkeypatch.setenv(AS_IS, str(tmp_path / "checkpoint-4"))
    with pytest.raises(safeckpt.CorruptCheckpointError, match="checksum"):
        trained(tmp_path, resume=tmp_path / "checkpoint-4")

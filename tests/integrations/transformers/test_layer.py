import os
import pickle
from pathlib import Path

import pytest
import safetensors.torch
import torch

import safeckpt
from tests.ranks import ddp_trainers
from tests.support.cases import Launch, each_case_of
from tests.support.models import tiny
from tests.support.processes import python, run
from tests.support.runs import steps_in
from tests.support.trainers import (
    SafeCheckpointCallback,
    arguments,
    assert_resumes,
    gpt2,
    lora,
    trained,
    trainer,
    transformers,
)

Trainer = transformers.Trainer


def test_only_the_given_trainer_changes(tmp_path):
    before = dict(vars(Trainer))
    ours, other = trainer(tmp_path / "a"), trainer(tmp_path / "b", gpt2, safe=False, max_steps=4)
    other.train()
    assert type(other) is Trainer and dict(vars(Trainer)) == before and type(ours).__name__ == "Trainer"
    assert (tmp_path / "b/checkpoint-4/training_args.bin").exists()


def test_attach_and_add_callback(tmp_path):
    made = trainer(tmp_path, safe=False, max_steps=4)
    made.add_callback(SafeCheckpointCallback)
    with pytest.raises(safeckpt.CheckpointError, match=r"attach\(trainer\)"):
        made.train()
    SafeCheckpointCallback().attach(made)
    made.train()
    assert safeckpt.verify(tmp_path / "checkpoint-4").ok


def test_one_callback_serves_several_trainers(tmp_path):
    callback = SafeCheckpointCallback()
    for made in [trainer(tmp_path / name, safe=False, callbacks=[callback], max_steps=4) for name in "ab"]:
        made.train()
        assert safeckpt.verify(Path(made.args.output_dir, "checkpoint-4")).ok


def test_a_version_with_new_optional_arguments(tmp_path, monkeypatch):
    def decide(self, *args, **kwargs):
        if self.control.should_save:
            self._save_checkpoint(self.model, None, metrics={})

    monkeypatch.setattr(Trainer, "_save_checkpoint", lambda self, model, trial, metrics=None: pytest.fail())
    monkeypatch.setattr(Trainer, "_load_scaler", lambda self, checkpoint, *, strict=True: None)
    monkeypatch.setattr(Trainer, "_maybe_log_save_evaluate", decide)
    assert safeckpt.latest(trained(tmp_path, max_steps=4).args.output_dir).endswith("checkpoint-4")


def test_a_subclass_that_calls_the_loop_by_position(tmp_path):
    class Own(Trainer):
        def _inner_training_loop(self, batch_size=None, args=None, resume_from_checkpoint=None, **kwargs):
            return super()._inner_training_loop(batch_size, args, resume_from_checkpoint, **kwargs)

    trained(tmp_path, max_steps=4)
    made = trainer(tmp_path, safe=False, max_steps=8)
    made.__class__ = Own
    SafeCheckpointCallback().attach(made)
    steps = []
    step = made.training_step
    made.training_step = lambda *args: steps.append(made.state.global_step) or step(*args)
    made.train(resume_from_checkpoint=True)
    assert set(steps) == {4, 5, 6, 7}


def test_a_trainer_can_be_pickled(tmp_path):
    made = trainer(tmp_path)
    copy = pickle.loads(pickle.dumps(made))
    assert type(copy) is type(made)
    copy.train()
    assert safeckpt.verify(tmp_path / "checkpoint-4").unchecked == []


@pytest.mark.parametrize("method", [lambda self, model, trial, metrics: None, lambda self, trial, model: None])
def test_a_version_that_does_not_fit(tmp_path, monkeypatch, method):
    monkeypatch.setattr(Trainer, "_save_checkpoint", method)
    monkeypatch.delattr(Trainer, "_load_scaler")
    with pytest.raises(safeckpt.CheckpointError, match=r"does not fit transformers .*_load_scaler.*_save_checkpoint"):
        trainer(tmp_path)


def test_seq2seq(tmp_path):
    def model():
        return tiny("T5ForConditionalGeneration", decoder_start_token_id=0)

    class Built(transformers.Seq2SeqTrainer):
        def __init__(self, *, args, **rest):
            super().__init__(args=arguments(args.output_dir, transformers.Seq2SeqTrainingArguments), **rest)

    assert isinstance(assert_resumes(tmp_path, [8], model, cls=Built), transformers.Seq2SeqTrainer)


def test_a_subclasses_files_are_committed_with_the_checkpoint(tmp_path):
    class Own(Trainer):
        def _save(self, output_dir=None, state_dict=None):
            super()._save(output_dir, state_dict)
            Path(output_dir, "size.txt").write_text(str(os.path.getsize(f"{output_dir}/model.safetensors")))

        def _save_optimizer_and_scheduler(self, output_dir):
            super()._save_optimizer_and_scheduler(output_dir)
            safeckpt.save({"step": self.state.global_step}, f"{output_dir}/more.safetensors")

        def _save_checkpoint(self, model, trial):
            folder = Path(self.args.output_dir, f"checkpoint-{self.state.global_step}")
            folder.mkdir()
            (folder / "before.txt").touch()
            super()._save_checkpoint(model, trial)

    assert_resumes(tmp_path, [4], gpt2, cls=Own)
    folder = tmp_path / "unbroken/checkpoint-4"
    assert (folder / "before.txt").exists() and not (folder / "resume").exists()
    assert int((folder / "size.txt").read_text()) == (folder / "model.safetensors").stat().st_size
    (folder / "more.safetensors").unlink()
    assert not safeckpt.verify(folder).ok


@pytest.mark.parametrize("through_super", [False, True])
def test_a_subclass_that_saves_only_some_weights_still_resumes_whole(tmp_path, through_super):
    class Own(Trainer):
        def _save(self, output_dir=None, state_dict=None):
            part = {"head.bias": self.model.head.bias.detach()}
            if through_super:
                return super()._save(output_dir, part)
            return safetensors.torch.save_file(part, f"{output_dir}/model.safetensors")

    assert_resumes(tmp_path, [4], cls=Own)
    assert list(safetensors.torch.load_file(tmp_path / "4/checkpoint-8/model.safetensors")) == ["head.bias"]


def test_a_subclass_that_bypasses_the_layer_is_told_and_resumes(tmp_path, caplog):
    class Own(Trainer):
        def _save_checkpoint(self, model, trial):
            Trainer._save_checkpoint(self, model, trial)

    trained(tmp_path, lora, cls=Own, max_steps=4)
    assert "does not protect them" in caplog.text and torch.load(tmp_path / "checkpoint-4/optimizer.pt")["state"]
    assert trained(tmp_path, lora, resume=True, max_steps=8).state.global_step == 8


def test_each_trial_of_a_search_has_a_folder(tmp_path):
    class Own(Trainer):
        def _get_output_dir(self, trial):
            return f"{self.args.output_dir}/run-0"

    trained(tmp_path, cls=Own, max_steps=4)
    assert steps_in(tmp_path / "run-0") == [4] and steps_in(tmp_path) == []


def test_importing_safeckpt_imports_no_framework_and_a_missing_one_is_named():
    code = """
        import sys, pytest, safeckpt, safeckpt.integrations
        safeckpt.Checkpointer, safeckpt.convert
        assert not {"transformers", "accelerate", "lightning"} & set(sys.modules)
        for name in ("transformers", "accelerate", "lightning"):
            sys.modules[name] = sys.modules["lightning_fabric"] = None
            with pytest.raises(ImportError, match=f"pip install 'safeckpt.{name}.'"):
                __import__(f"safeckpt.integrations.{name}")
    """
    run(python(code))


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    return Launch(ddp_trainers, tmp_path_factory.mktemp("ranks"), ranks=3)


@pytest.mark.engines
@each_case_of(ddp_trainers, ranks=3)
def test_under_ddp(launch, name):
    launch.check(name)

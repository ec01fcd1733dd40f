import copy
import pickle
import weakref
import zipfile

import pytest
import torch

import safeckpt
from tests.integrations.conftest import fresh_accelerate  # noqa: F401
from tests.support.compare import assert_same

pytestmark = pytest.mark.filterwarnings("ignore")


def test_it_says_so_once_and_is_undone_by_the_last_uninstall(path, caplog):
    stock = torch.save, torch.load
    with safeckpt.install(resume=True) as first:
        kept, second = torch.save, safeckpt.install()
        assert torch.save is kept and pickle.loads(pickle.dumps(kept)) is kept
        first.uninstall()
        assert torch.save is kept
        second.uninstall()
    assert (torch.save, torch.load) == stock
    kept(1, path)
    assert zipfile.is_zipfile(path)
    assert [record.message.startswith("safeckpt is on (resume) for") for record in caplog.records] == [True]
    with pytest.raises(TypeError, match="no option 'resum'"):
        safeckpt.install(resum=True)


def test_every_trainer_gets_the_callback_once(tmp_path):
    from tests.support.trainers import SafeCheckpointCallback, trained, trainer

    commits = []
    with safeckpt.install(resume=True, on_commit=commits.append):
        trained(tmp_path, safe=False, max_steps=4)
        made = [trainer(tmp_path, safe=safe) for safe in (False, True, False)]
        SafeCheckpointCallback().attach(made[2])
    for each in made:
        assert sum(isinstance(callback, SafeCheckpointCallback) for callback in each.callback_handler.callbacks) == 1
        assert "save_state" not in vars(each.accelerator)
    assert [each.step for each in commits] == [4]
    trained(tmp_path, max_steps=8, lr_scheduler_type="constant", seed=2)
    made[1].train()
    assert [each.step for each in commits] == [4, 12, 16, 18]
    assert not isinstance(trainer(tmp_path, safe=False), type(made[0]))


def test_a_framework_that_does_not_fit_is_left_alone_unless_it_is_to_resume(tmp_path, monkeypatch, caplog):
    from tests.support.trainers import trainer, transformers

    monkeypatch.delattr(transformers.Trainer, "_load_scaler")
    with safeckpt.install():
        assert type(trainer(tmp_path, safe=False)) is transformers.Trainer
    assert "keeps its own checkpointing" in caplog.text
    with safeckpt.install(resume=True), pytest.raises(safeckpt.CheckpointError, match=r"does not fit.*resume off"):
        trainer(tmp_path, safe=False)


def test_every_accelerator_gets_the_plugin_once(tmp_path):
    from tests.support.accelerators import Job

    unbroken = Job(safe=False).train().outcome()
    with safeckpt.install():
        Job(safe=False).train(tmp_path)
        for safe in (False, True):
            assert_same(Job(1, safe=safe).resumed(tmp_path / "step_4").train().outcome(), unbroken)
        (job := Job(safe=False)).accelerator.save(job.models[0], tmp_path / "whole.pt")
        assert type(torch.load(tmp_path / "whole.pt", weights_only=False)) is torch.nn.Sequential


def test_the_next_accelerator_frees_the_models_of_a_dropped_one():
    accelerate = pytest.importorskip("accelerate")
    with safeckpt.install():
        model = weakref.ref(accelerate.Accelerator(cpu=True).prepare(torch.nn.Linear(1, 1)))
        accelerate.Accelerator(cpu=True)
    assert model() is None


def test_every_lightning_trainer_gets_the_plugin_and_the_callback_once(tmp_path, caplog):
    from tests.support.lightnings import Net, SafeCheckpointCallback, fit, outcome

    unbroken = outcome(fit(tmp_path / "unbroken", safe=False))
    with safeckpt.install(resume=True):
        for safe in (False, True):
            fit(root := tmp_path / str(safe), safe=safe, max_steps=7)
            assert safeckpt.inspect(root / "step=7.ckpt").format == "safeckpt"
            resumed = fit(root, safe=safe, seed=1)
            assert sum(isinstance(each, SafeCheckpointCallback) for each in resumed.callbacks) == 1
            assert resumed.ckpt_path and outcome(resumed)[1:] == unbroken[1:]

        def with_code():
            (model := Net()).hparams["key"] = copy.copy
            return model

        fit(tmp_path / "code", safe=False, model=with_code, max_steps=1)
        assert torch.load(tmp_path / "code/step=1.ckpt", weights_only=False)["hyper_parameters"]["key"] is copy.copy
        assert "is a pickle" in caplog.text
    with safeckpt.install(strict=True), pytest.raises(safeckpt.UnsupportedValueError, match="ignore="):
        fit(tmp_path / "strict", safe=False, model=with_code, saving={"every_n_epochs": 100})

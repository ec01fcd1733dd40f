import copy
import inspect
import pickle

import pytest
import safetensors.torch
import torch
from torch.utils.data import DataLoader

import safeckpt
from tests.ranks import ddp_accelerators, sharded_accelerators
from tests.support.accelerators import Job, SafeCheckpointPlugin, accelerate
from tests.support.cases import Launch, each_case_of
from tests.support.compare import assert_same
from tests.support.models import Tied, tiny

Accelerator = accelerate.Accelerator


@pytest.mark.parametrize("name", ["save_state", "load_state", "save_model", "save", "skip_first_batches"])
def test_signatures_are_kept(name):
    def shape(job):
        parameters = inspect.signature(getattr(job.accelerator, name)).parameters.values()
        return [(parameter.name, parameter.kind, parameter.default) for parameter in parameters]

    assert shape(Job()) == shape(Job(safe=False))


def test_attach_after_prepare_and_detach(tmp_path):
    job = Job(safe=False, tied=False)
    before = set(vars(job.accelerator)), type(job.loader)
    plugin = SafeCheckpointPlugin().attach(job.accelerator)
    with pytest.raises(safeckpt.CheckpointError, match="already"):
        SafeCheckpointPlugin().attach(job.accelerator)
    unbroken = job.train(tmp_path).outcome()
    assert isinstance(job.loader, DataLoader) and "save_state" not in vars(Accelerator(cpu=True))
    plugin.detach()
    assert (set(vars(job.accelerator)), type(job.loader)) == before
    assert (job.accelerator.save_state(tmp_path / "stock") / "optimizer.bin").exists()
    assert_same(Job(1, tied=False).resumed(tmp_path / "step_3").train().outcome(), unbroken)


def test_a_copy_is_a_plain_accelerator(tmp_path):
    job = Job()
    job.accelerator.save_state(tmp_path)
    job.resumed(tmp_path).accelerator._custom_objects.clear()
    for each in (pickle.loads(pickle.dumps(job.accelerator)), copy.copy(job.accelerator)):
        assert each.is_main_process and not vars(each).keys() & {"save_state", "__getstate__"}
    assert job.accelerator.save_state.__self__ is not job.accelerator


def test_a_version_that_does_not_fit():
    accelerator = Accelerator(cpu=True)
    del accelerator._custom_objects
    with pytest.raises(safeckpt.CheckpointError, match=r"does not fit accelerate .*_custom_objects"):
        SafeCheckpointPlugin().attach(accelerator)
    assert "save_state" not in vars(accelerator)


def test_save_model_and_save(tmp_path):
    accelerator, model = Job().accelerator, Tied()
    accelerator.save_model(model, tmp_path / "shards", max_shard_size=200)
    accelerate.load_checkpoint_in_model(fresh := Tied(), str(tmp_path / "shards"))
    assert_same(fresh.state_dict(), model.state_dict())
    accelerator.save_model(gpt2 := tiny("GPT2LMHeadModel"), tmp_path / "gpt2")
    assert_same(type(gpt2).from_pretrained(tmp_path / "gpt2").state_dict(), gpt2.state_dict())
    accelerator.save(model.state_dict(), tmp_path / "weights", safe_serialization=True)
    assert safetensors.torch.load_file(tmp_path / "weights").keys() == model.state_dict().keys()
    accelerator.save({"a": [torch.ones(2)]}, tmp_path / "any")
    assert_same(safeckpt.load(tmp_path / "any"), {"a": [torch.ones(2)]})
    assert safeckpt.verify(tmp_path / "any").unchecked == []


@pytest.fixture(scope="module")
def ddp(tmp_path_factory):
    return Launch(ddp_accelerators, tmp_path_factory.mktemp("ranks"), ranks=3)


@each_case_of(ddp_accelerators, ranks=3)
def test_under_ddp(ddp, name):
    ddp.check(name)


@pytest.fixture(scope="module")
def sharded(tmp_path_factory):
    return Launch(sharded_accelerators, tmp_path_factory.mktemp("ranks"))


@each_case_of(sharded_accelerators)
def test_under_deepspeed_and_fsdp(sharded, name):
    sharded.check(name)


def test_findings_are_logged_once_when_training_starts(caplog):
    job = Job()
    job.step(torch.rand(4, 4))
    assert not caplog.records
    job, teacher = Job(), torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Dropout()).eval()
    teacher.register_buffer("column", torch.rand(3, 3)[:, 0])
    job.accelerator.prepare(teacher)
    assert [record.getMessage()[:14] for record in caplog.records] == ["non-contiguous"]
    job.models[0].eval()
    for _ in range(3):
        job.step(torch.rand(4, 4))
    assert len(caplog.records) == 2 and "eval-mode-dropout: Dropout is off" in caplog.text

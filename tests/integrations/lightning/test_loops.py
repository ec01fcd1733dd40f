import copy
import functools
import multiprocessing

import pytest
import torch
from torch.utils.data import DataLoader

from tests.ranks import sharded_lightnings
from tests.support.cases import Launch, each_case_of
from tests.support.compare import assert_same
from tests.support.depth import THOROUGH
from tests.support.lightnings import Net, Stream, fit, lightning, outcome, shuffled
from tests.support.runs import Noisy, StatefulStream

pytestmark = pytest.mark.filterwarnings("ignore")
callbacks = lightning.pytorch.callbacks


def stateful(data, **options):
    return pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader(data, 4, **options)


class Manual(Net):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch):
        self.manual_backward(loss := super().training_step(batch))
        if self.trainer.fit_loop.total_batch_idx % 3 == 2:
            self.optimizers().step()
            self.optimizers().zero_grad()
        return {"loss": loss}


SETTINGS = {
    "manual accumulation": lambda: {"model": Manual, "val_check_interval": 1},
    "usual": dict,
    "by steps": lambda: {"max_epochs": -1, "max_steps": 13},
    "accumulation": lambda: {"accumulate_grad_batches": 2},
    "growing accumulation": lambda: {"callbacks": [callbacks.GradientAccumulationScheduler({1: 2})]},
    "validation within an epoch": lambda: {"val_check_interval": 2},
    "validation across epochs": lambda: {"val_check_interval": 3, "check_val_every_n_epoch": None},
    "within a step": lambda: {"val_check_interval": 1, "accumulate_grad_batches": 3},
    "plateau": lambda: {"model": functools.partial(Net, "valid")},
    "plateau of training": lambda: {"model": functools.partial(Net, "train_epoch")},
    "limited": lambda: {"limit_train_batches": 3},
    "reloaded": lambda: {"reload_dataloaders_every_n_epochs": 1},
    "own generator": lambda: {"data": lambda: shuffled(generator=torch.Generator().manual_seed(3))},
    "two loaders": lambda: {"data": lambda: [shuffled(), shuffled(8)]},
    "a list": lambda: {"data": lambda: iter_of(torch.arange(80.0).view(5, 4, 4))},
    "stream": lambda: {"data": lambda: DataLoader(Stream(), 4)},
    "stateful stream": lambda: {"data": lambda: stateful(StatefulStream(18))},
    "stateful": lambda: {"data": lambda: stateful(Noisy(18), shuffle=True)},
    "workers": lambda: {"data": lambda: shuffled(num_workers=2)},
    "persistent workers": lambda: dict.fromkeys(
        ("data", "checks"), functools.partial(shuffled, num_workers=1, persistent_workers=True)
    ),
    "bars": lambda: {"enable_progress_bar": True},
}
WHEN = {"step": None, "epoch": {}, "validation": {"save_on_train_epoch_end": False}}


def iter_of(batches):
    return type("Batches", (), {"__iter__": lambda _: iter(batches), "__len__": lambda _: len(batches)})()


@pytest.mark.parametrize("when", WHEN)
@pytest.mark.parametrize("name", SETTINGS)
def test_a_resume_from_any_checkpoint_equals_a_run_without_safeckpt(tmp_path, name, when, caplog):
    stock = outcome(fit(tmp_path / "stock", safe=False, saving=WHEN[when], **SETTINGS[name]()))
    assert_same(outcome(fit(tmp_path / "ours", saving=WHEN[when], **SETTINGS[name]())), stock)
    paths = [path for path in sorted((tmp_path / "ours").iterdir()) if int(path.stem[5:].split("-")[0]) < stock[1]]
    assert paths
    for path in paths if THOROUGH or len(paths) < 4 else paths[-6::2]:
        resumed = outcome(fit(tmp_path / path.stem, seed=1, resume=path, saving=WHEN[when], **SETTINGS[name]()))
        assert_same({path.name: resumed}, {path.name: stock})
    assert [record.message for record in caplog.records if record.name == "safeckpt"] == []


class Stop(callbacks.Callback):
    def __init__(self, step, error=None):
        self.step, self.error = step, error

    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == self.step and self.error:
            raise self.error
        trainer.should_stop |= trainer.global_step == self.step


class Quiet(Net):
    """Stopping runs the hooks of an epoch's end once more, and that cannot be taken back."""

    on_train_epoch_end = on_validation_epoch_end = on_train_batch_end = lambda *_: None


@pytest.mark.parametrize("step", [3, 5, 12])
@pytest.mark.parametrize("how", ["max_steps", "should_stop"])
def test_a_run_that_was_stopped_goes_on_within_its_epoch(tmp_path, how, step):
    unbroken = outcome(fit(tmp_path / "unbroken", model=Quiet))
    stop = {"max_steps": step} if how == "max_steps" else {"callbacks": [Stop(step)]}
    fit(tmp_path, model=Quiet, saving={}, **stop).save_checkpoint(tmp_path / "after.ckpt")
    for name in (f"step={step}", "after"):
        assert_same(outcome(fit(tmp_path / name, seed=1, model=Quiet, resume=tmp_path / f"{name}.ckpt")), unbroken)


def test_a_save_on_an_exception(tmp_path):
    unbroken = outcome(fit(tmp_path / "unbroken", model=Quiet))
    with pytest.raises(MemoryError):
        fit(tmp_path, model=Quiet, callbacks=[Stop(7, MemoryError), callbacks.OnExceptionCheckpoint(tmp_path)])
    assert_same(outcome(fit(tmp_path, seed=1, model=Quiet, resume=tmp_path / "on_exception.ckpt")), unbroken)


def test_a_hook_that_sums_up_a_list_does_not_stop_the_resume(tmp_path, caplog):
    class Collecting(Quiet):
        def on_train_start(self):
            self.losses = []

        def on_train_batch_end(self, outputs, *_):
            self.losses.append(outputs["loss"])

        def on_train_epoch_end(self):
            self.log("mean", torch.stack(self.losses).mean())
            self.losses.clear()

    unbroken = outcome(fit(tmp_path, model=Collecting))
    assert_same(outcome(fit(tmp_path / "next", model=Collecting, resume=tmp_path / "step=5.ckpt")), unbroken)
    assert "on_train_epoch_end raised" in caplog.text


def test_the_callback_works_with_lightnings_own_files_and_without_it_they_still_load(tmp_path):
    unbroken = outcome(fit(tmp_path, plugins=[]))
    assert "safeckpt" in torch.load(tmp_path / "step=7.ckpt", weights_only=True)
    assert_same(outcome(fit(tmp_path / "a", seed=1, plugins=[], resume=tmp_path / "step=7.ckpt")), unbroken)
    assert fit(tmp_path / "b", safe=False, resume=tmp_path / "step=7.ckpt").global_step == 15


def test_the_trainer_can_be_copied_while_it_trains(tmp_path):
    copies = []
    copying = callbacks.LambdaCallback(on_train_batch_start=lambda trainer, *_: copies.append(copy.deepcopy(trainer)))
    assert_same(outcome(fit(tmp_path, callbacks=[copying], max_steps=2)), outcome(fit(tmp_path, max_steps=2)))
    assert [each.global_step for each in copies] == [0, 1]


def test_nothing_of_ours_stays_on_the_trainer(tmp_path):
    before = multiprocessing.active_children()
    trainer = fit(tmp_path, data=lambda: shuffled(num_workers=1, persistent_workers=True))
    assert multiprocessing.active_children() == before
    assert type(trainer.train_dataloader) is DataLoader
    assert not vars(trainer.fit_loop.epoch_loop).keys() & {"reset", "on_run_start", "on_advance_end"}


def test_a_version_that_does_not_fit(tmp_path, monkeypatch):
    monkeypatch.delattr(lightning.pytorch.loops._FitLoop, "_load_combined_loader_states")
    with pytest.raises(RuntimeError, match=r"does not fit lightning .*_load_combined_loader_states"):
        fit(tmp_path)


@pytest.fixture(scope="module")
def two(tmp_path_factory):
    return Launch(sharded_lightnings, tmp_path_factory.mktemp("ranks"))


@each_case_of(sharded_lightnings)
def test_on_two_ranks(two, name):
    two.check(name)


@pytest.fixture(scope="module")
def three(two):
    return Launch(sharded_lightnings, two.folder, ranks=3)


@pytest.mark.slow
@each_case_of(sharded_lightnings, ranks=3)
def test_on_three_ranks(three, name):
    three.check(name)

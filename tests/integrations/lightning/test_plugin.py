import argparse
import copy
import dataclasses
import errno
import functools
import os
import time
from pathlib import Path

import pytest
import torch
from omegaconf import OmegaConf
from torch import nn
from torch.utils.data import DataLoader

import safeckpt
from safeckpt.api import saving
from tests.support.compare import assert_same
from tests.support.files import flip
from tests.support.models import Tied

lightning = pytest.importorskip("lightning")

from lightning.fabric.utilities import AttributeDict  # noqa: E402
from lightning.pytorch.callbacks import ModelCheckpoint  # noqa: E402

from safeckpt.integrations.lightning import SafeCheckpointCallback, SafeCheckpointIO  # noqa: E402


@dataclasses.dataclass(frozen=True)
class Sizes:
    widths: tuple
    root: Path


class Module(lightning.LightningModule):
    def __init__(self, rate=0.01, settings=None):
        super().__init__()
        self.save_hyperparameters(logger=False)
        self.net = Tied()

    def training_step(self, batch):
        self.log("loss", loss := self.net(batch).square().mean())
        return loss

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), self.hparams.get("rate", 0.01))
        return [optimizer], [torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 3])]


def fit(root, module=None, *, epochs=4, plugin=SafeCheckpointIO, resume=None, package=lightning, **checkpointing):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}
    callbacks = [ModelCheckpoint(root, "{epoch}", **checkpointing)]
    trainer = package.Trainer(max_epochs=epochs, plugins=plugin and [plugin()], callbacks=callbacks, **quiet)
    trainer.fit(module or Module(), DataLoader(torch.arange(12) % 10, 4), ckpt_path=resume)
    return trainer


@pytest.mark.parametrize("background", [False, True])
def test_model_checkpoint_and_ckpt_path(tmp_path, background):
    settings = {"monitor": "loss", "save_top_k": 2, "save_last": True}
    settings["plugin"] = lambda: SafeCheckpointIO(background=background)
    unbroken = fit(tmp_path / "a", **settings)
    assert sorted(os.listdir(tmp_path / "a")) == ["epoch=2.ckpt", "epoch=3.ckpt", "last.ckpt"]
    assert safeckpt.inspect(tmp_path / "a/last.ckpt").format == "safeckpt"
    torch.manual_seed(0)
    fit(tmp_path / "b", epochs=2, **settings)
    assert_same(fit(tmp_path / "b", resume="last", **settings).model.state_dict(), unbroken.model.state_dict())


def test_a_stock_file_resumes_and_damage_raises(tmp_path):
    stock = fit(tmp_path, plugin=None, save_top_k=-1)
    resumed = fit(tmp_path / "ours", resume=tmp_path / "epoch=1.ckpt")
    assert_same(resumed.model.state_dict(), stock.model.state_dict())
    flip(tmp_path / "ours/epoch=3.ckpt", -1)
    with pytest.raises(safeckpt.CorruptCheckpointError):
        fit(tmp_path / "ours", resume=tmp_path / "ours/epoch=3.ckpt")


def test_hyperparameters_through_load_from_checkpoint(tmp_path):
    settings = {
        "sizes": [Sizes((1, 2), Path("a"))],
        "args": argparse.Namespace(a=None),
        "more": AttributeDict(dtype=torch.bfloat16),
        "config": OmegaConf.create({"a": 1, "b": "${a}"}),
    }
    trained = fit(tmp_path, Module(0.5, settings), epochs=1).model
    module = Module.load_from_checkpoint(tmp_path / "epoch=0.ckpt")
    assert module.hparams == {"rate": 0.5, "settings": settings} and module.hparams.settings["more"].dtype
    assert_same(module.state_dict(), trained.state_dict())


def test_an_omegaconf_as_all_hyperparameters(tmp_path):
    class Configured(Module):
        def __init__(self, config):
            lightning.LightningModule.__init__(self)
            self.save_hyperparameters(config, logger=False)
            self.net = Tied()

    fit(tmp_path, Configured(config := OmegaConf.create({"rate": 0.1})), epochs=1)
    checkpoint = SafeCheckpointIO().load_checkpoint(tmp_path / "epoch=0.ckpt")
    assert (checkpoint["hyper_parameters"], checkpoint["hparams_type"]) == (config, type(config))


@pytest.mark.filterwarnings("ignore:Attribute 'settings'")
def test_classes_partials_and_modules_come_back(tmp_path):
    shared = nn.Conv1d(2, 2, 1)
    modules = nn.Sequential(shared, nn.BatchNorm1d(2), nn.Softmax(1), shared).eval()
    settings = {
        "optimizer": torch.optim.SGD,
        "scheduler": functools.partial(torch.optim.lr_scheduler.StepLR, step_size=3),
        "activation": nn.functional.gelu,
        "modules": [modules, nn.LSTM(3, 2), nn.CrossEntropyLoss(torch.rand(3), label_smoothing=0.1)],
    }
    fit(tmp_path, Module(settings=settings), epochs=1)
    loaded = Module.load_from_checkpoint(tmp_path / "epoch=0.ckpt").hparams.settings
    assert (loaded["optimizer"], loaded["activation"]) == (torch.optim.SGD, nn.functional.gelu)
    assert (loaded["scheduler"].func, loaded["scheduler"].keywords) == (settings["scheduler"].func, {"step_size": 3})
    rows, labels = torch.rand(1, 2, 3), torch.tensor([0, 2])
    for old, new, inputs in zip(
        settings["modules"], loaded["modules"], ([rows], [rows], [rows[0], labels]), strict=True
    ):
        assert_same(copy.deepcopy(new)(*inputs), old(*inputs))
    assert loaded["modules"][0][0] is loaded["modules"][0][3]


@pytest.mark.filterwarnings("ignore:Attribute 'settings'")
def test_code_is_refused_and_a_module_with_hooks_is_left_out(tmp_path, caplog):
    with pytest.raises(safeckpt.UnsupportedValueError, match=r"hyper_parameters\.settings.*ignore="):
        fit(tmp_path, Module(settings=os.getcwd))
    (hooked := nn.ReLU()).register_forward_hook(print)
    fit(tmp_path, Module(settings=hooked), epochs=2)
    assert safeckpt.load(tmp_path / "epoch=1.ckpt")["hyper_parameters"] == {"rate": 0.01}
    assert caplog.text.count("'settings' is left out") == 1
    assert Module.load_from_checkpoint(tmp_path / "epoch=1.ckpt", settings=hooked).hparams.settings
    assert "'settings' was not saved" in caplog.text


@pytest.mark.parametrize("attributes", [{"forward": nn.functional.relu}, {"_forward_hooks": {0: nn.functional.relu}}])
def test_a_file_cannot_give_a_module_other_code(path, attributes):
    safeckpt.save({"hyper_parameters": {"net": {"safeckpt:module": nn.Tanh, **attributes}}}, path)
    with pytest.raises(safeckpt.UnsupportedValueError, match=r"hides a method|has hooks"):
        SafeCheckpointIO().load_checkpoint(path)


def test_hyperparameters_as_the_first_release_stored_them(path):
    sizes = {"safeckpt:class": f"{Sizes.__module__}:Sizes", "widths": (1,), "root": Path("a")}
    more = {"safeckpt:class": f"{AttributeDict.__module__}:AttributeDict", "sizes": [sizes]}
    safeckpt.save({"hyper_parameters": {"more": more}}, path)
    assert SafeCheckpointIO().load_checkpoint(path)["hyper_parameters"]["more"].sizes == [Sizes((1,), Path("a"))]


def test_load_from_checkpoint_takes_a_file_object_and_a_url(tmp_path):
    trained = fit(tmp_path, epochs=1)
    trained.save_checkpoint("memory://lightning/a.ckpt")
    with open(tmp_path / "epoch=0.ckpt", "rb") as file:
        for source in (file, "memory://lightning/a.ckpt"):
            assert_same(Module.load_from_checkpoint(source).state_dict(), trained.model.state_dict())
    assert torch.load is torch.serialization.load


@pytest.mark.parametrize("background", [False, True])
def test_a_folder_that_cannot_be_written_raises_and_keeps_the_file_before(tmp_path, monkeypatch, background):
    real = os.open

    def refusing(path, flags, *rest, **options):
        if flags & os.O_CREAT and (tmp_path / "epoch=0.ckpt").exists():
            raise PermissionError(errno.EACCES, "Permission denied", path)
        return real(path, flags, *rest, **options)

    monkeypatch.setattr(os, "open", refusing)  # root may write anywhere
    with pytest.raises(PermissionError, match="epoch=1"):
        fit(tmp_path, plugin=lambda: SafeCheckpointIO(background=background))
    assert os.listdir(tmp_path) == ["epoch=0.ckpt"]


def test_the_older_package_takes_it_too():
    plugin = SafeCheckpointIO()
    older = pytest.importorskip("pytorch_lightning")
    assert (
        older.Trainer(plugins=[plugin], callbacks=[SafeCheckpointCallback()], logger=False).strategy.checkpoint_io
        is plugin
    )


def test_a_slow_background_save_keeps_its_name_and_no_link_dangles(tmp_path, monkeypatch):
    store, dangling = saving.store_file, []

    def slowly(*args, **options):
        time.sleep(0.2)
        dangling.extend(path for path in tmp_path.rglob("*.ckpt") if not path.exists())
        store(*args, **options)

    monkeypatch.setattr(saving, "store_file", slowly)
    settings = {"plugin": lambda: SafeCheckpointIO(background=True), "epochs": 1, "every_n_train_steps": 1}
    fit(tmp_path / "all", save_top_k=-1, monitor="loss", **settings)
    assert [safeckpt.load(path)["global_step"] for path in sorted((tmp_path / "all").iterdir())] == [2, 3, 1]
    fit(tmp_path / "linked", save_top_k=-1, save_last="link", **settings)
    assert not dangling and (tmp_path / "linked/last.ckpt").is_symlink()


def test_a_url():
    plugin, url = SafeCheckpointIO(), "memory://lightning/last.ckpt"
    plugin.save_checkpoint({"epoch": 3}, url)
    assert plugin.load_checkpoint(url) == {"epoch": 3}
    plugin.remove_checkpoint(url)
    with pytest.raises(FileNotFoundError):
        plugin.load_checkpoint(url)

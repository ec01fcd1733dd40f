import os
import shutil

import pytest
import torch

import safeckpt
from tests.support.compare import assert_same
from tests.support.files import flip
from tests.support.lightnings import Net, fit, lightning, outcome

pytestmark = pytest.mark.filterwarnings("ignore")


def test_it_starts_afresh_and_then_takes_the_newest_valid_checkpoint(tmp_path, caplog):
    unbroken = outcome(fit(tmp_path / "unbroken", resume=True))
    fit(run := tmp_path / "run", max_steps=10)
    flip(run / "step=10.ckpt", -1)
    os.truncate(run / "step=9.ckpt", 100)
    diverged = safeckpt.load(run / "step=8.ckpt")
    diverged["state_dict"]["layers.0.bias"][1] = torch.nan
    safeckpt.save(diverged, run / "step=8.ckpt")
    os.utime(run / "step=2.ckpt")  # as after a copy
    assert_same(outcome(fit(run, seed=1, resume=True)), unbroken)
    assert all(word in caplog.text for word in ("checksum", "cut short", "NaN", "step=7.ckpt is the newest valid"))


def test_it_looks_in_the_folders_of_earlier_launches(tmp_path):
    settings = {"default_root_dir": tmp_path, "logger": True, "resume": True}
    fit(None, max_steps=4, **settings)
    fit(None, seed=1, max_steps=7, model=Net, **settings)
    assert sorted(os.listdir(tmp_path / "lightning_logs/version_1/checkpoints")) == [
        f"step={n}.ckpt" for n in (5, 6, 7)
    ]


def test_a_stock_file_counts_unless_it_is_damaged(tmp_path, caplog):
    fit(tmp_path, safe=False, max_steps=5)
    os.truncate(tmp_path / "step=5.ckpt", 3000)
    assert fit(tmp_path, resume=True, max_steps=6).ckpt_path.endswith("step=4.ckpt")


def test_it_never_starts_over_beside_checkpoints_that_it_cannot_use(tmp_path):
    fit(tmp_path, max_steps=1, saving={"save_weights_only": True})
    shutil.copy(tmp_path / "step=1.ckpt", tmp_path / "last.ckpt")
    with pytest.raises(safeckpt.MismatchError, match=r"save_weights_only.*move them away"):
        fit(tmp_path, resume=True)
    flip(tmp_path / "last.ckpt", -1)
    with pytest.raises(safeckpt.CorruptCheckpointError, match=r"(?s)None of the 2 .*checksum.*move them away"):
        fit(tmp_path, resume=True)


def test_a_version_that_the_script_has_named_is_a_run_of_its_own(tmp_path):
    def ckpt_path(version):
        logger = lightning.pytorch.loggers.CSVLogger(tmp_path, version=version)
        return fit(None, logger=logger, resume=True, max_steps=1).ckpt_path

    assert [ckpt_path(version) is None for version in (0, 1, 1)] == [True, True, False]

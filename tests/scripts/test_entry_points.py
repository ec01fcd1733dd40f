"""Entry points that ship in packages, unchanged under `safeckpt run`: killed in mid-run, and started again."""

import json
import os
import signal
import subprocess
import sys
import time

import pytest
import torch

import safeckpt
from tests.support.compare import assert_same
from tests.support.processes import environment

pytestmark = pytest.mark.scripts
LOOPBACK = "--nnodes 1 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1 --nproc-per-node 2"


def launch(command, folder, *, kill_at=None, flags=("--resume", "--strict")):
    """Returns its output. With `kill_at`, all its processes get SIGKILL once a path matches that pattern."""
    folder.mkdir(exist_ok=True)
    variables = environment(HF_HOME=str(folder / "cache"), HF_HUB_OFFLINE="1", HF_DATASETS_OFFLINE="1")
    with open(folder / "log", "w+") as log:
        command = [sys.executable, "-m", "safeckpt", "run", *flags, sys.executable, *command]
        process = subprocess.Popen(command, cwd=folder, env=variables, stdout=log, stderr=log)
        while process.poll() is None:
            if kill_at and any(folder.glob(kill_at)):
                parent = pytest.importorskip("psutil").Process(process.pid)
                for each in (*parent.children(recursive=True), parent):
                    each.kill()
                process.wait()
            time.sleep(0.002)
        log.seek(0)
        output = log.read()
    assert process.returncode == (-signal.SIGKILL if kill_at else 0), output[-5000:]
    return output


def times_of(paths):
    return {path: os.stat(path).st_mtime_ns for path in paths}


def assert_trainer_resumes(command, tmp_path, last):
    launch(command, tmp_path / "unbroken")
    launch(command, run := tmp_path / "killed", kill_at="out/checkpoint-10")
    before = times_of(run.glob("out/checkpoint-*/model.safetensors"))
    assert not (run / f"out/checkpoint-{last}").exists()
    assert "not exact" not in launch(command, run)
    assert times_of(before) == before  # so it has not started over
    for name in ("out/model.safetensors", f"out/checkpoint-{last}/state/optimizer.safetensors"):
        assert_same(safeckpt.load(run / name), safeckpt.load(tmp_path / "unbroken" / name))


def trl_arguments(tmp_path, language_model, *columns):
    from tests.support.texts import rows

    (data := tmp_path / "data").mkdir()
    (data / "train.jsonl").write_text("\n".join(map(json.dumps, rows(50, *columns))))
    usual = "--output_dir out --max_steps 60 --save_steps 5 --use_cpu --bf16 false --report_to none --max_length 16"
    return [
        "--model_name_or_path",
        language_model,
        "--dataset_name",
        str(data),
        *usual.split(),
        "--learning_rate",
        "0.01",
    ]


@pytest.mark.slow
def test_the_trl_command(tmp_path, language_model):
    command = ["-c", "from trl.cli import main; main()", "sft", *trl_arguments(tmp_path, language_model, "text")]
    assert_trainer_resumes(command, tmp_path, 60)


@pytest.mark.slow
def test_trls_dpo_script_under_torchrun(tmp_path, language_model):
    given = trl_arguments(tmp_path, language_model, "prompt", "chosen", "rejected")
    script = ["-m", "trl.scripts.dpo", *given, "--sync_ref_model", "--ref_model_sync_steps", "3"]
    assert_trainer_resumes(["-m", "torch.distributed.run", *LOOPBACK.split(), *script], tmp_path, 60)


CLI = """
import torch
from lightning.pytorch.cli import LightningCLI, OptimizerCallable
from lightning.pytorch.demos.boring_classes import BoringDataModule, DemoModel

class Model(DemoModel):
    def __init__(self, activation: torch.nn.Module, optimizer: OptimizerCallable = torch.optim.AdamW):
        super().__init__(out_dim=4)
        self.save_hyperparameters()
        self.activation, self.optimizer = activation, optimizer

    def forward(self, rows):
        return self.activation(self.l1(rows))

    def configure_optimizers(self):
        return self.optimizer(self.parameters())

class Data(BoringDataModule):
    def train_dataloader(self):
        return torch.utils.data.DataLoader(self.random_train, 2, shuffle=True)

if __name__ == "__main__":
    LightningCLI(Model, Data, seed_everything_default=0)
"""
SAVING = {
    "class_path": "ModelCheckpoint",
    "init_args": {"every_n_train_steps": 7, "save_top_k": -1, "filename": "{step}"},
}


@pytest.mark.parametrize("devices", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_lightnings_cli(tmp_path, devices):
    (script := tmp_path / "train.py").write_text(CLI)
    trainer = ["--trainer.max_steps=210", f"--trainer.devices={devices}", f"--trainer.callbacks={json.dumps([SAVING])}"]
    command = [script, "fit", "--model.activation=torch.nn.Dropout", "--trainer.accelerator=cpu", *trainer]

    def weights(folder, version):
        return safeckpt.load(folder / f"lightning_logs/version_{version}/checkpoints/step=210.ckpt")["state_dict"]

    launch(command, tmp_path / "unbroken")
    launch(command, run := tmp_path / "killed", kill_at="lightning_logs/version_0/checkpoints/step=7.ckpt")
    assert "Restored all states" in launch(command, run)
    assert_same(weights(run, 1), weights(tmp_path / "unbroken", 0))
    if devices == 1:
        launch(
            [*command, f"--ckpt_path={run}/lightning_logs/version_0/checkpoints/step=7.ckpt"],
            tmp_path / "named",
            flags=(),
        )
        assert_same(weights(tmp_path / "named", 0), weights(run, 1))


def test_the_cli_reads_our_files_once_the_adapter_is_imported(tmp_path, monkeypatch):
    from lightning.pytorch.cli import LightningCLI

    from safeckpt.integrations.lightning import SafeCheckpointIO

    (tmp_path / "their_script.py").write_text(CLI)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["train.py"])
    from their_script import Data, Model

    given = ["fit", "--model.activation=torch.nn.Dropout", "--model.activation.p=0.25", "--trainer.max_steps=2"]
    first = LightningCLI(Model, Data, args=given, trainer_defaults={"plugins": [SafeCheckpointIO()]})
    path = first.trainer.checkpoint_callback.best_model_path
    assert safeckpt.inspect(path).format == "safeckpt" and Model.load_from_checkpoint(path).activation.p == 0.25
    second = LightningCLI(Model, Data, args=[*given[:2], "--trainer.max_steps=4", f"--ckpt_path={path}"])
    assert (second.model.activation.p, second.trainer.global_step) == (
        0.25,
        4,
    ) and torch.load is torch.serialization.load

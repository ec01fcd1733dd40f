from pathlib import Path

import torch

import safeckpt
from safeckpt.distributed.rank_groups import DEFAULT_TIMEOUT
from safeckpt.runs.named_dir import NamedDir
from safeckpt.runs.retention import Retention
from safeckpt.training.request import SaveRequest
from safeckpt.training.run import Run, RunOptions


def save(folder, state):
    with Run(RunOptions(False, DEFAULT_TIMEOUT, None)) as run:
        run.open(NamedDir(str(folder)))
        with run.saving(0):
            run.commit(SaveRequest(state), Retention())


def test_the_replaced_checkpoints_files_go_and_the_users_stay(tmp_path):
    save(folder := tmp_path / "last", {"model": {"w": torch.ones(2)}, "ema": {"w": torch.ones(2)}})
    Path(folder, "notes.txt").write_text("mine")
    save(folder, {"ema": {"w": torch.zeros(2)}})
    assert not (folder / "model.safetensors").exists()  # which from_pretrained would take for the new weights
    assert (folder / "notes.txt").read_text() == "mine" and list(safeckpt.load(folder)) == ["ema"]

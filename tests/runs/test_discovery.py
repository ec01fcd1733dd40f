"""No run starts from scratch in silence beside what looks like a checkpoint."""

import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp

import safeckpt
from tests.support.runs import resumed, save_steps, small_state, steps_in

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def write(root, name):
    (path := root / name).parent.mkdir(parents=True, exist_ok=True)
    if name.endswith("/"):
        dcp.save({"w": torch.ones(2)}, checkpoint_id=path)
    else:
        torch.save({"w": torch.ones(2)}, path)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("ckpt.pt", ["ckpt.pt", "load_into"]),
        ("last.ckpt", ["last.ckpt", "load_into"]),
        ("checkpoints/epoch=3-step=90.ckpt", ["epoch=3-step=90.ckpt"]),
        ("model_best.pth.tar", ["model_best.pth.tar"]),
        ("lightning_logs/version_0/checkpoints/epoch=1.ckpt", ["epoch=1.ckpt"]),
        ("ckpts/100/model.pt", ["100/model.pt"]),
        ("checkpoint.tar", ["checkpoint.tar"]),
        ("checkpoints/checkpoint_0/model.pt", ["checkpoint_0"]),
        ("step_100/model.pt", ["step_100"]),
        ("checkpoint-9/actor/", ["checkpoint-9", "DCP", "load_into"]),
        ("checkpoints/step-9/", ["step-9", "DCP"]),
        ("./", ["one checkpoint", "load_into"]),
        ("tag9/mp_rank_00_model_states.pt", ["tag9", "DeepSpeed", "load_into"]),
        ("iter_0000009/mp_rank_00/model_optim_rng.pt", ["iter_0000009", "Megatron"]),
        ("set-aside/checkpoint-9/model.safetensors", ["set-aside", "move it back"]),
    ],
)
def test_a_warning_names_it_and_the_way_on(tmp_path, caplog, name, words):
    write(tmp_path, name)
    caplog.clear()
    before = sorted(tmp_path.rglob("*"))
    assert safeckpt.latest(tmp_path) is None and resumed(tmp_path) == (0, -1)
    with safeckpt.Checkpointer(tmp_path, small_state()) as ckpt:
        ckpt.maybe_save(1)
    assert [all(word in message for word in words) for message in caplog.messages] == [True] * 3
    assert "half written" not in caplog.text and sorted(tmp_path.rglob("*")) == before


def test_in_a_store(bucket, caplog):
    bucket.put("run/tag9/mp_rank_00_model_states.pt", b"x")
    assert resumed(bucket / "run", storage_options=bucket.options) == (0, -1) and "DeepSpeed wrote it" in caplog.text


def test_logs_and_data_are_no_checkpoints(tmp_path, caplog):
    for name in ("train.bin", "log.txt", "logs/events.out.tfevents.1", "training_args.bin", "data/tokens.pt"):
        write(tmp_path, name)
    assert resumed(tmp_path) == (0, -1) and not caplog.records


def test_another_tools_folder_is_neither_damage_nor_in_the_way(tmp_path, caplog, cli):
    write(tmp_path, "checkpoint-9/mp_rank_00/model_optim_rng.pt")
    assert all(
        (told := cli(name, tmp_path)).status == 2 and "Megatron" in told.err for name in ("latest", "doctor", "list")
    )
    save_steps(tmp_path, [5, 6], keep_last=1)
    assert resumed(tmp_path) == (6, 6) and steps_in(tmp_path) == [6, 9] and "passed over" in caplog.messages[-1]
    assert (told := cli("doctor", tmp_path)).status == 0 and "Megatron" in told.out


def test_a_trainer_quarantines_another_tools_folder_that_is_in_the_way(tmp_path, caplog):
    from tests.support.trainers import trained

    write(tmp_path, "checkpoint-4/")
    trained(tmp_path, max_steps=8, save_total_limit=1)
    assert (tmp_path / "_safeckpt/set-aside/checkpoint-4/.metadata").exists() and "quarantined" in caplog.text


def test_a_resume_goes_on_from_folders_that_a_script_has_named(tmp_path, caplog):
    save_steps(tmp_path, [5])
    (tmp_path / "checkpoint-5").rename(tmp_path / "epoch_5")
    assert resumed(tmp_path) == (5, 5) and "counts epochs" in caplog.text
    save_steps(tmp_path, [6])
    assert resumed(tmp_path) == (6, 6) and (tmp_path / "epoch_5").exists()


def test_the_folder_that_retention_has_emptied_is_no_problem(tmp_path, cli):
    save_steps(tmp_path, [1])
    (tmp_path / "checkpoint-1/eval.json").write_text("{}")
    save_steps(tmp_path, [2], keep_last=1)
    assert (told := cli("doctor", tmp_path, "--json")).status == 0 and len(told.json["checkpoints"]) == 1
    shutil.copytree(tmp_path / "checkpoint-1", tmp_path / "checkpoint-3")  # which can only be a save that was cut off
    assert cli("doctor", tmp_path).status == 1

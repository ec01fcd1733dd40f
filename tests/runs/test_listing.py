import os
import shutil
from datetime import datetime, timedelta, timezone

import safeckpt
from tests.api.test_latest import save_as_a_trainer
from tests.support.files import flip
from tests.support.processes import python, run
from tests.support.runs import resumed, save_steps, small_state
from tests.training.test_committed import bytes_in


def test_it_lists_each_oldest_first(tmp_path, cli):
    with safeckpt.Checkpointer(tmp_path, small_state()) as ckpt:
        for step in (9, 10):
            ckpt.save(step, {"loss": 1 / step})
    save_as_a_trainer(tmp_path / "checkpoint-11", 11, small_state())
    cli("pin", tmp_path / "checkpoint-10")
    found = safeckpt.checkpoints(tmp_path)
    assert [(info.step, info.metrics, info.pinned) for info in found] == [
        (9, {"loss": 1 / 9}, False),
        (10, {"loss": 0.1}, True),
        (11, {}, False),
    ]
    for info in found:
        assert info.path == str(tmp_path / f"checkpoint-{info.step}") and info.nbytes == bytes_in(info.path)
        assert timedelta(0) <= datetime.now(timezone.utc) - info.time < timedelta(minutes=5)
    header, *rows = (line.split() for line in cli("list", tmp_path).lines[:4])
    assert header == ["checkpoint", "step", "age", "size", "loss"] and rows[1][-2:] == ["0.1", "pinned"]
    assert [each["nbytes"] for each in cli("list", tmp_path, "--json").json["checkpoints"]] == [i.nbytes for i in found]


def test_it_opens_no_tensor_file_and_needs_no_torch(tmp_path):
    save_steps(tmp_path, [1])
    save_as_a_trainer(tmp_path / "checkpoint-2", 2, small_state())
    code = """
        import sys, safeckpt
        sys.addaudithook(lambda event, a: event == "open" and sys.argv[1] in str(a[0]) and print(a[0]))
        assert len(safeckpt.checkpoints(sys.argv[1])) == 2 and "torch" not in sys.modules
    """
    assert set(map(os.path.basename, run(python(code, tmp_path)).split())) == {
        "safeckpt_manifest.json",
        "trainer_state.json",
    }


def test_what_is_left_out_is_named_and_what_is_set_aside_is_counted(tmp_path, caplog, cli):
    save_steps(tmp_path, [1, 2, 3, 4])
    flip(tmp_path / "checkpoint-4/model.safetensors", -1)
    resumed(tmp_path)
    (tmp_path / "checkpoint-2/safeckpt_manifest.json").write_text("{")
    shutil.copytree(tmp_path / "checkpoint-1", tmp_path / "checkpoint-7")
    assert [info.step for info in safeckpt.checkpoints(tmp_path)] == [1, 3]
    assert "'checkpoint-2', 'checkpoint-7'" in caplog.messages[-1]
    for command in ("list", "doctor"):
        assert cli(command, tmp_path, "--json").json["set_aside"]["nbytes"] == bytes_in(tmp_path / "set-aside")
        assert "Set aside: 1 checkpoint" in cli(command, tmp_path).out


def test_no_run(tmp_path, cli):
    assert safeckpt.checkpoints(tmp_path) == safeckpt.checkpoints(tmp_path / "typo") == []
    assert cli("list", tmp_path).status == 0 and cli("list", tmp_path / "typo").status == 2


def test_a_trainers_metrics(tmp_path):
    from tests.support.trainers import Plain, trained

    for safe in (True, False):
        made = trained(
            tmp_path / str(safe),
            lambda: Plain(awkward=False),
            safe=safe,
            max_steps=4,
            logging_strategy="steps",
            logging_steps=4,
        )
        assert safeckpt.checkpoints(tmp_path / str(safe))[0].metrics == {"loss": made.state.log_history[0]["loss"]}

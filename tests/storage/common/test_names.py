"""The names are spelt out here, since a later release must recover what an earlier one has left."""

import os
import shutil

import safeckpt
from tests.support.nodes import hurry
from tests.support.runs import resumed, save_steps


def test_each_leftover_of_a_run_is_recovered(tmp_path, monkeypatch):
    hurry(monkeypatch)
    save_steps(tmp_path, [1, 2, 3])
    unique = "0123456789abcdef"
    (tmp_path / "checkpoint-3").rename(tmp_path / f".safeckpt-replaced-3-{unique}")
    (tmp_path / "checkpoint-1").rename(tmp_path / f".safeckpt-old-1-{unique}")
    (tmp_path / f".safeckpt-new-4-{unique}").mkdir()
    (tmp_path / "checkpoint-5").mkdir()
    (tmp_path / "checkpoint-5/.safeckpt-unfinished").write_text("[]")
    (tmp_path / ".safeckpt-run.lock").write_text("process 1 on elsewhere\n0123")
    (temporary := tmp_path / f".safeckpt-00000000-{unique}.tmp").touch()
    os.utime(temporary, (0, 0))
    assert resumed(tmp_path) == (3, 3) and sorted(os.listdir(tmp_path)) == ["checkpoint-2", "checkpoint-3"]


def test_readers_prefer_a_checkpoint_that_was_about_to_replace_another(tmp_path):
    save_steps(tmp_path, [1, 2])
    shutil.move(tmp_path / "checkpoint-2", tmp_path / "checkpoint-1/.safeckpt-incoming")
    assert safeckpt.inspect(tmp_path / "checkpoint-1").step == 2

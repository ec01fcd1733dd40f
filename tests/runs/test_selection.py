"""Choosing a checkpoint beside a live run, which removes old ones meanwhile."""

import shutil

import pytest

import safeckpt
from safeckpt.runs import selection
from tests.support.runs import save_steps


def replace_while_read(root, monkeypatch, last_step):
    def first_problem(path, scope, real=selection.first_problem):
        if scope.step < last_step:
            save_steps(root, [scope.step + 1])
            shutil.rmtree(path)
        return real(path, scope)

    save_steps(root, [1])
    monkeypatch.setattr(selection, "first_problem", first_problem)


def test_one_that_is_pruned_while_it_is_read_gives_way_to_its_successor(tmp_path, monkeypatch, caplog):
    replace_while_read(tmp_path, monkeypatch, last_step=3)
    assert safeckpt.latest(tmp_path) == str(tmp_path / "checkpoint-3")
    assert "steps are lost" not in caplog.text


def test_it_gives_up_if_each_is_pruned_before_it_has_been_read(tmp_path, monkeypatch):
    replace_while_read(tmp_path, monkeypatch, last_step=100)
    with pytest.raises(safeckpt.CheckpointError, match="removed faster than they can be read"):
        safeckpt.latest(tmp_path)

"""`pin`, `unpin` and `prune`."""

import math
import os
import threading

import pytest

import safeckpt
from safeckpt.cli.main import run
from safeckpt.runs.doctor import check_run
from safeckpt.runs.pruning import plan_pruning
from safeckpt.runs.retention import Retention
from safeckpt.runs.run_dir import RunDir
from safeckpt.storage.locations import resolve
from tests.integrations.conftest import fresh_accelerate  # noqa: F401
from tests.support.files import flip
from tests.support.runs import resumed, save_steps, set_value, small_state, steps_in


class Place:
    def __init__(self, root, options, cli):
        self.root, self.given, self._cli = root, {"storage_options": options}, cli
        self.flags = [part for item in (options or {}).items() for part in ("-o", "=".join(item))]

    def __call__(self, command, name="", *arguments):
        return self._cli(command, f"{self.root}/{name}".rstrip("/"), *arguments, *self.flags)

    @property
    def steps(self):
        return [info.step for info in safeckpt.checkpoints(self.root, **self.given)]


@pytest.fixture(params=["disk", pytest.param("s3", marks=pytest.mark.s3)])
def place(request, tmp_path, cli):
    if request.param == "disk":
        return Place(str(tmp_path), None, cli)
    bucket = request.getfixturevalue("bucket")
    return Place(bucket / "run", bucket.options, cli)


def test_a_live_run_respects_a_pin_which_takes_no_place(place):
    with safeckpt.Checkpointer(place.root, small_state(), keep_last=2, background=False, **place.given) as ckpt:
        for step in (1, 2):
            ckpt.save(step)
        assert place("pin", "checkpoint-2").status == place("pin", "checkpoint-2").status == 0
        ckpt.save(2)
        ckpt.save(3)
        assert place.steps == [1, 2, 3]
        ckpt.save(4)
        assert place.steps == [2, 3, 4] and place("verify", "checkpoint-2").status == 0
        assert "Unpinned" in place("unpin", "checkpoint-2").out and "not pinned" in place("unpin", "checkpoint-2").out
        ckpt.save(5)
    assert place.steps == [4, 5] and place("doctor").status == 0


@pytest.mark.parametrize("name", ["", "checkpoint-9", "checkpoint-1/state", "checkpoint-1/model.safetensors"])
def test_only_a_checkpoint_can_be_pinned(tmp_path, cli, name):
    save_steps(tmp_path, [1])
    assert cli("pin", tmp_path / name).status == cli("unpin", tmp_path / name).status == 2
    assert not list(tmp_path.rglob(".safeckpt*"))


def test_a_pin_that_comes_after_retention_has_decided(place, monkeypatch):
    def decide(*arguments, real=RunDir.not_kept_by):
        if doomed := real(*arguments):
            assert place("pin", "checkpoint-1").status == 0
        return doomed

    monkeypatch.setattr(RunDir, "not_kept_by", decide)
    save_steps(place.root, [1, 2], keep_last=1, background=False, **place.given)
    assert place.steps == [1, 2] and place("doctor").status == 0


def test_prune_shows_first_and_follows_the_runs_rule(place):
    with safeckpt.Checkpointer(place.root, small_state(), **place.given) as ckpt:
        for step in range(1, 8):
            ckpt.save(step, {"score": -abs(step - 2)})
    place("pin", "checkpoint-7")
    rule = ["--keep-last", 1, "--keep-every", 4, "--keep-best", 1, "--metric", "score", "--mode", "max"]
    shown = place("prune", "", *rule)
    assert "Would remove 3 checkpoints" in shown.out and "checkpoint-5" in shown.out and len(place.steps) == 7
    assert place("prune", "", *rule[:7], "scor", "--yes").status == place("prune", "", "--yes").status == 2
    done = place("prune", "", *rule, "--yes", "--json").json
    assert done["removed"] and list(map(os.path.basename, done["paths"])) == [f"checkpoint-{n}" for n in (1, 3, 5)]
    assert place.steps == [2, 4, 6, 7] and place("doctor").status == 0


def test_prune_never_removes_the_last_valid_checkpoint(tmp_path, cli):
    with safeckpt.Checkpointer(tmp_path, state := small_state()) as ckpt:
        for step in range(1, 6):
            set_value(state, math.nan if step == 5 else step)
            ckpt.save(step)
    for step in (3, 4):
        flip(tmp_path / f"checkpoint-{step}/model.safetensors", -1)
    assert cli("prune", tmp_path, "--keep-last", 1, "--yes").status == 0 and steps_in(tmp_path) == [2, 4, 5]
    flip(tmp_path / "checkpoint-2/model.safetensors", -1)
    assert cli("prune", tmp_path, "--keep-last", 1, "--yes").status == 1 and steps_in(tmp_path) == [2, 4, 5]


def test_prune_empties_set_aside_only_when_told_to(place):
    save_steps(place.root, [1, 2, 3], **place.given)
    place("pin", "checkpoint-3")
    with safeckpt.Checkpointer(place.root, small_state(), **place.given) as ckpt:
        ckpt.save(ckpt.resume(step=1))

    def set_aside():
        return list(map(os.path.basename, place("list", "", "--json").json["set_aside"]["paths"]))

    assert place("prune", "", "--keep-last", 1, "--yes").status == place("prune", "", "--set-aside").status == 0
    assert set_aside() == ["checkpoint-2", "checkpoint-3"]
    assert place("prune", "", "--set-aside", "--yes").status == 0
    assert set_aside() == ["checkpoint-3"] and place.steps == [1]


def test_set_aside_stays_if_it_is_all_that_there_is(tmp_path, cli):
    save_steps(tmp_path / "set-aside", [1])
    assert cli("prune", tmp_path, "--set-aside", "--yes").status == 2 and steps_in(tmp_path / "set-aside") == [1]


def test_prune_stops_if_the_run_has_rolled_back_meanwhile(place):
    save_steps(place.root, [1, 2, 3], **place.given)
    pruning = plan_pruning(resolve(place.root, *place.given.values()), Retention(1), quarantined=False)
    with safeckpt.Checkpointer(place.root, small_state(), keep_last=1, **place.given) as ckpt:
        ckpt.save(ckpt.resume(step=1) + 1)
    with pytest.raises(safeckpt.CheckpointError, match="nothing more is removed"):
        pruning.apply()
    assert place.steps == [2]


def test_prune_spares_what_a_live_run_has_rolled_back_to(place):
    save_steps(place.root, [1, 2, 3], **place.given)
    with safeckpt.Checkpointer(place.root, small_state(), background=False, **place.given) as ckpt:
        ckpt.resume(step=1)
        assert place("prune", "", "--keep-last", 1, "--yes").status == 0 and place.steps == [1, 3]
        ckpt.save(2)
        assert place("prune", "", "--keep-last", 1, "--yes").status == 0 and place.steps == [2]


def test_prune_spares_what_a_link_leads_to(tmp_path, cli):
    save_steps(tmp_path / "set-aside", [1, 2])
    (tmp_path / "checkpoint-2").symlink_to("set-aside/checkpoint-2")
    assert cli("prune", tmp_path, "--set-aside", "--yes").status == 0 and steps_in(tmp_path / "set-aside") == [2]


def test_prune_keeps_a_users_files_in_folders_that_a_script_has_named(tmp_path, cli):
    from tests.support.accelerators import Job

    job = Job()
    for step in (1, 2):
        job.accelerator.save_state(tmp_path / f"step_{step}")
    (tmp_path / "step_1/eval.json").touch()
    assert cli("prune", tmp_path, "--keep-last", 1, "--yes").status == 0 and os.listdir(tmp_path / "step_1") == [
        "eval.json"
    ]


def test_looking_at_a_live_run_that_keeps_only_one(tmp_path):
    save_steps(tmp_path, [0])
    writer = threading.Thread(target=save_steps, args=(tmp_path, range(1, 150)), kwargs={"keep_last": 1, "signals": ()})
    writer.start()
    try:
        while writer.is_alive():
            assert check_run(str(tmp_path), thorough=True).resume and safeckpt.checkpoints(tmp_path)
            assert plan_pruning(str(tmp_path), Retention(1), quarantined=False).valid
    finally:
        writer.join()


def test_prune_beside_a_live_run(place, caplog):
    last = 12 if place.flags else 150
    save_steps(place.root, [0], **place.given)
    options = {"keep_last": 3, "signals": (), **place.given}
    writer, statuses = threading.Thread(target=save_steps, args=(place.root, range(1, last + 1)), kwargs=options), set()
    writer.start()
    while writer.is_alive():
        statuses.add(run(["prune", place.root, "--keep-last", "1", "--yes", *place.flags]))
    assert statuses == {0} and not caplog.records
    assert resumed(place.root, **place.given) == (last, last) and place("doctor").status == 0


@pytest.mark.parametrize("safe", [True, False])
def test_a_trainers_best_and_pinned_checkpoints_stay(tmp_path, cli, safe):
    from tests.support.trainers import Plain, trained

    best = {"eval_strategy": "steps", "eval_steps": 4, "metric_for_best_model": "loss", "greater_is_better": True}
    made = trained(tmp_path, lambda: Plain(awkward=False), safe=safe, load_best_model_at_end=True, **best)
    assert made.state.best_global_step == 4 and cli("pin", tmp_path / "checkpoint-12").status == 0
    assert cli("prune", tmp_path, "--keep-last", 1, "--yes").status == 0 and steps_in(tmp_path) == [4, 12, 18]

"""What training scripts do around a Checkpointer, by habit or by mistake."""

import math
import multiprocessing
import time
from itertools import islice

import pytest
import torch
from torch.utils.data import DataLoader

import safeckpt
from safeckpt.training.writing import WriteJob
from tests.support.runs import Noisy, resumed, save_steps, seed_all, set_value, small_state, steps_in


def test_a_state_dict_in_place_of_its_object_is_refused(tmp_path):
    optimizer = small_state()["optimizer"]
    for thing in (optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1), torch.amp.GradScaler("cpu")):
        with pytest.raises(TypeError, match="Pass the object itself"):
            safeckpt.Checkpointer(tmp_path, {"thing": thing.state_dict()})
    with pytest.raises(TypeError, match="ResumableLoader"):
        safeckpt.Checkpointer(tmp_path, {"data": DataLoader([1])})


def test_what_cannot_be_saved_is_found_at_the_first_step(tmp_path):
    with pytest.raises(safeckpt.UnsupportedValueError, match="stopper"):
        safeckpt.Checkpointer(tmp_path, {"stopper": object()}, every=1000).maybe_save(1)


def test_containers_keep_their_identity_and_gradients_go(tmp_path):
    stats, losses = {"best": 1.0}, [3.0]
    state = small_state() | {"stats": stats, "losses": losses}
    with safeckpt.Checkpointer(tmp_path, state) as ckpt:
        ckpt.save(1)
        stats["worst"] = losses[0] = 9.0
        state["model"](torch.ones(3)).sum().backward()
        ckpt.resume()
    assert state["stats"] is stats and (stats, losses) == ({"best": 1.0}, [3.0])
    assert state["model"].weight.grad is None


def test_a_score_that_comes_after_the_save_counts_and_outlasts_another_save(tmp_path):
    with safeckpt.Checkpointer(tmp_path, small_state(), every=10, keep_best=1, metric="val") as ckpt:
        for step, score in ((10, 0.1), (20, 0.5), (30, 0.9)):
            assert ckpt.maybe_save(step) and ckpt.maybe_save(step, {"val": score})
            assert not ckpt.maybe_save(step, {"val": score})
            ckpt.save(step)
    assert steps_in(tmp_path) == [10, 30]


def test_keep_best_with_no_metrics_and_a_forgotten_resume_are_mentioned(tmp_path, caplog):
    save_steps(tmp_path, [1, 2], keep_best=1, metric="val")
    assert "lack 'val'" in caplog.text and "was not called" not in caplog.text
    with safeckpt.Checkpointer(tmp_path, small_state(), every=500) as ckpt:
        ckpt.maybe_save(1)
    assert "resume() was not called" in caplog.text


def test_a_step_that_goes_back(tmp_path):
    with pytest.raises(ValueError, match="from 9 to 0"), safeckpt.Checkpointer(tmp_path, small_state()) as ckpt:
        ckpt.maybe_save(9)
        ckpt.maybe_save(0)


def test_nan_does_not_replace_the_same_step(tmp_path):
    state = small_state(1)
    with safeckpt.Checkpointer(tmp_path, state) as ckpt:
        ckpt.save(5)
        set_value(state, math.nan)
        ckpt.save(5)
    assert resumed(tmp_path) == (5, 1)


def test_nan_is_seen_within_an_object_of_the_users(tmp_path):
    class Learner:
        def __init__(self):
            self.net = small_state()["model"]
            self.state_dict, self.load_state_dict = self.net.state_dict, self.net.load_state_dict

    with safeckpt.Checkpointer(tmp_path, {"learner": (learner := Learner())}, keep_last=1) as ckpt:
        ckpt.save(1)
        set_value({"model": learner.net}, math.nan)
        ckpt.save(2)
    assert safeckpt.latest(tmp_path) == str(tmp_path / "checkpoint-1")


def test_reading_and_adding_files_while_the_save_is_in_flight(tmp_path, monkeypatch):
    commit = WriteJob.__call__
    monkeypatch.setattr(WriteJob, "__call__", lambda self: (time.sleep(0.2), commit(self)))
    with safeckpt.Checkpointer(tmp_path, {"a": 1}) as ckpt:
        ckpt.save(1)
        (tmp_path / "checkpoint-1").mkdir(exist_ok=True)
        (tmp_path / "checkpoint-1/tokenizer.json").write_text("{}")
        assert safeckpt.latest(tmp_path) == str(tmp_path / "checkpoint-1")
        ckpt.save(2)
        assert safeckpt.load(tmp_path / "checkpoint-2") == {"a": 1}
    assert (tmp_path / "checkpoint-1/tokenizer.json").exists()


def test_a_forked_process_fails_with_its_save(tmp_path):
    child = multiprocessing.get_context("fork").Process(target=safeckpt.save_async, args=(1, tmp_path / "no/file"))
    child.start()
    child.join()
    assert child.exitcode == 1


@pytest.mark.parametrize("stateful", [False, True])
@pytest.mark.parametrize("whole", [False, True])
def test_epochs_that_never_see_the_end_of_the_data(stateful, whole):
    make = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader if stateful else DataLoader

    def epoch(loader):
        batches = [batch.tolist() for batch in islice(loader, len(loader) if whole else 2)]
        if not whole:
            loader.end_epoch()
        return batches

    first, second = (safeckpt.ResumableLoader(make(Noisy(), 4)) for _ in "ab")
    epoch(first)
    second.load_state_dict(first.state_dict())
    assert second.epoch == 1 and epoch(second) == epoch(first)


def test_a_loader_outside_the_state_draws_as_much_after_a_resume():
    old, new = (safeckpt.ResumableLoader(DataLoader(Noisy())) for _ in "ab")
    list(old)
    after = []
    for loader in (old, new):
        seed_all(0)
        list(loader)
        after.append(torch.rand(()).item())
    assert after[0] == after[1]


def test_settings_that_change_between_epochs():
    loader = safeckpt.ResumableLoader(raw := DataLoader([1, 2], 2))
    list(loader)
    loader.collate_fn = sum
    assert list(loader) == [3]
    raw.num_workers, raw.prefetch_factor = 1, 2
    assert list(loader) == [3]

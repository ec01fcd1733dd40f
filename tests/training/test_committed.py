"""`on_commit`."""

import logging
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import safeckpt
from tests.integrations.conftest import fresh_accelerate  # noqa: F401
from tests.support.compare import assert_same
from tests.support.runs import outcome, resumed, save_steps, small_state, steps_in, train, training_state

both_ways = pytest.mark.parametrize("background", [False, True])


def bytes_in(folder):
    return sum(path.stat().st_size for path in Path(folder).rglob("*") if path.is_file())


@both_ways
def test_it_is_told_of_each_durable_checkpoint_and_so_is_the_log(tmp_path, caplog, background):
    told = []
    with caplog.at_level(logging.INFO, "safeckpt"):
        save_steps(
            tmp_path, [1, 2], background=background, on_commit=lambda c: told.append((c, safeckpt.verify(c.path)))
        )
    for step, (saved, report) in enumerate(told, 1):
        assert (saved.step, saved.path, report.ok) == (step, str(tmp_path / f"checkpoint-{step}"), True)
        assert saved.nbytes == saved.bytes_written == bytes_in(saved.path)
        assert saved.stall_seconds > 0 < saved.write_seconds and (
            background or saved.stall_seconds > saved.write_seconds
        )
    assert [message for message in caplog.messages if "Saved" in message] == [str(saved) for saved, _ in told]
    assert len(told) == 2 and "kB in" in caplog.text


def test_its_checkpoint_stays_while_it_runs_and_training_goes_on(tmp_path, cli):
    running, done, intact = threading.Event(), threading.Event(), []

    def evaluate(saved):
        running.set()
        intact.append(done.wait(60) and safeckpt.verify(saved.path).ok)

    with safeckpt.Checkpointer(tmp_path, small_state(), every=2, keep_last=1, on_commit=evaluate) as ckpt:
        assert ckpt.maybe_save(2) and running.wait(60) and not ckpt.maybe_save(3)
        assert cli("prune", tmp_path, "--keep-last", 1, "--yes").status == 0
        threading.Timer(0.3, done.set).start()
        ckpt.maybe_save(4)
    assert intact == [True, True] and steps_in(tmp_path) == [4]


@both_ways
def test_its_failure_is_raised_once_and_loses_nothing(tmp_path, caplog, background):
    with safeckpt.Checkpointer(
        tmp_path, small_state(7), background=background, on_commit=lambda c: 1 / (c.step - 1)
    ) as ckpt:
        with pytest.raises(ZeroDivisionError):
            ckpt.save(1)
            ckpt.save(2)
        assert steps_in(tmp_path) == [1] and safeckpt.verify(tmp_path / "checkpoint-1").ok
        ckpt.save(2)
    assert resumed(tmp_path) == (2, 7) and "background save of" not in caplog.text


def test_it_is_not_called_for_a_save_that_failed(tmp_path, monkeypatch):
    from safeckpt.storage.common import syscalls

    with safeckpt.Checkpointer(tmp_path, small_state(), background=False, on_commit=pytest.fail) as ckpt:
        monkeypatch.setattr(syscalls, "rename", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            ckpt.save(1)
        monkeypatch.undo()


@both_ways
def test_it_may_use_the_library(tmp_path, background):
    def export(saved):
        weights = safeckpt.load(safeckpt.latest(tmp_path / "run"))["model"]
        safeckpt.save_async(weights, tmp_path / "a").result()
        with ThreadPoolExecutor() as pool:
            pool.submit(
                lambda: safeckpt.save_async(safeckpt.load(saved.path)["model"], tmp_path / "b").result()
            ).result()
        for call in (ckpt.wait, lambda: ckpt.save(9)):
            with pytest.raises(safeckpt.CheckpointError, match="on_commit is part of a save"):
                call()

    with safeckpt.Checkpointer(tmp_path / "run", small_state(3), background=background, on_commit=export) as ckpt:
        ckpt.save(1)
        ckpt.save(2)
    assert safeckpt.diff(tmp_path / "a", tmp_path / "b").equal and steps_in(tmp_path / "run") == [1, 2]


def test_its_random_numbers_do_not_change_the_run(tmp_path):
    train(tmp_path / "a", plain := training_state())
    train(
        tmp_path / "b",
        hooked := training_state(),
        background=False,
        on_commit=lambda _: torch.rand(1) + random.random(),
    )
    assert_same(outcome(hooked), outcome(plain))


def test_it_is_told_of_divergence(tmp_path):
    told = []
    for step, value in enumerate((1, float("nan"))):
        with safeckpt.Checkpointer(tmp_path, small_state(value), on_commit=told.append) as ckpt:
            ckpt.save(step)
    assert [saved.diverged for saved in told] == [False, True]


def test_what_cannot_be_called_is_refused(tmp_path):
    async def upload(_): ...

    for hook in ("upload", upload):
        with pytest.raises(TypeError, match="on_commit takes a plain function"):
            safeckpt.Checkpointer(tmp_path, small_state(), on_commit=hook)


@both_ways
def test_under_a_trainer(tmp_path, background):
    from tests.support.trainers import trained

    told = []
    trained(
        tmp_path,
        max_steps=8,
        background=background,
        on_commit=lambda c: told.append((c.step, c.nbytes - bytes_in(c.path))),
    )
    assert told == [(4, 0), (8, 0)]
    with pytest.raises(ZeroDivisionError):
        trained(tmp_path, max_steps=12, resume=True, background=background, on_commit=lambda _: 1 / 0)
    assert safeckpt.latest(tmp_path).endswith("-12")


def test_under_accelerate(tmp_path):
    from tests.support.accelerators import Job, automatic

    told = []
    job = Job(plugin={"on_commit": lambda c: told.append(c.path) or 1 / c.step}, **automatic(tmp_path))
    with pytest.raises(ZeroDivisionError):
        job.accelerator.save_state()
    job.accelerator.save_state()
    assert told == [str(tmp_path / f"checkpoints/checkpoint_{n}") for n in range(2)]

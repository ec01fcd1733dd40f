import os
import shutil
import signal
import threading
import time
from datetime import datetime, timedelta

import pytest

import safeckpt
from safeckpt.training import writing
from safeckpt.training.mirror import Mirror
from tests.support.compare import assert_same
from tests.support.proxy import first
from tests.support.runs import outcome, resumed, save_steps, small_state, steps_in, train, training_state


@pytest.fixture
def mirror(bucket):
    return {"mirror": bucket / "run", "storage_options": bucket.options}


@pytest.mark.slow
def test_a_trainer_on_an_empty_disk_resumes_from_the_mirror(bucket, mirror, tmp_path):
    from tests.support.trainers import gpt2, on, trained, trainer, weights

    def preempt(step):
        if step == 13:
            raise KeyboardInterrupt

    best = {"eval_strategy": "steps", "eval_steps": 4, "load_best_model_at_end": True, "greater_is_better": True}
    settings = best | {"metric_for_best_model": "loss", "save_total_limit": 2, "background": True}
    unbroken = trained(tmp_path / "unbroken", gpt2, **settings)
    with pytest.raises(KeyboardInterrupt):
        trained(tmp_path / "first", gpt2, callbacks=[on("on_step_end", preempt)], **settings, **mirror)
    best = unbroken.state.best_global_step
    assert best < 12 and bucket.tops("run/") == ["checkpoint-12", f"checkpoint-{best}"]
    made = trainer(tmp_path / "second", gpt2, seed=1, **settings, **mirror)
    assert steps_in(tmp_path / "second") == [best, 12]
    with pytest.raises(safeckpt.CheckpointError, match="after the Trainer is built"):
        made.train()
    made.train(resume_from_checkpoint=safeckpt.latest(tmp_path / "second"))
    assert_same(weights(made), weights(unbroken))
    assert bucket.tops("run/") == ["checkpoint-18", f"checkpoint-{best}"]
    assert safeckpt.diff(
        bucket / "run/checkpoint-18", tmp_path / "unbroken/checkpoint-18", storage_options=bucket.options
    ).equal


@pytest.mark.slow
def test_damage_on_either_side_is_passed_over(bucket, mirror, tmp_path):
    from tests.support.files import flip
    from tests.support.trainers import trained, trainer

    trained(tmp_path / "first", max_steps=12, **mirror)
    flip(tmp_path / "first/checkpoint-12/model.safetensors", -1)
    trainer(tmp_path / "first", **mirror)
    assert safeckpt.verify(tmp_path / "first/checkpoint-12").ok
    bucket.flip("run/checkpoint-12/state/optimizer.safetensors")
    trained(tmp_path / "second", max_steps=10, resume=True, **mirror)
    assert steps_in(tmp_path / "second") == [8, 10] and bucket.tops("run/_safeckpt/set-aside/") == ["checkpoint-12"]
    for step in (4, 8, 10):
        bucket.flip(f"run/checkpoint-{step}/model.safetensors")
    with pytest.raises(safeckpt.CorruptCheckpointError, match="none of its 3 checkpoints"):
        trainer(tmp_path / "third", **mirror)


@pytest.mark.slow
def test_a_failed_copy_stops_nothing_and_is_raised_if_it_was_the_last(bucket, proxy, tmp_path, caplog):
    from tests.support.trainers import trained

    mirror = {"mirror": bucket / "run", "storage_options": proxy.options}
    proxy.fault = first(1, "PUT checkpoint-4/model", 403)
    trained(tmp_path, max_steps=8, **mirror)
    assert bucket.tops("run/") == ["checkpoint-8"] and "checkpoint-4 was not copied" in caplog.text
    proxy.fault = first(1, "PUT checkpoint-12/model", 403)
    with pytest.raises(PermissionError, match="checkpoint-12"):
        trained(tmp_path, max_steps=12, resume=True, **mirror)
    assert steps_in(tmp_path) == [4, 8, 12] and bucket.tops("run/") == ["checkpoint-8"]
    trained(tmp_path, max_steps=12, resume=True, **mirror)
    assert bucket.tops("run/") == ["checkpoint-12", "checkpoint-8"]
    with pytest.raises(FileNotFoundError, match="no such bucket"):
        trained(tmp_path, mirror="s3://no-such-bucket/run", storage_options=proxy.options)


@pytest.mark.slow
@pytest.mark.parametrize("is_automatic", [True, False])
def test_an_accelerator_on_an_empty_disk(bucket, mirror, tmp_path, is_automatic):
    from tests.support.accelerators import Job, automatic

    def job(seed):
        return Job(seed, plugin=mirror, **automatic(tmp_path, total_limit=1) if is_automatic else {})

    unbroken = job(0)
    for batch in list(unbroken.checks)[:2]:
        unbroken.step(batch)
        unbroken.accelerator.save_state(tmp_path / "last")
    unbroken.plugin.detach()
    assert bucket.tops("run/") == ["checkpoint_1" if is_automatic else "last"]
    shutil.rmtree(tmp_path)
    assert_same(job(1).resumed(None if is_automatic else tmp_path / "last").outcome(), unbroken.outcome())
    with pytest.raises(ValueError, match="mirror="):
        Job().accelerator.save_state(bucket / "direct")


def test_named_folders_never_go_back_whatever_the_clocks_say(tmp_path, monkeypatch):
    from tests.support.accelerators import Job

    class Backwards(datetime):
        hours = iter(range(100))

        @classmethod
        def now(cls, zone):
            return datetime.now(zone) - timedelta(hours=next(cls.hours))

    monkeypatch.setattr(writing, "datetime", Backwards)

    def job(disk, *, loads, saves=None):
        made = Job(plugin={"mirror": tmp_path / "mirror"})
        step = made.resumed(tmp_path / disk / "last").progress.step if loads else None
        made.progress.step = saves
        try:
            made.accelerator.save_state(tmp_path / disk / "last")
            with pytest.raises(safeckpt.CheckpointError, match="Name them apart"):
                made.accelerator.save_state(tmp_path / disk / "other/last")
        finally:
            made.plugin.detach()
        return step

    job("a", loads=False, saves=100)
    assert job("b", loads=True, saves=900) == 100 and job("a", loads=True, saves=910) == 900
    with pytest.raises(safeckpt.CheckpointError, match="has loaded nothing"):
        job("c", loads=False)


def test_a_checkpointer_on_a_fresh_node_resumes_bit_for_bit(bucket, mirror, tmp_path):
    train(tmp_path / "unbroken", unbroken := training_state())
    train(tmp_path / "first", training_state(), stop=9, keep_last=2, every=4, **mirror)
    assert bucket.tops("run/") == ["checkpoint-4", "checkpoint-8"]
    state = training_state(seed=1)
    assert train(tmp_path / "second", state, keep_last=2, every=4, **mirror) == 8
    assert_same(outcome(state), outcome(unbroken))
    assert bucket.tops("run/") == ["checkpoint-12", "checkpoint-16"]
    assert train(tmp_path / "first", training_state(), stop=17, every=4, **mirror) == 16


def test_a_checkpointer_that_has_not_resumed_spares_the_mirror(tmp_path):
    save_steps(tmp_path / "first", [5], mirror=tmp_path / "mirror")
    refusal = pytest.raises(safeckpt.CheckpointError, match=r"checkpoint-5 exists, and resume\(\) was not called")
    with safeckpt.Checkpointer(tmp_path / "second", small_state(), mirror=tmp_path / "mirror") as ckpt:
        for _ in range(2):
            with refusal:
                ckpt.save(1)
    assert os.listdir(tmp_path / "mirror") == ["checkpoint-5"]


def test_a_rollback_is_not_undone_by_the_mirror(tmp_path, monkeypatch):
    mirror = {"mirror": tmp_path / "mirror"}
    save_steps(tmp_path / "first", [1, 5], **mirror)
    with monkeypatch.context() as patch, safeckpt.Checkpointer(tmp_path / "second", small_state(), **mirror) as ckpt:
        assert ckpt.resume(step=1) == 1
        patch.setattr(Mirror, "_send", lambda *_: None)  # as if it were killed before the copy
        ckpt.save(2)
    assert resumed(tmp_path / "second", **mirror) == (2, 1) and steps_in(tmp_path / "mirror") == [1, 2]


def test_a_pin_holds_in_the_mirror_too(tmp_path, cli):
    options = {"mirror": tmp_path / "mirror", "keep_last": 1}
    save_steps(tmp_path / "first", [1], **options)
    cli("pin", tmp_path / "first/checkpoint-1")
    save_steps(tmp_path / "first", [2], **options)
    save_steps(tmp_path / "second", [3], **options)
    assert steps_in(tmp_path / "mirror") == [1, 3]


def test_a_signal_is_answered_only_once_the_mirror_has_the_checkpoint(bucket, proxy, tmp_path):
    def stop(step):
        with safeckpt.Checkpointer(
            tmp_path, small_state(), mirror=bucket / "run", storage_options=proxy.options
        ) as ckpt:
            ckpt.resume()
            signal.raise_signal(signal.SIGUSR1)
            ckpt.maybe_save(step)

    with pytest.raises(SystemExit):
        stop(1)
    proxy.fault = first(1, "PUT checkpoint-2/model", 403)
    with pytest.raises(PermissionError, match="checkpoint-2"):
        stop(2)
    assert bucket.tops("run/") == ["checkpoint-1"] and steps_in(tmp_path) == [1, 2]


def test_a_job_whose_mirror_another_has_taken_stops(bucket, mirror, tmp_path):
    with safeckpt.Checkpointer(tmp_path / "a", small_state(), background=False, **mirror) as ckpt:
        with pytest.raises(safeckpt.CheckpointError, match="is using it"):
            resumed(tmp_path / "b", **mirror)
        bucket.put("run/.safeckpt-run.lock", b"process 1 on elsewhere\n0123\n")
        ckpt.save(1)
        with pytest.raises(safeckpt.CheckpointError, match="taken it over"):
            ckpt.save(2)
    assert bucket.tops("run/") == [".safeckpt-run.lock"] and steps_in(tmp_path / "a") == [1, 2]


@pytest.mark.parametrize("later", [[15], [15, 20], [15, 20, 30]])
def test_a_rollback_on_another_node_holds_when_the_job_comes_back(tmp_path, caplog, later):
    mirror = {"mirror": tmp_path / "mirror"}
    save_steps(tmp_path / "a", [10, 20, 30], **mirror)
    save_steps(tmp_path / "a", [40])  # which the mirror never got
    with safeckpt.Checkpointer(tmp_path / "b", small_state(), **mirror) as ckpt:
        ckpt.resume(step=10)
        for step in later:
            ckpt.save(step)
    assert resumed(tmp_path / "a", **mirror) == (later[-1], 10) and "rolled back on another node" in caplog.text
    save_steps(tmp_path / "a", [35], **mirror)
    assert resumed(tmp_path / "b", **mirror) == (35, 35) and steps_in(tmp_path / "mirror") == [10, *later, 35]


def test_a_run_that_is_dropped_in_mid_save_gives_its_mirror_up(tmp_path):
    for _ in range(3):
        ckpt = safeckpt.Checkpointer(tmp_path / "run", small_state(), mirror=tmp_path / "mirror")
        ckpt.save(ckpt.resume() + 1)
        del ckpt
    assert resumed(tmp_path / "fresh", mirror=tmp_path / "mirror")[0] == 3


def test_ctrl_c_during_the_wait_for_a_copy_lets_it_finish(tmp_path, monkeypatch):
    def send(*arguments, real=Mirror._send):
        time.sleep(0.2)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        time.sleep(0.2)
        real(*arguments)

    monkeypatch.setattr(Mirror, "_send", send)
    ckpt = safeckpt.Checkpointer(tmp_path / "run", small_state(), mirror=tmp_path / "mirror", background=False)
    with pytest.raises(KeyboardInterrupt), ckpt:
        ckpt.save(1)
        ckpt.wait()
    assert os.listdir(tmp_path / "mirror") == ["checkpoint-1"]


def test_what_looks_like_a_checkpoint_in_the_mirror_is_named(tmp_path, caplog):
    (tmp_path / "mirror").mkdir()
    (tmp_path / "mirror/ckpt.pt").touch()
    assert resumed(tmp_path / "run", mirror=tmp_path / "mirror")[0] == 0 and "mirror/ckpt.pt" in caplog.text

"""Runs in a store."""

import contextlib
import itertools
import json
import subprocess
import time
import uuid

import fsspec
import pytest
import torch

import safeckpt
from safeckpt.storage import lock, lock_holder
from safeckpt.storage.remote.s3 import S3Store
from safeckpt.storage.remote.store import Store
from tests.ranks import stored_runs
from tests.support import stores
from tests.support.cases import Launch, each_case_of
from tests.support.compare import assert_same
from tests.support.processes import environment, python
from tests.support.proxy import first
from tests.support.runs import outcome, resumed, save_steps, set_value, small_state, train, training_state


def test_a_run_resumes_bit_for_bit_and_keeps_what_it_should(bucket, tmp_path):
    given = {"storage_options": bucket.options, "keep_last": 2, "every": 4}
    assert safeckpt.latest(bucket / "run", storage_options=bucket.options) is None
    train(tmp_path, unbroken := training_state())
    train(bucket / "run//", training_state(), stop=9, **given)
    bucket.put("run/checkpoint-4/notes.txt", b"mine")
    state = training_state(seed=1)
    assert train(bucket / "run", state, **given) == 8
    assert_same(outcome(state), outcome(unbroken))
    assert bucket.tops("run/") == ["checkpoint-12", "checkpoint-16", "checkpoint-4"]
    assert bucket.keys("run/checkpoint-4/") == ["notes.txt"] and not bucket.uploads()


@pytest.mark.slow
def test_damage_is_passed_over_and_set_aside(bucket, cli):
    given = {"storage_options": bucket.options}
    save_steps(bucket / "run", [1, 1, 2], **given)
    bucket.flip("run/checkpoint-2/model.safetensors")
    damaged = bucket.keys("run/checkpoint-2/")
    options = [part for item in bucket.options.items() for part in ("-o", "=".join(item))]
    assert cli("doctor", bucket / "run", *options, "--json").json["steps_lost"] == 1
    assert cli("latest", bucket / "run", *options).out == bucket / "run/checkpoint-1\n"
    assert resumed(bucket / "run", **given) == (1, 1)
    assert (
        bucket.tops("run/") == ["checkpoint-1", "set-aside"] and bucket.keys("run/set-aside/checkpoint-2/") == damaged
    )


class Killed(BaseException):
    pass


def kill_at_each_change(top, store, before, step, **given):
    files, seen = fsspec.core.url_to_fs(top, use_listings_cache=False, **given.get("storage_options", {}))[0], []

    def held(folder):
        return [name for name, info in files.find(f"{folder}/", detail=True).items() if info["size"]]

    def dying(real, counter, survived):
        def call(*arguments, **options):
            if next(counter) >= survived:
                raise Killed
            return real(*arguments, **options)

        return call

    for survived in itertools.count():
        root, counter, state, is_done = f"{top}/run-{survived}", itertools.count(), small_state(), False
        save_steps(root, before, **given)
        with safeckpt.Checkpointer(root, state, keep_last=1, background=False, **given) as ckpt:
            ckpt.resume()
            set_value(state, 7)
            with pytest.MonkeyPatch.context() as patch, contextlib.suppress(Killed):
                for name in ("upload", "remove", "copy"):
                    patch.setattr(store, name, dying(getattr(store, name), counter, survived))
                is_done = ckpt.save(step) is None
        newest = safeckpt.latest(root, **given)
        seen.append(newest and safeckpt.load(newest, **given)["model"]["bias"][0].item())
        if seen[-1] != 7 and step not in before and held(f"{root}/checkpoint-{step}"):
            with pytest.raises(safeckpt.CorruptCheckpointError, match="has not finished"):
                safeckpt.load(f"{root}/checkpoint-{step}", **given)
        assert resumed(root, **given)[1] == (seen[-1] or -1)
        assert len(left := held(root)) % 4 == 0 and not [key for key in left if ".safeckpt" in key]
        if is_done:
            break
    assert [value for value, _ in itertools.groupby(seen)] == [1 if before else None, 7] and len(seen) > 5


@pytest.mark.parametrize(("before", "step"), [([], 1), ([1], 2), ([1], 1)], ids=["first", "rotation", "again"])
def test_a_kill_at_any_change_leaves_old_or_new(before, step):
    kill_at_each_change(f"memory://{uuid.uuid4().hex}", Store, before, step)


@pytest.mark.slow
def test_so_it_does_in_s3(bucket):
    kill_at_each_change(bucket / "top", S3Store, [], 1, storage_options=bucket.options)


def test_a_failed_save_leaves_nothing(bucket, proxy):
    state = small_state() | {"large": torch.ones(5_000_000)}
    with safeckpt.Checkpointer(bucket / "run", state, keep_last=1, storage_options=proxy.options) as ckpt:
        ckpt.save(1)
        ckpt.wait()
        proxy.fault = first(1, "PUT partNumber=2", 403)
        ckpt.save(2)
        with pytest.raises(PermissionError, match="checkpoint-2/state/large"):
            ckpt.wait()
    assert bucket.tops("run/") == ["checkpoint-1"] and not bucket.uploads()


@pytest.mark.slow
def test_a_live_run_keeps_its_root_and_a_killed_ones_leftovers_go(bucket, proxy, monkeypatch):
    code = """
        import json, sys, torch, safeckpt
        from safeckpt.storage import lock
        lock.BEAT_SECONDS = 0.2
        state, options = {"a": torch.ones(10**7)}, json.loads(sys.argv[2])
        with safeckpt.Checkpointer(sys.argv[1], state, storage_options=options) as ckpt:
            print(input("open\\n"))
            ckpt.save(1)
    """
    command, given = python(code, bucket / "run", json.dumps(proxy.options)), {"storage_options": bucket.options}
    with subprocess.Popen(command, env=environment(), stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
        proxy.fault = lambda line: (writer.kill() or ("up", 0)) if "POST" in line and "uploadId" in line else None
        assert writer.stdout.readline() == b"open\n"
        with pytest.raises(safeckpt.CheckpointError, match=f"another run is using it .process {writer.pid}"):
            resumed(bucket / "run", **given)
        writer.communicate(b"\n")
    assert bucket.uploads() and safeckpt.latest(bucket / "run", **given) is None
    monkeypatch.setattr(lock_holder, "_process_space", lambda: "another host")
    monkeypatch.setattr(lock, "EXPIRY_SECONDS", 0.5)
    started = time.monotonic()
    assert resumed(bucket / "run", **given) == (0, -1) and time.monotonic() - started > 0.5
    assert bucket.keys() == bucket.uploads() == []


def test_a_run_that_was_taken_for_dead_changes_nothing_more(bucket):
    with safeckpt.Checkpointer(bucket / "run", small_state(), keep_last=1, storage_options=bucket.options) as ckpt:
        ckpt.save(1)
        ckpt.wait()
        bucket.put("run/.safeckpt-run.lock", b"process 1 on elsewhere\n0123\n")
        with pytest.raises(safeckpt.CheckpointError, match=r"taken it over \(process 1 on elsewhere"):
            ckpt.save(2)
    assert bucket.tops("run/") == [".safeckpt-run.lock", "checkpoint-1"]


@pytest.mark.parametrize("size", [1, 5_000_000])
def test_a_writer_that_wakes_in_mid_save_spares_its_successors_checkpoint(bucket, monkeypatch, size):
    from safeckpt.tensorio.write import flat_file

    def saved(value):
        state = {"model": {"w": torch.full((size,), value)}}
        with safeckpt.Checkpointer(bucket / "run", state, background=False, storage_options=bucket.options) as ckpt:
            ckpt.save(1)

    def stall(*arguments, real=flat_file.write_file):
        monkeypatch.setattr(flat_file, "write_file", real)
        bucket.delete("run/.safeckpt-run.lock")
        saved(2.0)
        real(*arguments)

    monkeypatch.setattr(flat_file, "write_file", stall)
    # As for an identity that may not abort uploads, and a stall just after the check of the lock. That leaves the
    # conditional write as the only guard.
    monkeypatch.setattr(lock.Lock, "check", lambda _: None)
    monkeypatch.setattr(S3Store, "drop_uploads", lambda *_, **__: None)
    with pytest.raises(OSError, match="Another writer"):
        saved(1.0)
    newest = safeckpt.latest(bucket / "run", storage_options=bucket.options)
    assert safeckpt.load(newest, storage_options=bucket.options)["model"]["w"][0] == 2


def test_a_save_costs_the_same_however_many_are_kept_for_good(bucket, proxy):
    options, costs = {"keep_last": 1, "keep_every": 1, "background": False, "storage_options": proxy.options}, []
    with safeckpt.Checkpointer(bucket / "run", {"a": 1}, **options) as ckpt:
        for step in range(1, 5):
            proxy.requests.clear()
            ckpt.save(step)
            costs.append(len([line for line in proxy.requests if "run.lock" not in line]))
    assert costs[1] == costs[-1]


@pytest.fixture(scope="module")
def sharded(s3_port, tmp_path_factory):
    bucket = stores.Bucket(s3_port)
    given = {"RUN_URL": bucket / "run", "RUN_OPTIONS": json.dumps(bucket.options)}
    return Launch(stored_runs, tmp_path_factory.mktemp("ranks"), **given), bucket


@pytest.mark.slow
@each_case_of(stored_runs)
def test_on_two_ranks(sharded, name):
    sharded[0].check(name)


@pytest.mark.slow
def test_one_process_loads_what_ranks_have_stored(sharded):
    _, bucket = sharded
    assert "state/optimizer.pieces-1.safetensors" in bucket.keys("run/fsdp2/checkpoint-2/")
    assert (
        len(safeckpt.load(bucket / "run/fsdp2/checkpoint-2", storage_options=bucket.options)["optimizer"]["state"]) > 5
    )

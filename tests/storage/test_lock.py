"""A writer that has lost its lock changes nothing more."""

import contextlib
import errno
import os
import shutil
import signal
import subprocess
import threading

import pytest
import torch

import safeckpt
from safeckpt.commit.rename import RenameCommitter
from safeckpt.storage import lock
from safeckpt.storage.common import syscalls
from safeckpt.tensorio.write import background, flat_file
from tests.support.depth import THOROUGH, if_thorough
from tests.support.mounts import refusing
from tests.support.nodes import as_node
from tests.support.processes import environment, python
from tests.support.runs import resumed, save_steps, set_value, small_state, steps_in


@pytest.mark.parametrize("shard_size", [None, pytest.param(64, marks=pytest.mark.slow)])
def test_a_stalled_writer_spares_its_successors_weights(bucket, monkeypatch, shard_size):
    def save(value):
        state = {name: torch.full((16,), value) for name in "abc"}
        safeckpt.save(state, bucket / "weights/", max_shard_size=shard_size, storage_options=bucket.options)

    def stall(*arguments, real=flat_file.write_file):
        monkeypatch.setattr(flat_file, "write_file", real)
        bucket.delete("weights/.safeckpt.lock")  # as when its lease has run out
        save(2.0)
        real(*arguments)

    monkeypatch.setattr(flat_file, "write_file", stall)
    with pytest.raises(safeckpt.CheckpointError, match="another run has taken it over"):
        save(1.0)
    loaded = safeckpt.load(bucket / "weights", storage_options=bucket.options)
    assert torch.cat(list(loaded.values())).unique().tolist() == [2.0]


def test_a_run_whose_folder_another_has_taken_deletes_nothing(tmp_path):
    with safeckpt.Checkpointer(tmp_path, small_state(), keep_last=1, background=False) as old:
        old.save(1)
        os.unlink(tmp_path / ".safeckpt-run.lock")
        with safeckpt.Checkpointer(tmp_path, small_state(), background=False) as new:
            new.save(2)
            with pytest.raises(safeckpt.CheckpointError, match="another run has taken it over"):
                old.save(3)
            old.close()
            new.save(4)
    assert steps_in(tmp_path) == [1, 2, 4]


def test_a_lock_file_that_was_purged_is_taken_again(tmp_path):
    with safeckpt.Checkpointer(tmp_path, small_state(7), background=False) as ckpt:
        os.unlink(tmp_path / ".safeckpt-run.lock")
        ckpt.save(1)
        with pytest.raises(safeckpt.CheckpointError, match="another run in this process is using it"):
            save_steps(tmp_path, [2])
    assert resumed(tmp_path) == (1, 7) and os.listdir(tmp_path) == ["checkpoint-1"]


@pytest.mark.parametrize("removed", ["", ".safeckpt-run.lock"], ids=["root", "lock"])
@pytest.mark.parametrize("is_background", [False, True])
def test_a_run_whose_folder_was_used_by_one_that_has_ended(tmp_path, removed, is_background):
    root = tmp_path / "run"
    with safeckpt.Checkpointer(root, small_state(), keep_last=1, background=is_background) as old:
        old.save(1)
        old.wait()
        os.unlink(root / removed) if removed else shutil.rmtree(root)
        save_steps(root, [2, 3])
        for step in (50, 51):
            with pytest.raises(safeckpt.CheckpointError, match="another run has taken it over"):
                old.save(step)
    assert steps_in(root) == [1] * bool(removed) + [2, 3]


def test_a_lock_that_is_lost_between_the_commit_and_retention_is_raised(tmp_path, monkeypatch):
    def publish(self, staged, real=RenameCommitter.publish):
        real(self, staged)
        (tmp_path / "other").write_text("process 1 on elsewhere\n0123\n")
        os.replace(tmp_path / "other", tmp_path / ".safeckpt-run.lock")

    with safeckpt.Checkpointer(tmp_path, small_state(), keep_last=1, background=False) as ckpt:
        ckpt.save(1)
        monkeypatch.setattr(RenameCommitter, "publish", publish)
        with pytest.raises(safeckpt.CheckpointError, match=r"taken it over \(process 1 on elsewhere"):
            ckpt.save(2)
    assert steps_in(tmp_path) == [1, 2] and (tmp_path / ".safeckpt-run.lock").exists()


ON_ANOTHER_NODE = """
    import sys, pytest, safeckpt
    from tests.support.nodes import as_node
    from tests.support.runs import small_state
    as_node(pytest.MonkeyPatch(), "node-a")
    with safeckpt.Checkpointer(sys.argv[1], small_state(1), keep_last=1, background=False) as ckpt:
        ckpt.save(1)
        input("saved\\n")
        ckpt.save(9)
"""


def test_where_locks_are_local_a_second_node_is_refused_and_a_stalled_one_is_fenced(tmp_path, monkeypatch):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(python(ON_ANOTHER_NODE, tmp_path), env=environment(), text=True, **pipes) as first:
        assert first.stdout.readline() == "saved\n"
        as_node(monkeypatch, "node-b", expiry=30)
        with pytest.raises(safeckpt.CheckpointError, match=f"another run is using it .process {first.pid} on node-a"):
            resumed(tmp_path)
        first.send_signal(signal.SIGSTOP)
        try:
            monkeypatch.setattr(lock, "EXPIRY_SECONDS", 0.3)
            save_steps(tmp_path, [2])
        finally:
            first.send_signal(signal.SIGCONT)
        assert "another run has taken it over" in first.communicate("\n")[1]
    assert sorted(os.listdir(tmp_path)) == ["checkpoint-1", "checkpoint-2"]


def test_without_flock_a_second_run_is_refused_too(tmp_path, monkeypatch):
    monkeypatch.setattr(syscalls, "try_lock", lambda fd: None)
    with safeckpt.Checkpointer(tmp_path, small_state()), pytest.raises(safeckpt.CheckpointError, match="is using it"):
        resumed(tmp_path)
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize("left", ["a copy", "by 0.1.0", "by a power cut"])
def test_a_lock_that_is_surely_dead_is_taken_without_waiting(tmp_path, monkeypatch, left):
    with safeckpt.Checkpointer(tmp_path / "live", small_state(1), background=False) as ckpt:
        ckpt.save(1)
        path = shutil.copytree(tmp_path / "live", tmp_path / "copy") / ".safeckpt-run.lock"
        if left != "a copy":
            path.write_bytes(bytes(200) if left == "by a power cut" else b"\n".join(path.read_bytes().split(b"\n")[:2]))
        monkeypatch.setattr(lock.time, "sleep", pytest.fail)
        assert resumed(tmp_path / "copy") == (1, 1)


@pytest.mark.parametrize("name", ["weights", "run"])
def test_what_a_kill_has_left_on_a_full_disk_goes_first(tmp_path, monkeypatch, name):
    folder = tmp_path / name
    if name == "weights":
        safeckpt.save({"a": torch.ones(9), "b": torch.ones(9)}, tmp_path / "other", max_shard_size=1)
        folder.mkdir()
        left = shutil.copy(next((tmp_path / "other").glob("*-00001-*")), folder)
    else:
        save_steps(folder, [1])
        left = shutil.copytree(folder / "checkpoint-1", folder / ".safeckpt-new-2-0123456789abcdef")
    (folder / ".safeckpt-run.lock").touch() if name == "run" else None

    def when_there_is_room(real):
        return lambda *a, **k: (refusing(errno.ENOSPC) if os.path.exists(left) else real)(*a, **k)

    for module, call in ((os, "mkdir"), (os, "pwrite"), (os, "rename"), (lock, "record_of")):
        monkeypatch.setattr(module, call, when_there_is_room(getattr(module, call)))
    save_steps(folder, [2], keep_last=1) if name == "run" else safeckpt.save({"a": torch.ones(1)}, folder)
    assert os.listdir(folder) == ["checkpoint-2" if name == "run" else "model.safetensors"]


CHANGES = ("put_object", "delete_object", "complete_multipart_upload", "abort_multipart_upload")


class Stall:
    """Stops the first writer, with all its threads, after it has checked its lock and before a request goes out."""

    def __init__(self, bucket, number, succeed):
        self.root, self.has_stalled = f"run-{number}", False
        self._bucket, self._left, self._succeed, self._store, self._turn = (
            bucket,
            number,
            succeed,
            None,
            threading.Lock(),
        )

    @contextlib.contextmanager
    def watching(self):
        from safeckpt.storage.remote.s3 import S3Store

        def request(store, url, method, real=S3Store._request, **arguments):
            self._store = self._store or store
            if store is self._store:
                with self._turn:
                    if method in CHANGES and not url.endswith(".lock"):
                        self._count()
            return real(store, url, method, **arguments)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(S3Store, "_request", request)
            try:
                yield
            except safeckpt.CheckpointError as error:
                assert self.has_stalled and "another run has taken it over" in str(error)

    def _count(self):
        self._left -= 1
        if self._left == -1:
            self.has_stalled = True
            for key in self._bucket.keys(f"{self.root}/.safeckpt"):  # as when the lease has run out
                self._bucket.delete(f"{self.root}/.safeckpt{key}")
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(background, "_lane", background._Lane())  # as in another process
                self._succeed(self.root)


def stall_before_each_change(bucket, write, succeed, check):
    number = 0
    while True:
        write((stall := Stall(bucket, number, succeed)).root, stall.watching)
        if not stall.has_stalled:
            return number
        check(stall.root)
        number += 1 if THOROUGH else 9


@pytest.mark.slow
def test_no_late_request_harms_a_successor_that_writes_the_same_bytes(bucket):
    given = {"storage_options": bucket.options, "keep_last": 1, "background": False, "signals": ()}

    def save(root, steps):
        torch.manual_seed(0)
        with safeckpt.Checkpointer(bucket / root, state := small_state(), **given) as ckpt:
            for step in steps:
                set_value(state, step)
                ckpt.save(step)

    def write(root, stalling):
        save(root, [2])
        bucket.delete(f"{root}/checkpoint-2/safeckpt_manifest.json")  # as a killed save leaves it
        bucket.put(f"{root}/checkpoint-2/.safeckpt-unfinished", b"[]")
        with stalling():
            save(root, [1, 2, 2])

    def check(root):
        assert resumed(bucket / root, **given) == (2, 2) and bucket.tops(f"{root}/") == ["checkpoint-2"]
        assert len(bucket.keys(f"{root}/")) == 4

    assert stall_before_each_change(bucket, write, lambda root: save(root, [2]), check) > 30


@pytest.mark.slow
@pytest.mark.parametrize(
    ("old", "stale", "new"), [(64, None, 64), *if_thorough((None, None, None), (None, 64, None), (64, 64, 64))]
)
def test_no_late_request_harms_a_successors_weights(bucket, old, stale, new):
    def save(root, value, size):
        state = {name: torch.full((16,), value) for name in "ab"}
        safeckpt.save(state, bucket / f"{root}/", max_shard_size=size, storage_options=bucket.options)

    def write(root, stalling):
        save(root, 0.0, old)
        with stalling():
            save(root, 1.0, stale)

    def check(root):
        loaded = safeckpt.load(bucket / root, storage_options=bucket.options)
        assert torch.cat(list(loaded.values())).unique().tolist() == [2.0]

    assert stall_before_each_change(bucket, write, lambda root: save(root, 2.0, new), check)


def test_a_late_renewal_does_not_take_a_lease_back(bucket, monkeypatch):
    from safeckpt.storage import fs
    from safeckpt.storage.locations import resolve

    held = lock.acquire(path := resolve(bucket / "lock", bucket.options), wait=False)

    def swap(*arguments, real=fs.swap):
        bucket.put("lock", b"process 1 on elsewhere\n0123\n")
        real(*arguments)

    monkeypatch.setattr(fs, "swap", swap)
    monkeypatch.setattr(lock, "BEAT_SECONDS", 0)
    with pytest.raises(safeckpt.CheckpointError, match="process 1 on elsewhere"):
        held.check()
    held.close()
    assert lock.holder_of(path) == "process 1 on elsewhere\n0123"


def test_a_store_that_knows_no_conditions_still_serves(bucket, monkeypatch):
    from safeckpt.storage.remote.s3 import S3Store

    def request(store, url, method, real=S3Store._request, **arguments):
        is_conditional = arguments.keys() & {"IfMatch", "IfNoneMatch"}
        return (
            None
            if is_conditional and "NotImplemented" in arguments["unless"]
            else real(store, url, method, **arguments)
        )

    monkeypatch.setattr(S3Store, "_request", request)
    save_steps(bucket / "run", [1, 2], keep_last=1, storage_options=bucket.options)
    assert bucket.tops("run/") == ["checkpoint-2"]

import errno
import itertools
import os
import signal
import stat
import subprocess
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import safeckpt
from tests.support.platforms import as_macos, open_paths
from tests.support.processes import environment, python, run


@pytest.fixture
def old(path):
    """An earlier checkpoint, which must be all that the folder holds when the test ends."""
    safeckpt.save("old", path)
    threads = threading.active_count()
    yield
    assert safeckpt.load(path) == "old"
    assert os.listdir(path.parent) == [path.name]
    assert threading.active_count() == threads
    assert not any(str(path.parent) in name for name in open_paths())


def fail_at(monkeypatch, name, nth, error):
    real, calls = getattr(os, name), itertools.count()

    def call(*arguments):
        if next(calls) == nth:
            raise error
        return real(*arguments)

    monkeypatch.setattr(os, name, call)


@pytest.mark.parametrize(("name", "nth"), [("pwrite", 0), ("pwrite", 3), ("pwrite", 6), ("fsync", 0), ("replace", 0)])
def test_a_failure_at_any_step_names_the_path_and_the_cause(old, path, large_state, monkeypatch, name, nth):
    fail_at(monkeypatch, name, nth, OSError(errno.ENOSPC, "No space left on device"))
    with pytest.raises(OSError, match="No space left") as caught:
        safeckpt.save(large_state, path)
    assert (caught.value.errno, caught.value.filename) == (errno.ENOSPC, str(path))


@pytest.mark.parametrize("handicap", [lambda _: None, as_macos], ids=["reserving", "writing"])
def test_a_disk_that_is_really_full(tmp_path, large_state, monkeypatch, handicap):
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=20m", "tmpfs", tmp_path], capture_output=True).returncode:
        pytest.skip("mounting a small file system needs root")
    try:
        handicap(monkeypatch)
        safeckpt.save("old", tmp_path / "state")
        with pytest.raises(OSError, match=r"No space left on device. Free some space.*state"):
            safeckpt.save(large_state, tmp_path / "state")
        assert safeckpt.load(tmp_path / "state") == "old" and os.listdir(tmp_path) == ["state"]
    finally:
        subprocess.run(["umount", tmp_path], check=True)


def test_ctrl_c(old, path):
    code = """
        import os, signal, sys, threading, torch, safeckpt
        signal.signal(signal.SIGINT, signal.default_int_handler)
        pwrite = os.pwrite
        def interrupt(fd, data, offset):
            if 10 << 20 < offset < 16 << 20:
                os.kill(os.getpid(), signal.SIGINT)
            return pwrite(fd, data, offset)
        os.pwrite = interrupt
        try:
            safeckpt.save(torch.ones(50_000_000), sys.argv[1])
        except KeyboardInterrupt:
            print("interrupted", threading.active_count())
    """
    assert run(python(code, path)).split() == ["interrupted", "1"]


@pytest.mark.parametrize("call", ["pwrite", "replace"])
def test_a_kill_leaves_the_old_file_and_the_next_save_sweeps_up(old, path, call):
    code = """
        import os, signal, sys, torch, safeckpt
        setattr(os, sys.argv[2], lambda *_: os.kill(os.getpid(), signal.SIGKILL))
        safeckpt.save(torch.ones(10_000_000), sys.argv[1])
    """
    assert subprocess.run(python(code, path, call), env=environment()).returncode == -signal.SIGKILL
    assert len(os.listdir(path.parent)) == (3 if call == "pwrite" else 2)  # the first write is a trial
    safeckpt.save(1, path.with_name("next"))
    path.with_name("next").unlink()


def test_data_is_synced_before_the_rename_and_the_folder_after(path, monkeypatch):
    events = []

    def log(name, describe):
        real = getattr(os, name)
        monkeypatch.setattr(os, name, lambda *arguments: events.append(describe(arguments[0])) or real(*arguments))

    log("pwrite", lambda _: "write")
    log("fsync", lambda fd: "sync folder" if stat.S_ISDIR(os.fstat(fd).st_mode) else "sync file")
    log("replace", lambda _: "rename")
    safeckpt.save(torch.ones(5000), path)
    assert [event for event, _ in itertools.groupby(events)] == ["write", "sync file", "rename", "sync folder"]
    events.clear()
    safeckpt.save(torch.ones(5000), path, durable=False)
    assert [event for event, _ in itertools.groupby(events)] == ["write", "rename"]


@pytest.mark.parametrize("protected", ["file", "folder"])
def test_no_permission(protected):
    save, me = safeckpt.save, os.geteuid()
    with tempfile.TemporaryDirectory() as folder:  # pytest's own folder is closed to other users
        path = Path(folder) / "state"
        save("old", path)
        os.chmod(path, 0o444 if protected == "file" else 0o666)
        os.chmod(folder, 0o777 if protected == "file" else 0o555)
        os.seteuid(me or 65534)  # root may write anything
        try:
            with pytest.raises(PermissionError, match=rf"write permission.*{path}"):
                save("new", path)
        finally:
            os.seteuid(me)
        assert safeckpt.load(path) == "old" and os.listdir(folder) == ["state"]


def test_a_missing_folder(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"Create the folder first.*absent/state"):
        safeckpt.save(1, tmp_path / "absent" / "state")


def test_a_new_file_follows_the_umask_and_a_replaced_one_keeps_its_mode(path):
    previous = os.umask(0o022)
    try:
        safeckpt.save(1, path)
        assert stat.S_IMODE(path.stat().st_mode) == 0o644
        path.chmod(0o660)
        safeckpt.save(2, path)
        assert stat.S_IMODE(path.stat().st_mode) == 0o660
    finally:
        os.umask(previous)


def test_a_symlink_stays_and_its_target_is_updated(path, tmp_path):
    (tmp_path / "elsewhere").mkdir()
    path.symlink_to("elsewhere/real")
    for value in ("created", "replaced"):
        safeckpt.save(value, path)
        assert path.is_symlink() and safeckpt.load(tmp_path / "elsewhere" / "real") == value


def test_the_longest_name_a_file_may_have(tmp_path):
    safeckpt.save(1, tmp_path / ("n" * 255))
    assert safeckpt.load(tmp_path / ("n" * 255)) == 1


def test_writers_and_readers_racing_on_one_path_see_whole_files(path):
    def save_and_load(number):
        safeckpt.save(torch.full((50_000,), number), path, durable=False)
        return len(safeckpt.load(path).unique())

    with ThreadPoolExecutor(6) as pool:
        assert set(pool.map(save_and_load, range(200))) == {1}
    assert os.listdir(path.parent) == [path.name]

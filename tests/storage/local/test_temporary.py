import os
import shutil
import time
import types

import pytest

import safeckpt
from safeckpt.storage.common import interface, names, syscalls
from safeckpt.storage.local.temporary import scratch_folder
from tests.support.platforms import as_windows
from tests.support.processes import python, run

OTHER_HOST = ".safeckpt-00000000-0123456789abcdef.tmp"


def age(path):
    then = time.time() - interface.ABANDONED_AFTER_SECONDS - 1
    os.utime(path, (then, then))


def test_a_live_writers_file_stays_however_old(path):
    unfinished = path.with_name(names.temporary_file())
    with open(unfinished, "wb") as file:
        assert syscalls.try_lock(file.fileno())
        age(unfinished)
        safeckpt.save(1, path)
        assert unfinished.exists()
    safeckpt.save(1, path)
    assert not unfinished.exists()


@pytest.mark.parametrize("writer", ["on another host", "without locks"])
def test_where_no_lock_can_tell_a_file_goes_only_once_it_is_old(path, monkeypatch, writer):
    if writer == "without locks":
        as_windows(monkeypatch)
    unfinished = path.with_name(OTHER_HOST if writer == "on another host" else names.temporary_file())
    unfinished.touch()
    safeckpt.save(1, path)
    assert unfinished.exists()
    age(unfinished)
    safeckpt.save(1, path)
    assert not unfinished.exists()


def test_files_that_are_not_ours_stay(path):
    others = [path.with_name(name) for name in (".safeckpt-notes.tmp", "state.tmp", OTHER_HOST + ".keep")]
    for other in others:
        other.touch()
        age(other)
    safeckpt.save(1, path)
    assert all(other.exists() for other in others)


def test_another_hosts_file_goes_sooner_if_it_fills_the_disk(path, monkeypatch):
    (unfinished := path.with_name(OTHER_HOST)).touch()
    monkeypatch.setattr(shutil, "disk_usage", lambda _: types.SimpleNamespace(free=10))
    safeckpt.save(1, path)
    assert unfinished.exists()
    os.utime(unfinished, (time.time() - 60,) * 2)
    safeckpt.save(1, path)
    assert not unfinished.exists()


def test_a_scratch_folder_goes_once_its_writer_is_dead(path):
    code = """
        import os, sys
        from safeckpt.storage.local.temporary import scratch_folder
        with scratch_folder(sys.argv[1]) as scratch:
            os.mkdir(os.path.join(scratch, "half written"))
            os._exit(0)
    """
    run(python(code, path.parent))
    (of_0_1_0 := path.with_name("_safeckpt-k3_x9qab")).mkdir()
    age(of_0_1_0)
    assert len(list(path.parent.glob("_safeckpt-*"))) == 2
    with scratch_folder(str(path.parent)) as live:
        safeckpt.save(1, path)
        assert list(map(str, path.parent.glob("_safeckpt-*"))) == [live]
    assert os.listdir(path.parent) == [path.name]

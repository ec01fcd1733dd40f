import os
import time

import safeckpt
from safeckpt.storage.common import interface, names, syscalls
from tests.support.platforms import as_windows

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


def test_another_hosts_file_goes_only_once_it_is_old(path):
    unfinished = path.with_name(OTHER_HOST)
    unfinished.touch()
    safeckpt.save(1, path)
    assert unfinished.exists()
    age(unfinished)
    safeckpt.save(1, path)
    assert not unfinished.exists()


def test_without_locks_age_decides(path, monkeypatch):
    as_windows(monkeypatch)
    unfinished = path.with_name(names.temporary_file())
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

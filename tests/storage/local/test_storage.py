"""The limits and the refusals of a system."""

import errno
import itertools
import os
import shutil

import pytest
import torch

import safeckpt
from safeckpt.storage import fs
from safeckpt.storage.common import syscalls
from tests.support.mounts import refusing
from tests.support.processes import python, run
from tests.support.runs import resumed, save_steps


def test_more_shards_than_a_process_may_open(tmp_path):
    code = """
        import resource, sys, torch, safeckpt
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        state = {f"w{n}": torch.full((4,), n) for n in range(300)}
        safeckpt.save(state, folder := sys.argv[1], max_shard_size=32, durable=False)
        safeckpt.load_into(target := {name: torch.zeros(4).long() for name in state}, folder)
        for loaded in (target, safeckpt.load(folder), safeckpt.load(folder, mmap=True)):
            assert all(loaded[name].equal(value) for name, value in state.items())
        assert safeckpt.verify(folder).ok and safeckpt.diff(folder, folder).equal
    """
    run(python(code, tmp_path))
    assert len(os.listdir(tmp_path)) == 301


def test_a_file_that_is_not_kept_open_is_never_read_as_a_mix(path, monkeypatch):
    monkeypatch.setattr(syscalls, "open_file_limit", lambda: 0)
    safeckpt.save("old", path)
    with fs.open_file(str(path)) as source:
        assert source.read(0, 8) == path.read_bytes()[:8]
        safeckpt.save("new", path)
        with pytest.raises(OSError, match="replaced or removed"):
            source.read(0, 8)


@pytest.mark.parametrize(
    "error",
    [
        OSError(errno.EMFILE, os.strerror(errno.EMFILE)),
        RuntimeError("unable to mmap 512 bytes from file </proc/self/fd/3>: Cannot allocate memory (12)"),
    ],
)
def test_a_limit_is_no_damage_to_a_pickle(path, monkeypatch, error):
    def load(*_, **__):
        raise error

    torch.save(torch.ones(2), path)
    monkeypatch.setattr(torch.serialization, "load", load)
    for read in (safeckpt.load, safeckpt.verify):
        with pytest.raises(OSError, match="not at fault"):
            read(path)


def test_a_limit_is_no_damage_to_the_doctor(tmp_path, monkeypatch, cli):
    save_steps(tmp_path, [1])
    monkeypatch.setattr(os, "preadv", refusing(errno.ENOMEM))
    assert cli("doctor", tmp_path).status == 2


def test_a_rename_that_a_scanner_holds_up_is_tried_again(tmp_path, monkeypatch, no_waiting):
    def at_the_third_try(real):
        tries = itertools.count(1)
        return lambda *arguments: (refusing(errno.EACCES) if next(tries) % 3 else real)(*arguments)

    for name in ("rename", "replace"):
        monkeypatch.setattr(os, name, at_the_third_try(getattr(os, name)))
    safeckpt.save(1, tmp_path / "file")
    save_steps(tmp_path / "run", [1, 2], keep_last=1)
    assert safeckpt.load(tmp_path / "file") == 1 and resumed(tmp_path / "run") == (2, 2)
    assert os.listdir(tmp_path / "run") == ["checkpoint-2"]


@pytest.mark.parametrize("going, left", [("", []), ("inner", ["a"])])
def test_a_folder_that_is_removed_while_it_is_listed_holds_nothing(tmp_path, monkeypatch, going, left):
    (inner := tmp_path / "inner").mkdir()
    for file in (tmp_path / "a", inner / "b"):
        file.touch()
    assert fs.files_in(str(tmp_path)) == ["a", "inner/b"]
    scan = os.scandir

    def scan_too_late(path):
        if os.path.normpath(path) == str(tmp_path / going):
            monkeypatch.undo()
            shutil.rmtree(path)
        return scan(path)

    monkeypatch.setattr(os, "scandir", scan_too_late)
    assert fs.files_in(str(tmp_path)) == left


def test_a_folder_that_fails_to_be_listed_is_not_taken_for_empty(tmp_path, monkeypatch):
    def fail(path):
        raise OSError(errno.EIO, os.strerror(errno.EIO), path)

    monkeypatch.setattr(os, "scandir", fail)
    with pytest.raises(OSError, match="Input/output error"):
        fs.files_in(str(tmp_path))

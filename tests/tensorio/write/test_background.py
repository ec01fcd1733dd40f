import errno
import io
import os
import subprocess
import threading
from concurrent import futures

import numpy as np
import pytest
import torch

import safeckpt
from safeckpt.distributed import snapshots
from safeckpt.storage.common.syscalls import address_of
from safeckpt.storage.local.files import LocalSink
from safeckpt.tensorio.write import background, snapshot
from tests.support.compare import assert_same
from tests.support.models import Tied
from tests.support.processes import environment, python, run


@pytest.fixture(autouse=True)
def no_snapshot_memory():
    background.release_memory()  # some tests change the size of a slab, which those that are kept would not have
    yield
    background.release_memory()


def test_the_file_is_the_one_that_save_writes(tmp_path, large_state, monkeypatch):
    monkeypatch.setattr(snapshot, "SLAB", 1 << 20)
    state = large_state | {"tied": Tied(), "conj": torch.randn(3, dtype=torch.cfloat).conj(), "empty": torch.ones(0)}
    safeckpt.save(state, tmp_path / "now", metadata={"a": "b"})
    future = safeckpt.save_async(state, tmp_path / "later", metadata={"a": "b"})
    assert isinstance(future, futures.Future)
    assert future.result() is None
    assert (tmp_path / "later").read_bytes() == (tmp_path / "now").read_bytes()


def test_the_disk_is_given_the_snapshot_itself(tmp_path, large_state, monkeypatch):
    slabs, given = [], []
    allocate, write = snapshot.host_memory, LocalSink.write_pages
    monkeypatch.setattr(snapshot, "SLAB", 4 << 20)
    monkeypatch.setattr(snapshot, "host_memory", lambda size: slabs.append(allocate(size)) or slabs[-1])
    monkeypatch.setattr(LocalSink, "write_pages", lambda sink, *what: given.append(what) or write(sink, *what))
    with safeckpt.Checkpointer(tmp_path, {"first": torch.ones(5), "second": large_state}) as ckpt:
        ckpt.save(1)
    assert all(any(data.obj is slab.obj for slab in slabs) for data, _ in given)
    assert not any(number % 4096 for data, offset in given for number in (address_of(data), len(data), offset))
    assert (
        sum(len(data) for data, _ in given) > 0.99 * (tmp_path / "checkpoint-1/state/second.safetensors").stat().st_size
    )
    assert_same(safeckpt.load(tmp_path / "checkpoint-1")["second"], large_state)


@pytest.mark.parametrize("size", [0, 1, 4095, 4096, 4097, (1 << 20) - 1, 1 << 20, (1 << 20) + 1, (17 << 20) + 5])
@pytest.mark.parametrize("place", ["file", "stream", "shards"])
def test_sizes_at_the_boundaries_of_pages_and_slabs(tmp_path, monkeypatch, size, place):
    monkeypatch.setattr(snapshot, "SLAB", 1 << 20)
    state = {name: torch.randint(256, (size,), dtype=torch.uint8) for name in "ab"} | {"c": torch.rand(size % 5000)}
    target = io.BytesIO() if place == "stream" else tmp_path / place
    safeckpt.save_async(state, target, **{"max_shard_size": size + 1} if place == "shards" else {}).result()
    assert_same(safeckpt.load(io.BytesIO(target.getvalue()) if place == "stream" else target), state)


@pytest.mark.parametrize("place", ["file", "folder/"])
def test_it_holds_the_values_at_the_call(tmp_path, monkeypatch, gate, place):
    def build():
        return {"t": torch.zeros(300_000), "a": np.zeros(3), "b": bytearray(5000), "l": [0]}

    monkeypatch.chdir(tmp_path)
    future = safeckpt.save_async(state := build(), place)
    monkeypatch.chdir("/")
    for value in state.values():
        value[0] = 1
    assert not future.done()
    assert not future.cancel()
    gate.set()
    future.result()
    assert_same(safeckpt.load(tmp_path / place), build())


@pytest.mark.parametrize("second", [safeckpt.save, safeckpt.save_async])
def test_the_next_save_waits_for_the_one_in_flight(path, gate, second):
    first = safeckpt.save_async(torch.zeros(4), path)
    threading.Timer(0.1, gate.set).start()
    second(torch.ones(4), path)
    assert first.done()
    background.wait_until_idle()
    assert safeckpt.load(path).sum() == 4


def test_memory_is_allocated_once(monkeypatch):
    sizes, allocate = [], snapshot.host_memory
    monkeypatch.setattr(snapshot, "host_memory", lambda size: sizes.append(size) or allocate(size))
    for value in range(3):
        safeckpt.save_async(torch.full((1000,), value), file := io.BytesIO()).result()
        assert safeckpt.load(io.BytesIO(file.getvalue()))[0] == value
    assert len(sizes) == 1


def refuse_memory(size):
    raise OSError(errno.ENOMEM, "no memory")


@pytest.mark.parametrize("patch", [(snapshots, "free_memory", lambda: 1000), (snapshot, "host_memory", refuse_memory)])
def test_without_memory_it_saves_in_the_foreground_and_says_so(path, monkeypatch, caplog, patch):
    monkeypatch.setattr(*patch)
    assert safeckpt.save_async(torch.ones(1000), path).done()
    assert safeckpt.load(path).sum() == 1000
    assert "would not fit in memory" in caplog.text


def test_a_refusal_comes_at_the_call(path):
    with pytest.raises(safeckpt.UnsupportedValueError):
        safeckpt.save_async({"f": lambda: 0}, path)


def test_a_failure_is_raised_by_the_future_or_else_by_the_next_call(tmp_path, path):
    with pytest.raises(FileNotFoundError):
        safeckpt.save_async(1, tmp_path / "no" / "folder").result()
    safeckpt.save_async(1, tmp_path / "no" / "folder")
    with pytest.raises(FileNotFoundError, match="Create the folder"):
        safeckpt.save_async(2, path)
    safeckpt.save_async(3, path).result()
    assert safeckpt.load(path) == 3


def test_a_failure_that_nobody_saw_fails_the_process(tmp_path):
    code = """
        import sys, safeckpt
        log = open(sys.argv[2], "w")
        log.write("not flushed")
        safeckpt.save_async(1, sys.argv[1])
    """
    command = python(code, tmp_path / "no" / "folder", tmp_path / "log")
    done = subprocess.run(command, env=environment(), capture_output=True, text=True)
    assert done.returncode == 1
    assert "FileNotFoundError" in done.stderr
    assert (tmp_path / "log").read_text() == "not flushed"


def test_the_process_waits_for_saves_at_its_exit_and_forks_do_not(tmp_path):
    code = """
        import atexit, os, sys, time, torch, safeckpt
        from safeckpt.tensorio.write import flat_file
        os.chdir(sys.argv[1])
        write = flat_file.write_file
        flat_file.write_file = lambda *arguments: time.sleep(0.3) or write(*arguments)
        atexit.register(safeckpt.save_async, torch.ones(3), "at exit")
        safeckpt.save_async(torch.ones(3), "parent")
        if not os.fork():
            safeckpt.save_async(torch.ones(3), "child").result()
            os._exit(0)
        os.wait()
        safeckpt.save_async(torch.ones(3), "last")
    """
    run(python(code, tmp_path))
    assert {name: safeckpt.load(tmp_path / name).sum() for name in os.listdir(tmp_path)} == dict.fromkeys(
        ["at exit", "parent", "child", "last"], 3
    )


def test_ctrl_c_at_any_line_of_the_start_leaves_nothing_to_wait_for_in_vain(tmp_path):
    code = """
        import itertools, sys, safeckpt
        from tests.support.runs import resumed, small_state

        def interrupting(number, lines):
            def trace(frame, event, _):
                callers = (frame, frame.f_back, frame.f_back and frame.f_back.f_back)
                names = [each.f_code.co_name for each in callers if each]
                is_starting = frame.f_code.co_filename.endswith(("background.py", "in_flight.py", "training/run.py"))
                if not is_starting or not {"start", "commit"} & set(names):
                    return None
                if event in ("line", "return") and next(lines) == number:
                    raise KeyboardInterrupt
                return trace
            return trace

        steps = set()
        for number in itertools.count():
            try:
                with safeckpt.Checkpointer(root := f"{sys.argv[1]}/{number}", small_state(1)) as ckpt:
                    sys.settrace(interrupting(number, itertools.count()))
                    ckpt.save(1)
                    sys.settrace(None)
                break
            except KeyboardInterrupt:
                steps.add(resumed(root)[0])
        assert steps == {0, 1} and number > 30
    """
    run(python(code, tmp_path))

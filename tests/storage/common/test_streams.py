import gzip
import io
import os
import stat
import tempfile
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import safeckpt
from tests.support.compare import assert_same


def test_a_file_object_gets_the_same_bytes_as_a_path(path, large_state):
    file = io.BytesIO()
    safeckpt.save(large_state, file)
    safeckpt.save(large_state, path)
    assert file.getvalue() == path.read_bytes()
    file.seek(0)
    assert_same(safeckpt.load(file), large_state)


@pytest.mark.parametrize("opener", [open, gzip.open])
def test_checkpoints_can_follow_one_another_in_a_stream(path, opener):
    path.touch()
    for item in (b"prefix", torch.ones(3000), {"step": 2}):
        with opener(path, "ab") as file:
            file.write(item) if isinstance(item, bytes) else safeckpt.save(item, file)
            assert not file.closed
    with opener(path, "rb") as file:
        file.read(6)
        assert_same([safeckpt.load(file), safeckpt.load(file)], [torch.ones(3000), {"step": 2}])
        assert file.read() == b""


def test_zip_members_and_temporary_files(path):
    with zipfile.ZipFile(path, "w") as archive, archive.open("state", "w") as member:
        safeckpt.save([torch.ones(2)], member)
    with zipfile.ZipFile(path) as archive, archive.open("state") as member:
        assert_same(safeckpt.load(member), [torch.ones(2)])
    with tempfile.NamedTemporaryFile() as file:
        safeckpt.save(1, file)
        assert safeckpt.load(file.name) == 1


def test_a_named_pipe_is_written_to_and_not_replaced(path, large_state):
    os.mkfifo(path)
    with ThreadPoolExecutor(1) as pool:
        loading = pool.submit(safeckpt.load, path)
        safeckpt.save(large_state, path)
        assert_same(loading.result(), large_state)
    assert stat.S_ISFIFO(path.stat().st_mode)


def test_an_object_that_keeps_what_it_is_given(large_state):
    class Collector(list):
        write = list.append

    pieces = Collector()
    safeckpt.save(large_state, pieces)
    assert_same(safeckpt.load(io.BytesIO(b"".join(pieces))), large_state)


def test_an_object_that_takes_part_of_each_write():
    class Slow(io.BytesIO):
        def write(self, data):
            return super().write(data[:1000])

    file = Slow()
    safeckpt.save(torch.ones(5000), file)
    assert_same(safeckpt.load(io.BytesIO(file.getvalue())), torch.ones(5000))


def test_a_stream_that_was_not_rewound():
    file = io.BytesIO()
    safeckpt.save(1, file)
    with pytest.raises(safeckpt.CorruptCheckpointError, match=r"seek\(0\)"):
        safeckpt.load(file)


def test_things_that_are_not_binary_files(path):
    with open(path, "w") as file, pytest.raises(TypeError, match=r"text mode.*'wb'"):
        safeckpt.save(1, file)
    with pytest.raises(TypeError, match="a path or a binary file object, but got a dict"):
        safeckpt.save(str(path), {})
    with pytest.raises(ValueError, match="Hub can only be loaded"):
        safeckpt.save(1, "hf://owner/name")

import json
import os
import shutil
import threading

import pytest
import torch

import safeckpt
from tests.support.compare import assert_same
from tests.support.files import flip, offset_of
from tests.support.platforms import evict


@pytest.mark.parametrize("cold", [False, True])
@pytest.mark.parametrize(
    ("name", "within"),
    [("odd", 0), ("odd", 12_000_003), ("transposed", 9_000_000), ("small.77", 3), ("bytes", 9_000_000)],
)
def test_damage_names_the_file_and_the_tensor(path, large_state, name, within, cold):
    safeckpt.save(large_state, path)
    flip(path, offset_of(path, name) + within)
    if cold:
        evict(path)
    threads = threading.active_count()
    with pytest.raises(safeckpt.CorruptCheckpointError, match=rf"{path}: tensor '{name}' fails its checksum"):
        safeckpt.load(path)
    assert threading.active_count() == threads


def test_a_page_of_zeros_is_found_wherever_it_is(path):
    safeckpt.save({"w": torch.rand(4096) + 1}, path)
    content = path.read_bytes()
    for start in range(0, len(content), 4096):
        path.write_bytes(content[:start] + bytes(4096) + content[start + 4096 :])
        with pytest.raises(safeckpt.CorruptCheckpointError, match=path.name):
            safeckpt.load(path)


def test_copies_for_other_readers_are_checked_too(path):
    tensor = torch.ones(4)
    safeckpt.save({"a": tensor, "b": tensor}, path, dedupe=False)
    flip(path, offset_of(path, "b"))
    with pytest.raises(safeckpt.CorruptCheckpointError, match="'b'"):
        safeckpt.load(path)


def test_checks_can_be_turned_off(path):
    safeckpt.save(torch.zeros(2, dtype=torch.uint8), path)
    flip(path, -1)
    assert safeckpt.load(path, verify=False).tolist() == [0, 1]


def test_loaded_tensors_own_their_memory(path, tmp_path, large_state):
    safeckpt.save(large_state, path)
    loaded = safeckpt.load(path)
    assert loaded["odd"].untyped_storage().resizable() is True
    safeckpt.save(loaded, path)
    (tmp_path / "other").write_bytes(b"x" * 5000)
    shutil.copyfile(tmp_path / "other", path)
    assert_same(loaded, large_state)


def test_a_file_that_shrinks_while_it_is_read(path, large_state, monkeypatch):
    safeckpt.save(large_state, path)
    preadv = os.preadv

    def shrink_then_read(fd, buffers, offset):
        if offset > 10 << 20:
            os.truncate(path, 10 << 20)
        return preadv(fd, buffers, offset)

    monkeypatch.setattr(os, "preadv", shrink_then_read)
    with pytest.raises(safeckpt.CorruptCheckpointError, match="cut short while it was being read"):
        safeckpt.load(path)


def test_a_foreign_file_whose_tensors_are_not_aligned(path):
    table = {
        "byte": {"dtype": "U8", "shape": [1], "data_offsets": [0, 1]},
        "double": {"dtype": "F64", "shape": [2], "data_offsets": [1, 17]},
    }
    text, doubles = json.dumps(table).encode(), torch.rand(2).double()
    path.write_bytes(len(text).to_bytes(8, "little") + text + b"\7" + doubles.numpy().tobytes())
    assert_same(safeckpt.load(path), {"byte": torch.tensor([7]).byte(), "double": doubles})

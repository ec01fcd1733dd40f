import argparse
import io
import os
import pathlib
import re
import zipfile
from collections import Counter, defaultdict, deque
from unittest import mock

import numpy as np
import pytest
import torch

import safeckpt
from tests.core.kinds import test_arrays
from tests.support.compare import assert_same, shares_memory
from tests.support.models import Tied
from tests.support.processes import ROOT

pytestmark = pytest.mark.filterwarnings("ignore:.*known hole")
both_formats = pytest.mark.parametrize("zipped", [True, False], ids=["zip", "legacy"])


def torch_save(value, f, zipped=True):
    torch.save(value, f, _use_new_zipfile_serialization=zipped)


def rewritten(path, change=lambda data: data, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path) as archive:
        records = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, data in records.items():
            archive.writestr(name, change(data) if name.endswith("data.pkl") else data)


@both_formats
def test_the_types_of_real_checkpoints(path, zipped):
    array = np.arange(3)
    state = {
        "model": Tied().state_dict(),
        "numpy": {name: value for name, value in test_arrays.VALUES.items() if "blocks" not in name},
        "args": argparse.Namespace(out=pathlib.Path("a/b"), other=pathlib.PureWindowsPath("C:/a"), mean=array),
        "collections": [deque([1, array], 5), defaultdict(list, a=[np.float32(1)]), defaultdict(deque), Counter("aab")],
        "builtins": [{1}, frozenset({2}), b"", b"ab", 1j, slice(2), range(3), torch.__version__],
        "tensors": [torch.nn.Parameter(torch.ones(1)), torch.eye(2).to_sparse(), torch.rand(2, 3).t()],
    }
    allowed = set(torch.serialization.get_safe_globals())
    torch_save(state, path, zipped)
    loaded = safeckpt.load(path)
    assert_same(loaded, state)
    assert shares_memory(loaded["model"]["head.weight"], loaded["model"]["embed.weight"])
    assert loaded["tensors"][2].stride() == (1, 3) and set(torch.serialization.get_safe_globals()) == allowed
    assert_same(safeckpt.load(io.BytesIO(path.read_bytes())), state)


@pytest.mark.parametrize("home", [b"numpy.core.", b"numpy._core."])
def test_either_numpy_and_the_other_systems_paths(path, home):
    torch.save([np.ones(2), np.int64(3), pathlib.PureWindowsPath(r"C:\runs\a")], path)
    rewritten(path, lambda data: re.sub(rb"numpy\._?core\.", home, data).replace(b"PureWindowsPath", b"WindowsPath"))
    assert_same(safeckpt.load(path), [np.ones(2), np.int64(3), pathlib.PureWindowsPath(r"C:\runs\a")])


def test_globals_that_the_user_allowed_are_kept(path):
    torch.save([np.ones(2), argparse.Namespace()], path)
    with torch.serialization.safe_globals([np.ndarray, np.dtype, argparse.Namespace]):
        allowed = set(torch.serialization.get_safe_globals())
        assert_same(safeckpt.load(path), [np.ones(2), argparse.Namespace()])
        assert set(torch.serialization.get_safe_globals()) == allowed


class Config:
    pass


class Calls:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


@both_formats
def test_anything_else_is_named_and_never_run(path, tmp_path, zipped, monkeypatch):
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    torch_save([Config(), Calls(os.mkdir, str(tmp_path / "ran"))], path, zipped)
    with pytest.raises(safeckpt.UnsafePickleError, match=r"posix.mkdir.*Config.*add_safe_globals.*--trust-pickle"):
        safeckpt.load(path, weights_only=False)
    assert not (tmp_path / "ran").exists()


def test_the_way_out_works(path):
    torch.save(Config(), path)
    with torch.serialization.safe_globals([Config]):
        assert type(safeckpt.load(path)) is Config


def test_numpy_cannot_be_made_to_take_bytes_for_objects(path):
    torch.save(Calls(np.ndarray, (1,), np.dtype(object), bytes(8)), path)
    with pytest.raises(safeckpt.CheckpointError):
        safeckpt.load(path)


@pytest.mark.filterwarnings("ignore:Detected pickle protocol", "ignore::DeprecationWarning", "ignore::FutureWarning")
def test_other_files_that_the_restricted_loader_cannot_read(path):
    torch.save({"w": torch.ones(1)}, path, pickle_protocol=4)
    with pytest.raises(safeckpt.UnsafePickleError, match="pickle_protocol"):
        safeckpt.load(path)
    torch.jit.save(torch.jit.script(torch.nn.Linear(1, 1)), path)
    with pytest.raises(safeckpt.UnsafePickleError, match="TorchScript"):
        safeckpt.load(path)


@pytest.mark.slow
def test_every_flipped_bit_is_found_or_harmless(path):
    state = {"w": torch.rand(8), "step": 7}
    torch.save(state, path)
    content, found = path.read_bytes(), 0
    for position in range(len(content)):
        for bit in range(8):
            damaged = bytearray(content)
            damaged[position] ^= 1 << bit
            try:
                assert_same(safeckpt.load(io.BytesIO(damaged)), state)
            except safeckpt.CorruptCheckpointError:
                found += 1
    assert found > 4 * len(content)


@both_formats
def test_every_truncation_is_found(path, zipped):
    torch_save({"w": torch.rand(8)}, path, zipped)
    content = path.read_bytes()
    for length in range(len(content)):
        with pytest.raises(safeckpt.CorruptCheckpointError):
            safeckpt.load(io.BytesIO(content[:length]))


def test_a_flipped_weight_is_an_error_where_torch_sees_none(path):
    torch.save(torch.full((99,), 7, dtype=torch.uint8), path)
    path.write_bytes(path.read_bytes().replace(b"\7" * 99, b"\7" * 98 + b"\6"))
    assert torch.load(io.BytesIO(path.read_bytes()))[-1] == safeckpt.load(path, verify=False)[-1] == 6
    assert "data/0' is damaged" in safeckpt.verify(path).problems[0]


def test_files_without_checksums_say_so(path):
    torch_save(1, path, zipped=False)
    assert "older format" in safeckpt.verify(path).unchecked[0]
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(torch.ones(1), path)
    finally:
        torch.serialization.set_crc32_options(True)
    assert "turned off" in safeckpt.verify(path).unchecked[0] and safeckpt.load(path) == 1


def test_an_archive_that_was_compressed_again(path):
    torch.save(torch.arange(1000), path)
    rewritten(path, compression=zipfile.ZIP_DEFLATED)
    assert_same(safeckpt.load(path), torch.arange(1000))


def test_tensors_own_their_memory(path):
    torch.save(torch.arange(100_000), path)
    loaded = safeckpt.load(path)
    path.write_bytes(b"")
    assert_same(loaded, torch.arange(100_000))


@both_formats
def test_saved_devices_are_noted(path, zipped):
    with mock.patch("torch.serialization.location_tag", lambda storage: "cuda:3" if storage.nbytes() > 4 else "cpu"):
        torch_save({"w": torch.ones(2), "step": torch.ones(())}, path, zipped)
    assert [tensor.device for tensor in safeckpt.inspect(path).tensors.values()] == ["cuda:3", "cpu"]
    assert safeckpt.load(path, "cpu")["w"].tolist() == [1, 1]


def test_a_torch_with_a_known_hole_is_pointed_out(path, monkeypatch):
    torch.save(1, path)
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.9.1"))
    with pytest.warns(UserWarning, match="CVE-2026-24747"):
        safeckpt.load(path)


def test_torch_load_is_restricted_but_for_trusted_pickles():
    calls = {
        f"{path.parent.name}/{path.name}": re.findall(
            r"^[^\"#\n]*(?<![.\w])torch\.(?:serialization\.)?load\((.*)", path.read_text(), re.MULTILINE
        )
        for path in (ROOT / "src").rglob("*.py")
    }
    assert sorted(name for name, found in calls.items() if found) == ["torch_save/loader.py", "torch_save/trusted.py"]
    assert all("weights_only=True" in call for call in calls["torch_save/loader.py"])

import argparse
import errno
import io
import mmap
import os
import pickle
import tempfile
import zipfile

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp

import safeckpt
from safeckpt.integrations import torch_functions
from safeckpt.storage.local.files import LocalSink
from tests.support.compare import assert_same, shares_memory
from tests.support.files import flip, full_disk
from tests.support.models import Tied


class Unknown:
    pass


@pytest.fixture(autouse=True)
def installed(caplog, monkeypatch):
    monkeypatch.setattr(torch_functions, "_mentioned", set())
    with safeckpt.install() as installation:
        caplog.clear()
        yield installation


@pytest.fixture
def path(tmp_path):
    return tmp_path / "state.pt"


def test_a_path_and_a_real_file_get_our_format(path, caplog):
    state = {"model": Tied().state_dict(), "args": argparse.Namespace(a=1), "array": np.arange(3), "step": (1, None)}
    torch.save(state, path, pickle_protocol=4)
    assert safeckpt.inspect(path).format == "safeckpt"
    assert_same(torch.load(path), state)
    assert_same(torch.load(f=str(path), map_location="cpu", weights_only=False, mmap=True), state)
    with tempfile.NamedTemporaryFile() as file:
        file.write(b"before")
        torch.save(obj=state, f=file)
        torch.save(Unknown, file)
        torch.save(2, file)
        file.seek(6)
        assert_same(torch.load(file), state)
    flip(path, -1)
    with pytest.raises(safeckpt.CorruptCheckpointError):
        torch.load(path)
    assert len(caplog.records) == 1


def test_an_empty_file_that_is_held_open_gets_the_data():
    with tempfile.NamedTemporaryFile() as file:
        torch.save([1], file.name)
        assert torch.load(file) == torch.serialization.load(file.name) == [1]


@pytest.mark.filterwarnings("ignore")
def test_within_a_compiled_function(path):
    @torch.compile(backend="eager")
    def step(rows):
        torch.save({"rows": rows + 1}, path)
        return torch.load(path)["rows"] * 2

    assert step(torch.ones(2)).tolist() == [4, 4] and safeckpt.inspect(path).format == "safeckpt"


def overlapping():
    whole = torch.arange(6.0)
    return [whole[:4], whole[2:]]


@pytest.mark.parametrize(
    "make",
    [
        Tied,
        Unknown,
        overlapping,
        lambda: {"scheduler": torch.amp.GradScaler("cpu")},
        lambda: torch.ones(2, device="meta"),
    ],
)
def test_what_would_come_back_otherwise_is_a_pickle_with_one_warning(path, make, caplog):
    for _ in range(2):
        torch.save(value := make(), path)
    assert zipfile.is_zipfile(path) and type(loaded := torch.load(path, weights_only=False)) is type(value)
    assert make is not overlapping or shares_memory(*loaded)
    assert [f"{path} is a pickle" in record.message for record in caplog.records] == [True]
    with safeckpt.install(strict=True), pytest.raises(safeckpt.UnsupportedValueError, match="Without strict"):
        torch.save(value, path.with_name("strict.pt"))
    assert os.listdir(path.parent) == ["state.pt"]


def test_a_pickle_loads_as_it_did(path):
    torch.serialization.save(Unknown(), path)
    with pytest.raises(pickle.UnpicklingError, match="Weights only load failed"):
        torch.load(path)
    with pytest.raises(FileNotFoundError):
        torch.load(path.with_name("none.pt"))
    with pytest.raises(RuntimeError, match="Parent directory"):
        torch.save(1, path / "below" / "a.pt")


def test_a_failed_pickle_keeps_the_old_file(path, monkeypatch):
    torch.save([1], path)
    with pytest.raises((pickle.PicklingError, AttributeError)):
        torch.save([torch.ones(3), lambda: None], path)
    monkeypatch.setattr(LocalSink, "write", full_disk)
    with pytest.raises(OSError) as failure:
        torch.save(Tied(), path)
    assert failure.value.errno == errno.ENOSPC
    assert torch.load(path) == [1] and os.listdir(path.parent) == ["state.pt"]


def test_buffers_and_torchs_own_files_stay_stock(tmp_path, caplog):
    with safeckpt.install(strict=True):
        torch.save(Tied(), buffer := io.BytesIO())
        dcp.save(state := {"w": torch.rand(3)}, checkpoint_id=tmp_path)
    assert zipfile.is_zipfile(buffer) and zipfile.is_zipfile(tmp_path / "__0_0.distcp")
    dcp.load(loaded := {"w": torch.zeros(3)}, checkpoint_id=tmp_path)
    assert_same(loaded, state)


def test_under_a_launcher_a_pickle_goes_to_this_ranks_device(path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda _: "cuda:5")
        torch.serialization.save({"w": torch.ones(2)}, path)
    if not torch.cuda.is_available():
        with pytest.raises(RuntimeError, match="CUDA"):
            torch.load(path)
    monkeypatch.setenv("LOCAL_RANK", "1")
    assert torch.load(path)["w"].device == safeckpt.local_device()
    torch.jit.save(torch.jit.script(torch.nn.Linear(1, 1)), path)
    with pytest.warns(UserWarning, match="TorchScript"):
        assert torch.load(path, weights_only=False).weight.shape == (1, 1)


def test_torch_load_may_be_pointed_at_ours(path, installed, monkeypatch):
    installed.uninstall()
    torch.save({"w": torch.ones(2)}, path)
    monkeypatch.setattr(torch, "load", safeckpt.load)
    assert_same(torch.load(path), {"w": torch.ones(2)})


def test_a_shared_mapping_is_refused(path):
    torch.save(torch.ones(2), path)
    shared = torch.serialization.set_default_mmap_options(mmap.MAP_SHARED)
    with shared, pytest.raises(safeckpt.UnsupportedValueError, match=r"MAP_SHARED.*torch\.serialization\.save"):
        torch.load(path, mmap=True)


def test_skip_data_stays_stock(path):
    with torch.serialization.skip_data():
        torch.save(torch.ones(2), path)
    assert zipfile.is_zipfile(path)
    torch.save(torch.ones(2), path)
    with torch._subclasses.FakeTensorMode(), pytest.raises(safeckpt.UnsupportedValueError, match="'meta'"):
        torch.load(path)

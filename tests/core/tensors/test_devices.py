import json
import re
import sys

import pytest
import torch
from torch.utils import backend_registration

import safeckpt
from safeckpt.core.tensors.devices import local_rank
from tests.support.compare import assert_same, shares_memory
from tests.support.files import forge
from tests.support.processes import ROOT, run

SCRIPT = ROOT / "tests" / "ranks" / "numbered_devices.py"
without_accelerator = pytest.mark.skipif(torch.accelerator.is_available(), reason="this machine has an accelerator")


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    if not hasattr(backend_registration, "_setup_privateuseone_for_python_backend"):
        pytest.skip("this torch has no backends written in Python")
    output = run([sys.executable, SCRIPT, tmp_path_factory.mktemp("devices")], CUDA_VISIBLE_DEVICES="")
    return json.loads(output.splitlines()[-1])


@pytest.mark.parametrize("case", re.findall(r"^def (case_\w+)", SCRIPT.read_text(), re.MULTILINE))
def test_on_numbered_fake_devices(outcomes, case):
    assert outcomes[case] == "passed", outcomes[case]


@without_accelerator
def test_a_file_from_a_gpu_loads_on_a_machine_without_one(path, monkeypatch):
    safeckpt.save(torch.ones(2), path)
    records = json.dumps({"devices": [[0, 1, "cuda:3"]]})
    forge(path, lambda header: header["__metadata__"].update({"safeckpt.records": records}))
    monkeypatch.setenv("LOCAL_RANK", "3")
    assert safeckpt.local_device() == safeckpt.load(path).device == safeckpt.load(path, "local").device
    assert safeckpt.local_device() == torch.device("cpu")
    with pytest.raises(safeckpt.CheckpointError, match="sees 0 cuda devices"):
        safeckpt.load(path, "cuda")


def test_a_function_gets_real_storages_and_its_result_is_used(path):
    base = torch.rand(3, 4).t()
    safeckpt.save([base, base[1]], path)
    loaded = safeckpt.load(path, lambda storage, location: storage.share_memory_())
    assert_same(loaded, [base, base[1]])
    assert loaded[0].is_shared() and loaded[0].stride() == base.stride() and shares_memory(*loaded)


def test_loading_to_meta_keeps_what_is_not_a_tensor(path):
    safeckpt.save({"w": torch.nn.Parameter(torch.ones(2, 3)), "data": bytes(5000)}, path)
    loaded = safeckpt.load(path, "meta")
    assert loaded["w"].is_meta and loaded["w"].shape == (2, 3) and loaded["data"] == bytes(5000)


def test_the_default_device_and_inference_mode_do_not_matter(path):
    state = [torch.rand(3, 4).t(), torch.ones(2)]
    with torch.device("meta"), torch.inference_mode():
        safeckpt.save(state, path)
        loaded = safeckpt.load(path)
    assert_same(loaded, state)


def test_nonsense_is_named(path, monkeypatch):
    safeckpt.save(torch.ones(1), path)
    with pytest.raises(ValueError, match="'gpu' is not a device"):
        safeckpt.load(path, "gpu")
    monkeypatch.setenv("LOCAL_RANK", "first")
    with pytest.raises(ValueError, match="LOCAL_RANK is 'first'"):
        local_rank()

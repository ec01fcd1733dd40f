import pytest
import torch
from safetensors.torch import save_file as stock_save

import safeckpt
from tests.support.files import flip, offset_of
from tests.support.processes import python, run


def test_every_damaged_tensor_is_named_once(path, large_state):
    safeckpt.save(large_state, path)
    report = safeckpt.verify(path)
    assert report and report.ok and report.problems == report.unchecked == []
    for name, within in (("odd", 5), ("odd", 11_000_000), ("small.9", 0)):
        flip(path, offset_of(path, name) + within)
    report = safeckpt.verify(path)
    assert not report and not report.ok
    assert [problem.split("'")[1] for problem in report.problems] == ["odd", "small.9"]


def test_a_foreign_file_says_what_was_not_checked(path):
    stock_save({"w": torch.ones(2)}, path)
    report = safeckpt.verify(path)
    assert report.ok and "no checksums" in report.unchecked[0]
    path.write_bytes(path.read_bytes()[:-1])
    assert "cut short" in safeckpt.verify(path).problems[0]


def test_a_missing_file_is_an_os_error(path):
    with pytest.raises(FileNotFoundError):
        safeckpt.verify(path)


def test_it_needs_no_torch(path):
    safeckpt.save({"w": torch.ones(2)}, path)
    code = "import sys, safeckpt; print(safeckpt.verify(sys.argv[1]).ok, 'torch' in sys.modules)"
    assert run(python(code, path)).split() == ["True", "False"]

"""`make gpu-check` also runs on the CPU, so that it cannot rot unseen."""

import subprocess
import sys

import pytest
import torch

from tests.gpu import harness
from tests.support.processes import ROOT, environment


def gpu_check(*arguments):
    command = ["make", "--silent", "gpu-check", f"PYTHON={sys.executable}", f"ARGS={' '.join(map(str, arguments))}"]
    return subprocess.run(command, cwd=ROOT, env=environment(), capture_output=True, text=True)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_it_passes_and_names_what_it_skips(tmp_path, device):
    done = gpu_check("--device", device, "--folder", tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr[-4000:]
    assert done.stdout.count("\npassed ") > 25 and "times a raw pinned copy" in done.stdout
    assert device == "cuda" or "skipped  an optimizer resumes exactly: capturable (needs a GPU)" in done.stdout
    assert not list(tmp_path.iterdir())


@pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has a GPU")
def test_without_a_gpu_it_does_not_pass_for_a_check_on_one(tmp_path):
    done = gpu_check("--folder", tmp_path)
    assert done.returncode and "sees no GPU" in done.stderr and "passed" not in done.stdout


def test_a_failure_is_reported_and_the_rest_still_runs(tmp_path, capsys):
    @harness.check(0, 1)
    def a_number(folder, device, number):
        assert number

    @harness.check(needs=["no_such_package"])
    def another(folder, device):
        raise AssertionError

    assert not harness.run_checks(__name__, torch.device("cpu"), tmp_path)
    lines = [line for line in capsys.readouterr().out.splitlines() if line.startswith(("FAILED", "passed", "skipped"))]
    assert lines == ["FAILED   a number: 0", "passed   a number: 1", "skipped  another (needs no_such_package)"]

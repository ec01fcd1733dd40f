import math
from pathlib import Path

import numpy as np
import pytest
import torch

import safeckpt
from tests.integrations.conftest import fresh_accelerate  # noqa: F401


@pytest.fixture
def diff(tmp_path):
    def save_and_compare(a, b):
        safeckpt.save(a, tmp_path / "a")
        torch.save(b, tmp_path / "b")
        return safeckpt.diff(tmp_path / "a", tmp_path / "b")

    return save_and_compare


def test_format_layout_ties_and_order_do_not_count(diff):
    base = torch.tensor([[1.0, math.nan], [math.inf, 4.0]])
    a = {"w": base, "view": base.t(), "more": {"s": {1, 2}, "n": np.arange(3), "sparse": torch.eye(2).to_sparse()}}
    b = {"more": a["more"], "view": base.t().contiguous(), "w": torch.nn.Parameter(base.clone())}
    assert diff(a, b).equal


def test_every_kind_of_difference(diff, large_state):
    changed = large_state["odd"].clone()
    changed[-1], changed[5] = changed[-1] + 0.25, changed[5] + 0.125
    ones = torch.ones(2)
    a = {"big": large_state["odd"], "shape": ones, "dtype": ones, "nan": ones, "step": 1, "n": np.ones(2), "gone": 0}
    b = {"big": changed, "shape": torch.ones(3), "dtype": ones.half(), "nan": ones * math.nan, "step": 1.0}
    report = diff(a, b | {"n": np.zeros(2), "new": 0})
    assert not report.equal and (report.only_in_a, report.only_in_b) == (["gone"], ["new"])
    assert {path: (found.description, found.largest) for path, found in report.changed.items()} == {
        "big": ("the values differ by up to 0.25", pytest.approx(0.25)),
        "shape": ("shape [2] against [3]", None),
        "dtype": ("float32 against float16", 0),
        "nan": ("the values differ by up to inf", math.inf),
        "step": ("1 against 1.0", None),
        "n": ("the values differ", None),
    }


@pytest.mark.parametrize("safe", [True, False])
@pytest.mark.parametrize("name", ["unet/model.safetensors", "weights.pt"])
def test_weights_that_a_save_hook_wrote_count(tmp_path, fresh_accelerate, safe, name):  # noqa: F811
    from tests.support.accelerators import Job

    def hook(models, weights, folder):
        (path := Path(folder, name)).parent.mkdir(exist_ok=True)
        (safeckpt.save if name.endswith("safetensors") else torch.save)(weights[0], path)
        weights.clear()

    job = Job(safe=safe, tied=False)
    job.accelerator.register_save_state_pre_hook(hook)
    for step in range(3):
        job.models[0][0].bias.data.fill_(step // 2)
        job.accelerator.save_state(tmp_path / str(step))
    assert safeckpt.diff(tmp_path / "0", tmp_path / "1").equal
    assert list(safeckpt.diff(tmp_path / "1", tmp_path / "2").changed) == [f"{name}:0.bias"]

"""Every PEFT method resumes exactly after some training. `make test` takes a sample."""

import sys
from pathlib import Path

import pytest

pytest.importorskip("peft")

from tests.sweeps import adapters

SAMPLE = ["ADALORA", "ADAPTION_PROMPT", "P_TUNING", "SHIRA", "VBLoRA-topk", "XLORA"]
CASES = dict(adapters.of_peft())


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name not in SAMPLE)) for name in CASES]
)
def test_it_resumes_exactly(tmp_path, monkeypatch, caplog, name):
    if name == "ADAMSS":
        monkeypatch.setattr(sys, "path", [*sys.path, str(Path(sys.prefix, "embeddings"))])
        pytest.importorskip("sklearn")
    assert adapters.outcome(CASES[name], tmp_path) == "exact"
    assert [record.getMessage() for record in caplog.records if record.name == "safeckpt"] == []

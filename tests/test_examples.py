import sys

import pytest

from tests.support.processes import ROOT, run


@pytest.mark.hub
def test_demo():
    pytest.importorskip("transformers")
    output = run([sys.executable, ROOT / "examples" / "demo.py"])
    assert output.count(": yes") == 3
    assert "CorruptCheckpointError" in output and "'model.transformer.h.1." in output

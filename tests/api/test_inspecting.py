import math

import pytest
import torch

import safeckpt
from tests.support.files import count_bytes_read
from tests.support.models import Tied
from tests.support.processes import python, run


@pytest.mark.parametrize(("write", "format"), [(safeckpt.save, "safeckpt"), (torch.save, "torch.save")])
def test_tensors_ties_and_values(path, write, format):
    weights = Tied().state_dict()
    state = {"model": weights, "row": weights["embed.weight"][1], "sparse": torch.eye(2).to_sparse()}
    write(state | {"step": 7, "best": math.inf, "seed": 2**70, "tags": {"a"}}, path)
    summary = safeckpt.inspect(path)
    assert (summary.format, summary.files, summary.checksummed) == (format, {str(path): path.stat().st_size}, True)
    head, row, sparse = (summary.tensors[name] for name in ("model.head.weight", "row", "sparse"))
    assert (head.dtype, head.shape, head.nbytes, head.tied_to) == ("float32", (10, 4), 160, "model.embed.weight")
    assert (row.kind, row.shape, row.tied_to, sparse.kind) == ("view", (4,), "model.embed.weight", "sparse")
    assert summary.tensors["model.embed.weight"].tied_to is None
    assert summary.values == {"step": 7, "best": math.inf, "seed": 2**70, "tags": "<set>"}


def test_it_reads_only_headers_and_needs_no_torch(tmp_path, large_state, monkeypatch):
    safeckpt.save(large_state, tmp_path, max_shard_size="20MB", metadata={"run": "a"})
    counts = count_bytes_read(monkeypatch)
    assert safeckpt.inspect(tmp_path).metadata == {"format": "pt", "run": "a"}
    assert sum(counts) < 100_000
    code = "import sys, safeckpt; print(len(safeckpt.inspect(sys.argv[1]).tensors), 'torch' in sys.modules)"
    assert run(python(code, tmp_path)).split() == ["205", "False"]

import pytest
import torch

import safeckpt
from safeckpt.core.tensors.sharded import Sharded, flat_shards
from tests.support.files import count_bytes_read


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(("start", "stop"), [(0, 120), (7, 101), (31, 33), (50, 50)])
def test_a_flat_stretch_is_cut_into_boxes_of_the_tensor(layout, start, stop):
    tensor = torch.rand(2, 3, 4, 5).contiguous(memory_format=layout)
    shards = flat_shards(tensor.shape, start, tensor.as_strided([120], [1])[start:stop], tensor.stride())
    assert sum(box.numel for box, _ in shards) == stop - start
    assert all(torch.equal(tensor[box.slices], shard) for box, shard in shards)


def test_a_stand_in_refuses_to_be_computed_with():
    with pytest.raises(safeckpt.UnsupportedValueError, match=r"applies aten.mul.*holds only a part"):
        Sharded((4,), torch.empty(0), [], key=1) * 2


def test_a_load_reads_only_the_chunks_of_this_ranks_part(path, monkeypatch):
    whole, own = torch.rand(4096, 1024), torch.zeros(700 * 1024 + 5)
    safeckpt.save({"w": whole}, path)
    counts = count_bytes_read(monkeypatch)
    safeckpt.load_into({"w": Sharded(whole.shape, own, flat_shards(whole.shape, 1_000_003, own), key=1)}, path)
    assert torch.equal(own, whole.flatten()[1_000_003:][: len(own)])
    assert own.nbytes <= sum(counts) < own.nbytes + (1100 << 10)

import torch

from tests.support.compare import assert_same


def test_round_trip(round_trip):
    state = [torch.bfloat16, torch.qint8, torch.device("cuda:3"), torch.Size([2, 0]), torch.__version__]
    state += [torch.sparse_csr, torch.strided, torch.channels_last, torch.per_channel_affine, torch.get_rng_state()]
    assert_same(round_trip(state), state)


def test_generator_goes_on_where_it_was(round_trip):
    generator = torch.Generator().manual_seed(3)
    torch.rand(5, generator=generator)
    assert_same(torch.rand(5, generator=round_trip(generator)), torch.rand(5, generator=generator))

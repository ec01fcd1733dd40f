import torch

from safeckpt.core.rng import GlobalRandomState
from safeckpt.layouts.random_states import from_stock, to_stock


def test_a_ranks_device_state_goes_to_stock_and_back():
    ours = GlobalRandomState().state_dict() | {"devices": [("cuda", b"abc")], "visible": 4}
    for for_trainer, ranks in ((True, 1), (True, 4), (False, 1)):
        stock = to_stock(ours, for_trainer=for_trainer, ranks=ranks)
        assert from_stock(stock, torch.device("cuda:3"))["devices"] == ours["devices"]
        assert from_stock(stock, torch.device("cpu"))["devices"] == []


def test_a_rank_takes_its_own_device_from_a_stock_list():
    stock = to_stock(GlobalRandomState().state_dict(), for_trainer=True, ranks=2)
    stock["cuda"] = [torch.tensor([index], dtype=torch.uint8) for index in range(2)]
    assert from_stock(stock, torch.device("cuda:1"))["devices"] == [("cuda", b"\x01")]

import pytest
import torch
from torch import nn

import safeckpt
from tests.support.compare import assert_same


def stepped(steps, rates):
    """A CPU cannot take a capturable step, so the flag is set afterwards."""
    model = nn.Linear(3, 2)
    groups = [{"params": [parameter], "lr": rate} for parameter, rate in zip(model.parameters(), rates, strict=True)]
    optimizer = torch.optim.AdamW(groups, fused=True)
    for _ in range(steps):
        model(torch.rand(3)).sum().backward()
        optimizer.step()
    for group in optimizer.param_groups:
        group["capturable"] = True
    return {"model": model, "optimizer": optimizer}


def addresses_in(optimizer):
    held = [*optimizer.param_groups, *optimizer.state.values()]
    return [value.data_ptr() for each in held for value in each.values() if isinstance(value, torch.Tensor)]


@pytest.mark.parametrize("other_rate", [0.1, 0.2])
def test_a_capturable_optimizer_keeps_the_addresses_that_a_graph_has_captured(path, other_rate):
    safeckpt.save(saved := stepped(2, [torch.tensor(0.1), torch.tensor(other_rate)]), path)
    target = stepped(5, [torch.tensor(0.5)] * 2)
    before = addresses_in(target["optimizer"])
    safeckpt.load_into(target, path)
    assert_same(target["optimizer"].state_dict(), saved["optimizer"].state_dict())
    first_kept = 0 if other_rate == 0.1 else 2  # one tensor cannot hold both rates
    assert addresses_in(target["optimizer"])[first_kept:] == before[first_kept:]

import pytest
import torch
from torch.optim import lr_scheduler

import safeckpt
from tests.support.compare import assert_same
from tests.support.models import Tied, snapshot, tokens, train


def run(empty_at):
    model = Tied()
    groups = [{"params": model.embed.parameters(), "lr": 0.1}, {"params": model.body.parameters(), "lr": 0.01}]
    for position in empty_at:
        groups.insert(position, {"params": [], "lr": 5.0})
    optimizer = torch.optim.AdamW(groups)
    parts = [lr_scheduler.LambdaLR(optimizer, lambda step: 1 + step), lr_scheduler.CosineAnnealingLR(optimizer, 9)]
    return {"model": model, "optimizer": optimizer, "scheduler": lr_scheduler.SequentialLR(optimizer, parts, [4])}


def stepped(state):
    for batch in tokens():
        train(state["model"], state["optimizer"], [batch])
        state["scheduler"].step()
    return snapshot(state["model"])


@pytest.mark.parametrize(("saved", "own"), [([], [0]), ([1], []), ([0], [1, 3])])
def test_they_do_not_count(path, saved, own):
    stepped(unbroken := run(saved))
    safeckpt.save(unbroken, path)
    safeckpt.load_into(resumed := run(own), path)
    assert_same(stepped(resumed), stepped(unbroken))

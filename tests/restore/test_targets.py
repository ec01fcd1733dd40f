import random

import numpy as np
import pytest
import torch
from torch.optim import lr_scheduler

import safeckpt
from tests.support.compare import assert_same
from tests.support.models import Tied, snapshot, tokens, train


def run(scheduler=lr_scheduler.MultiStepLR, argument=(2, 4), scaling=True):
    model = Tied()
    optimizer = torch.optim.AdamW(model.parameters())
    return {
        "model": model,
        "optimizer": optimizer,
        "scheduler": scheduler(optimizer, argument),
        "scaler": torch.amp.GradScaler("cpu", enabled=scaling),
        "best": torch.zeros(()),
        "step": 0,
        "log": {"losses": []},
    }


def advance(state):
    for batch in tokens():
        train(state["model"], state["optimizer"], [batch])
        state["scheduler"].step()
        state["step"] += 1


def test_a_whole_run(path):
    saved, target = run(), run()
    advance(saved)
    saved |= {"scaler": torch.amp.GradScaler("cpu", 8.0), "best": torch.tensor(0.5), "log": {"losses": [1.0], "n": 1}}
    best = target["best"]
    safeckpt.save(saved | {"unwanted": 1}, path)
    assert safeckpt.load_into(target, path).ignored == ["unwanted"]
    assert (target["step"], target["log"], target["scaler"].get_scale()) == (3, saved["log"], 8.0)
    assert target["best"] is best and best == 0.5
    for state in (saved, target):
        advance(state)
    assert_same(snapshot(target["model"]), snapshot(saved["model"]))


def test_a_missing_entry_is_never_left_fresh(path):
    safeckpt.save({"model": Tied(), "opt": 1}, path)
    target = {key: run()[key] for key in ("model", "optimizer")}
    with pytest.raises(safeckpt.MismatchError, match=r"(?s)Missing from the checkpoint: 'optimizer'.*'model', 'opt'"):
        safeckpt.load_into(target, path)
    assert safeckpt.load_into(target, path, strict=False).missing == ["optimizer"]
    with pytest.raises(safeckpt.MismatchError, match="Nothing at all"):
        safeckpt.load_into({"net": Tied(), "opt": 0}, path, strict=False)


@pytest.mark.parametrize(
    ("saved", "target", "pattern"),
    [
        ({}, {"scheduler": lr_scheduler.CosineAnnealingLR, "argument": 5}, "scheduler.T_max.*scheduler.milestones"),
        ({"scaling": False}, {}, "no state of a GradScaler"),
        ({}, {"scaling": False}, "Unexpected.*scaler.scale"),
    ],
)
def test_the_state_of_another_kind_of_object(path, saved, target, pattern):
    safeckpt.save(run(**saved) | {"step": 5}, path)
    target = run(**target)
    with pytest.raises(safeckpt.MismatchError, match=f"(?s){pattern}"):
        safeckpt.load_into(target, path)
    assert target["step"] == 0


def test_a_scheduler_alone_is_found_among_the_entries(path):
    saved, scheduler = run(), run()["scheduler"]
    advance(saved)
    safeckpt.save(saved, path)
    safeckpt.load_into(scheduler, path)
    assert scheduler.last_epoch == 3


@pytest.mark.parametrize("target", ["model.safetensors", {}, 3, Tied])
def test_what_cannot_be_loaded_into(path, target):
    with pytest.raises(TypeError, match=r"load_into\(target, f\) takes"):
        safeckpt.load_into(target, path)


def chain(*names):
    optimizer = torch.optim.SGD(Tied().parameters())
    inner = [getattr(lr_scheduler, name)(optimizer, 1) for name in names]
    return lr_scheduler.SequentialLR(optimizer, inner, list(range(1, len(names))))


@pytest.mark.parametrize(
    ("names", "pattern"), [(["StepLR", "CosineAnnealingLR"], "'1.T_max'"), (["StepLR"] * 3, "chains 2 schedulers")]
)
def test_schedulers_within_a_scheduler_are_checked(path, names, pattern):
    safeckpt.save(chain("StepLR", "StepLR"), path)
    safeckpt.load_into(chain("StepLR", "StepLR"), path)
    with pytest.raises(safeckpt.MismatchError, match=pattern):
        safeckpt.load_into(chain(*names), path)


def test_an_object_that_rejects_its_state_leaves_the_target_partly_written(path):
    class Average:
        def state_dict(self):
            return {"shadow": torch.ones(2)}

        def load_state_dict(self, state):
            torch.ones(2).copy_(state["shadow"])

    safeckpt.save({"shadow": torch.ones(3)}, path)
    with pytest.raises(safeckpt.MismatchError, match=r"own load_state_dict raised RuntimeError.*partly written"):
        safeckpt.load_into(Average(), path)


def test_generators_are_restored_in_place(path):
    def generators(seed):
        numpy = [np.random.default_rng(seed), np.random.RandomState(seed)]
        return [torch.Generator().manual_seed(seed), random.Random(seed), *numpy]

    def draw(first, *others):
        return [torch.rand(1, generator=first).item(), *(other.random() for other in others)]

    safeckpt.save({"rng": generators(1)}, path)
    held = generators(2)
    safeckpt.load_into({"rng": list(held)}, path)
    assert draw(*held) == draw(*generators(1))

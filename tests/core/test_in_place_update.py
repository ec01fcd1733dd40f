import argparse
import dataclasses
from collections import deque
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf
from torch import nn

import safeckpt
from tests.support.compare import assert_same


@dataclasses.dataclass(frozen=True)
class Frozen:
    value: object


class OwnPickling:
    def __init__(self, module, step):
        self.module, self.step = module, step

    def __getstate__(self):
        return [self.module, self.step]

    def __setstate__(self, state):
        self.module, self.step = state


@pytest.fixture
def restore(path):
    def restored(saved, target):
        safeckpt.save(saved, path)
        safeckpt.load_into(target, path)
        return target

    return restored


def test_lists_within_lists_are_filled_in_place(restore):
    losses = [first := [], [9]]
    state = restore({"losses": [[1, 2], [3], [4]]}, {"losses": losses})
    assert state["losses"] is losses and losses[0] is first and losses == [[1, 2], [3], [4]]


def test_one_list_in_two_places(restore):
    assert restore({"rows": [[1], [2]]}, {"rows": [[]] * 2}) == {"rows": [[1], [2]]}
    state = restore(dict.fromkeys("ab", [1]), dict.fromkeys("ab", shared := []))  # noqa: RUF024
    assert state["a"] is state["b"] is shared and shared == [1]
    state = restore({"now": np.ones(2), "best": np.ones(2)}, dict.fromkeys(["now", "best"], np.zeros(2)))
    assert not np.shares_memory(*state.values()) and state["best"].all()


def test_memory_that_is_anothers_is_not_written_over(restore):
    def build(model, table):
        return {"model": model, "table": table, "best": SimpleNamespace(weights=model.state_dict(), row=table[0])}

    saved, target = build(nn.Linear(2, 2), np.ones((2, 2))), build(nn.Linear(2, 2), np.zeros((2, 2)))
    saved["best"] = SimpleNamespace(weights=nn.Linear(2, 2).state_dict(), row=np.full(2, 7.0))
    saved["bias"], target["bias"] = np.ones(2, np.float32), target["model"].bias.detach().numpy()
    restore(saved, target)
    for state in (saved, target):
        state["model"] = state["model"].state_dict()
    assert_same(target, saved)


def test_data_beside_a_live_object_may_come_and_go(restore):
    saved = {"run": SimpleNamespace(rng=np.random.default_rng(1), best=0.5, losses=deque([torch.ones(1)]))}
    losses = deque(torch.ones(2, 1, requires_grad=True) * 2)
    run = SimpleNamespace(rng=(rng := np.random.default_rng(2)), losses=losses, new=True)
    restore(saved, {"run": run})
    assert (run.rng is rng, run.best, run.new, len(losses)) == (True, 0.5, True, 1)
    assert rng.random() == np.random.default_rng(1).random()


def test_data_takes_the_form_that_was_saved(restore, caplog):
    saved = {"recent": deque([torch.ones(2), torch.ones(3)], 4), "grown": np.arange(3), "new": np.arange(2)}
    target = restore(saved, {"recent": (recent := deque(maxlen=4)), "grown": np.arange(2), "new": np.empty(0)})
    assert_same(target, saved)
    assert target["recent"] is recent and "'grown' could not be filled in place" in caplog.text


def test_an_option_that_a_script_has_gained_stays(restore):
    restore({"args": argparse.Namespace(rate=0.5)}, {"args": (args := argparse.Namespace(rate=0.1, new=True))})
    assert vars(args) == {"rate": 0.5, "new": True}


def test_what_cannot_change_is_replaced_around_what_can(restore):
    saved = {"pair": (nn.Linear(2, 2), 5), "config": Frozen(1)}
    state = restore(saved, {"pair": (module := nn.Linear(2, 2), 0), "config": (default := Frozen(0))})
    assert state["pair"] == (module, 5) and torch.equal(module.weight, saved["pair"][0].weight)
    assert (state["config"], default) == (Frozen(1), Frozen(0))
    with pytest.raises(safeckpt.MismatchError, match="The target is a tuple"):
        restore(saved["pair"], (module, 0))


def test_a_config_of_omegaconfs(restore):
    (config := OmegaConf.create({"a": {"b": 0, "gone": 1}, "sizes": [1, 2, 3]}, flags={"readonly": True})).a.b  # noqa: B018
    inner, saved = config.a, OmegaConf.create({"a": {"b": 2}, "sizes": [{"c": "${a.b}"}], "new": "???"})
    assert restore({"config": saved}, {"config": config})["config"] is config
    assert config == saved and (inner.b, config.sizes[0].c) == (2, 2) and OmegaConf.is_readonly(config)


def test_a_safe_global_with_its_own_pickling(restore):
    with torch.serialization.safe_globals([OwnPickling]):
        saved, target = OwnPickling(nn.Linear(2, 2), 3), OwnPickling(module := nn.Linear(2, 2), 0)
        assert restore({"it": saved}, {"it": target})["it"] is target
    assert target.module is module and target.step == 3 and torch.equal(module.weight, saved.module.weight)


def test_a_live_object_under_another_key_is_a_mismatch(restore):
    with pytest.raises(safeckpt.MismatchError, match=r"(?s)Missing.*'nets.critic'.*Unexpected.*'nets.actor'"):
        restore({"nets": SimpleNamespace(actor=nn.Linear(1, 1))}, {"nets": SimpleNamespace(critic=nn.Linear(1, 1))})
    with pytest.raises(safeckpt.MismatchError, match="Missing"):
        restore({"nets": {(0, 1): nn.Linear(1, 1)}}, {"nets": {(1, 0): nn.Linear(1, 1)}})


def test_parameters_as_keys_must_come_in_their_order(restore):
    def build(order):
        model = nn.Linear(2, 2)
        return {"model": model, "averages": {each: torch.rand(1) for each in list(model.parameters())[::order]}}

    saved = build(1)
    assert_same(list(restore(saved, build(1))["averages"].values()), list(saved["averages"].values()))
    with pytest.raises(safeckpt.MismatchError, match="keys of 'averages' are tensors, in another order"):
        restore(saved, build(-1))

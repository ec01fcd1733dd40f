import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler, swa_utils

import safeckpt
from safeckpt.format.limits import MAX_NESTING
from tests.support.compare import assert_same
from tests.support.models import WithExtraState
from tests.support.optimizers import SCHEDULER_ARGUMENTS, every_optimizer, step, subclasses, with_embedding


@every_optimizer
def test_every_optimizer_resumes_identically(round_trip, cls):
    (model, optimizer), (resumed, resumed_optimizer) = with_embedding(cls), with_embedding(cls)
    step(model, optimizer)
    state = round_trip({"model": model, "optimizer": optimizer})
    assert_same(state["optimizer"], optimizer.state_dict())
    resumed.load_state_dict(state["model"])
    resumed_optimizer.load_state_dict(state["optimizer"])
    step(model, optimizer)
    step(resumed, resumed_optimizer)
    assert_same(resumed.weight, model.weight)


@pytest.mark.parametrize(
    "cls", [*subclasses(lr_scheduler, lr_scheduler.LRScheduler), swa_utils.SWALR], ids=lambda cls: cls.__name__
)
def test_every_scheduler_resumes_identically(round_trip, cls):
    def build():
        optimizer = torch.optim.SGD([nn.Parameter(torch.ones(1))], lr=0.1, momentum=0.9)
        arguments = SCHEDULER_ARGUMENTS.get(cls.__name__, lambda _: [])(optimizer)
        return cls(*arguments) if cls is lr_scheduler.ChainedScheduler else cls(optimizer, *arguments)

    def rates(scheduler, count):
        for _ in range(count):
            scheduler.optimizer.step()
            scheduler.step(*([1.0] if cls is lr_scheduler.ReduceLROnPlateau else []))
            yield scheduler.optimizer.param_groups[0]["lr"]

    scheduler, resumed = build(), build()
    list(rates(scheduler, 3))
    state = round_trip([scheduler.optimizer, scheduler])
    assert_same(state[1], scheduler.state_dict())
    resumed.optimizer.load_state_dict(state[0])
    resumed.load_state_dict(state[1])
    assert list(rates(resumed, 12)) == list(rates(scheduler, 12))


def test_extra_state_and_module_versions(round_trip):
    model = nn.Sequential(WithExtraState({"seen": {1, 2}, "scale": torch.ones(1)}), nn.BatchNorm1d(2))
    loaded = round_trip(model)
    assert_same(loaded, model.state_dict())
    assert loaded._metadata["1"] == {"version": 2}


def test_anything_with_a_state_dict_stands_for_it_at_any_depth(round_trip):
    scaler = torch.amp.GradScaler("cpu", init_scale=4.0)
    assert round_trip({"a": [(scaler,)]})["a"][0][0]["scale"] == 4.0


def test_a_live_object_inside_anothers_state_loads_as_its_state(round_trip):
    optimizer = torch.optim.SGD([nn.Parameter(torch.ones(1))])
    warmup = lr_scheduler.LinearLR(optimizer)
    warmup.after = lr_scheduler.StepLR(optimizer, 1)
    assert_same(round_trip(warmup)["after"], warmup.after.state_dict())


def test_a_stateful_object_in_a_set_is_refused(path):
    with pytest.raises(safeckpt.UnsupportedValueError, match=r"'nets'.*set that holds a Linear"):
        safeckpt.save({"nets": {nn.Linear(1, 1)}}, path)


def test_a_container_held_twice_comes_back_as_one(round_trip, path):
    value = [torch.ones(1)]
    for _ in range(60):
        value = [value, value]
    loaded = round_trip(value)
    assert loaded[0] is loaded[1] and path.stat().st_size < 10_000


@pytest.mark.parametrize("value", [lambda: 1, print, dict, object(), open, iter([])])
def test_what_cannot_be_saved_is_refused_by_path_before_a_byte_is_written(tmp_path, path, value):
    with pytest.raises(safeckpt.UnsupportedValueError, match=r"'hooks.0.fn'.*safeckpt.register\("):
        safeckpt.save({"w": torch.ones(1), "hooks": [{"fn": value}]}, path)
    assert not list(tmp_path.iterdir())


def test_a_cycle_names_both_ends(path):
    state = {"log": []}
    state["log"].append({"owner": state["log"]})
    with pytest.raises(safeckpt.UnsupportedValueError, match=r"'log.0.owner'.*refers back to 'log'.*cycle"):
        safeckpt.save(state, path)


def nested(levels, value):
    for _ in range(levels):
        value = {"k": value}
    return value


def test_nesting_up_to_the_limit_loads(round_trip):
    base = torch.rand(4)
    loaded = round_trip(nested(MAX_NESTING, base[1:]) | {"base": base})
    for _ in range(MAX_NESTING):
        loaded = loaded["k"]
    assert_same(loaded, base[1:])


@pytest.mark.parametrize("levels", [MAX_NESTING + 1, 20_000])
def test_deeper_nesting_is_refused(path, levels):
    with pytest.raises(safeckpt.UnsupportedValueError, match="more than 100 levels"):
        safeckpt.save(nested(levels, 1), path)


def test_depth_that_arises_through_sharing_is_refused_too(path):
    inner = nested(80, 1)
    with pytest.raises(safeckpt.UnsupportedValueError, match="more than 100 levels"):
        safeckpt.save([inner, nested(80, inner)], path)

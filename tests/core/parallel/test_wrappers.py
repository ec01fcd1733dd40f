import copy

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper, offload_wrapper

import safeckpt
from tests.ranks import torch_wrappers
from tests.support.cases import Launch, each_case_of
from tests.support.compare import assert_same
from tests.support.models import HasChildCalledModule, Tied, WithExtraState


def compiled(module):
    return torch.compile(module, backend="eager")


WRAPPERS = [nn.DataParallel, compiled, checkpoint_wrapper, offload_wrapper]


@pytest.mark.parametrize("outer", WRAPPERS)
@pytest.mark.parametrize("inner", WRAPPERS)
def test_wrappers_go_at_any_depth_and_the_model_is_not_changed(round_trip, outer, inner):
    model = Tied()
    expected = copy.deepcopy(model).state_dict()
    model.body[1] = inner(model.body[1])
    model.body = outer(nn.DataParallel(inner(model.body)))
    wrapped = outer(model)
    keys = list(wrapped.state_dict())

    loaded = round_trip({"model": wrapped})["model"]
    assert_same(loaded, expected)
    plain = safeckpt.unwrap(wrapped)
    assert type(plain) is Tied and type(plain.body[1]) is nn.BatchNorm1d
    plain.load_state_dict({name: tensor + 1 for name, tensor in loaded.items()})
    assert torch.equal(model.head.weight, expected["head.weight"] + 1)
    assert list(wrapped.state_dict()) == keys


def test_loading_into_the_unwrapped_model_reaches_modules_above_a_wrapper(round_trip):
    saved, target = WithExtraState("saved"), WithExtraState("fresh")
    for model in (saved, target):
        model.child = compiled(nn.Linear(1, 1))
    plain = safeckpt.unwrap(target)
    copy.deepcopy(plain).load_state_dict(round_trip(saved))
    assert target.notes == "fresh"
    plain.load_state_dict(round_trip(saved))
    assert target.notes == "saved" and type(target.child) is not nn.Linear


def test_a_real_child_called_module_stays(round_trip):
    model = HasChildCalledModule()
    assert safeckpt.unwrap(model) is model is safeckpt.unwrap(nn.DataParallel(compiled(model)))
    assert list(round_trip(nn.DataParallel(model))) == ["module.weight", "module.bias"]
    assert list(round_trip(nn.Sequential(nn.DataParallel(model)))) == ["0.module.weight", "0.module.bias"]


def test_a_wrapper_with_state_of_its_own_keeps_it(round_trip):
    wrapped = nn.DataParallel(nn.Linear(1, 1))
    wrapped.register_buffer("steps", torch.ones(1))
    assert set(round_trip(wrapped)) == {"steps", "weight", "bias"}


def test_a_dict_keeps_its_keys(round_trip):
    wrapped = nn.DataParallel(Tied())
    assert_same(round_trip(wrapped.state_dict()), wrapped.state_dict())


def test_unwrap_takes_only_modules():
    with pytest.raises(TypeError, match="not a dict"):
        safeckpt.unwrap({})


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    return Launch(torch_wrappers, tmp_path_factory.mktemp("ranks"))


@each_case_of(torch_wrappers)
def test_ddp_on_real_ranks(launch, name):
    launch.check(name)

import pytest
import torch
from torch import nn

import safeckpt
from tests.support.compare import assert_same


def save_weights(state, path):
    safeckpt.save_file(state if isinstance(state, dict) else state.state_dict(), path)


WRITERS = [safeckpt.save, save_weights, lambda state, _: safeckpt.normalize(state)]


@pytest.mark.parametrize("write", WRITERS)
@pytest.mark.parametrize(
    ("build", "cause"), [(lambda: nn.Linear(2, 2, device="meta"), "meta device"), (lambda: nn.LazyLinear(2), "lazy")]
)
def test_models_without_values_are_refused_by_name(path, write, build, cause):
    with pytest.raises(safeckpt.UnsupportedValueError, match=rf"'0.weight'.*{cause}"):
        write(nn.Sequential(build()), path)
    assert not path.exists()


@pytest.mark.parametrize("write", WRITERS)
def test_freed_storage_is_refused(path, write):
    tensor = torch.ones(100)
    tensor.untyped_storage().resize_(0)
    with pytest.raises(safeckpt.UnsupportedValueError, match=r"'w'.*freed"):
        write({"w": tensor}, path)


@pytest.mark.parametrize("write", WRITERS)
def test_zero3_weights_that_outlived_their_model_are_refused(path, write):
    state = {"norm.weight": torch.ones(4), "fc.weight": torch.empty(0), "fc.bias": torch.empty(0)}
    with pytest.raises(safeckpt.UnsupportedValueError, match=r"'fc.weight'.*ZeRO-3.*its engine"):
        write(state, path)


@pytest.mark.filterwarnings("ignore:Initializing zero-element")
def test_layers_that_are_really_empty_save(round_trip):
    model = nn.Sequential(nn.Linear(3, 0), nn.LayerNorm(0))
    assert_same(round_trip(model), model.state_dict())
    assert_same(round_trip(model.state_dict()), model.state_dict())


def test_empty_tensors_with_weight_in_their_names_save(round_trip):
    state = {name: torch.empty(0) for name in ("class_weight", "loss.pos_weight", "weight_norms", "bias")}
    assert_same(round_trip(state), state)

import pytest
import torch
from safetensors.torch import save as stock_bytes
from torch import nn

import safeckpt
from tests.support.compare import assert_same, shares_memory
from tests.support.models import HasChildCalledModule, Tied, WithExtraState
from tests.support.versions import needs


@pytest.mark.parametrize("dedupe", [True, False])
@needs("safetensors", "0.7", "has no complex numbers")
def test_the_stock_writer_takes_what_normalize_returns(dedupe):
    base, flat = torch.rand(3, 4), torch.rand(8)
    state = {"w": base, "tie": base.detach(), "t": base.t(), "q": flat[:4], "k": flat[4:], "e": torch.empty(0)}
    state["conj"] = torch.randn(2, dtype=torch.complex64).conj()
    result = safeckpt.normalize(state, dedupe=dedupe)
    assert result.aliases == {"tie": "w"}
    assert_same(result.tensors, {name: t for name, t in state.items() if name != "tie" or not dedupe})
    assert all(t.is_contiguous() and t.nbytes == t.untyped_storage().nbytes() for t in result.tensors.values())
    assert shares_memory(result.tensors["w"], base) and not result.tensors["conj"].is_conj()
    assert not state["t"].is_contiguous()
    stock_bytes(result.tensors)


def test_a_live_model_is_unwrapped_by_type():
    assert safeckpt.normalize(nn.DataParallel(Tied())).aliases == {"head.weight": "embed.weight"}
    assert list(safeckpt.normalize(HasChildCalledModule()).tensors) == ["module.weight", "module.bias"]


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        (["module._orig_mod.a", "module._orig_mod.b._checkpoint_wrapped_module.c"], ["a", "b.c"]),
        (["_orig_mod.module.module.a", "_orig_mod.module.b"], ["module.a", "b"]),
        (["module.a", "b"], ["module.a", "b"]),
        (["module"], ["module"]),
        (["my_orig_mod.a", "x.module.a"], ["my_orig_mod.a", "x.module.a"]),
    ],
)
def test_prefixes_are_stripped_from_a_dict(keys, expected):
    assert list(safeckpt.normalize({key: torch.ones(1) for key in keys}).tensors) == expected


def test_normalize_drops_nothing_silently():
    with pytest.raises(safeckpt.UnsupportedValueError, match=r"'a' and '_orig_mod.a' are both 'a'"):
        safeckpt.normalize({"a": torch.ones(1), "_orig_mod.a": torch.zeros(1)})
    with pytest.raises(safeckpt.UnsupportedValueError, match=r"'_extra_state'.*only tensors"):
        safeckpt.normalize(WithExtraState({}))


def test_make_contiguous_keeps_values_identity_and_ties():
    model = Tied()
    weight = model.embed.weight
    weight.data = torch.rand(4, 10).t()
    model.twin = nn.Parameter(weight.data)
    fused = torch.rand(3, 4)
    model.register_buffer("q", fused[:, :2], persistent=False)
    model.body.register_buffer("k", fused[:, 2:])
    model(torch.tensor([1, 2])).sum().backward()
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}

    changed = safeckpt.make_contiguous(nn.DataParallel(model))
    assert changed == ["twin", "q", "embed.weight", "body.k", "head.weight"]
    assert_same(dict(model.state_dict()), before)
    assert model.head.weight is model.embed.weight is weight and shares_memory(model.twin, weight)
    assert all(tensor.is_contiguous() for tensor in (*model.parameters(), *model.buffers(), weight.grad))
    assert safeckpt.make_contiguous(model) == []


def test_make_contiguous_does_not_untie_a_transpose():
    model = nn.Linear(2, 3)
    model.decoder = nn.Parameter(model.weight.data.t())
    with pytest.warns(UserWarning, match="left 'decoder' as it was"):
        assert safeckpt.make_contiguous(model) == []
    assert shares_memory(model.decoder, model.weight)

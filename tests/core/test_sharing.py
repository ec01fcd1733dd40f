import pytest
import torch
from torch import nn

from tests.support.compare import assert_same, shares_memory
from tests.support.files import split, stock_tensors
from tests.support.models import Tied, train


def test_a_tie_is_stored_once_and_tied_again(round_trip, path):
    model = Tied()
    loaded = round_trip(model)
    assert_same(loaded, model.state_dict())
    assert shares_memory(loaded["head.weight"], loaded["embed.weight"])
    assert set(stock_tensors(path)) == set(loaded) - {"head.weight"}


def test_without_dedupe_every_name_is_written_and_the_tie_is_kept(round_trip, path):
    base = torch.rand(3, 4)
    state = {"a": base, "tie": base.detach(), "view": base.t()[1:]}
    loaded = round_trip(state, dedupe=False)
    assert_same({name: stock_tensors(path)[name] for name in state}, state)
    assert shares_memory(loaded["a"], loaded["tie"]) and shares_memory(loaded["a"], loaded["view"])


@pytest.mark.parametrize(
    "take",
    [
        lambda base: base.t(),
        lambda base: base[1:3],
        lambda base: base[:, 2],
        lambda base: base[2, 3],
        lambda base: base[0].expand(5, 6),
        lambda base: base.view(torch.uint8)[1:, 3:9],
        lambda base: base.view(torch.int64)[1:],
    ],
)
def test_a_view_inside_a_saved_tensor_is_a_view_again(round_trip, path, take):
    base = torch.rand(4, 6)
    state = {"view": take(base), "base": base}
    loaded = round_trip(state)
    assert_same(loaded, state)
    assert list(stock_tensors(path)) == ["base"]
    loaded["base"].mul_(2)
    assert_same(loaded["view"], take(base * 2))


def test_a_view_of_a_transposed_slice(round_trip):
    buffer = torch.rand(100)
    state = {"base": buffer[10:34].view(4, 6).t(), "view": buffer[13:20:2]}
    loaded = round_trip(state)
    assert_same(loaded, state)
    assert shares_memory(loaded["base"], loaded["view"])


def test_a_wider_view_that_would_be_misaligned_gets_its_own_bytes(round_trip):
    buffer = torch.arange(32, dtype=torch.uint8)
    state = {"base": buffer[1:], "wide": buffer[4:12].view(torch.int32)}
    assert_same(round_trip(state), state)


def test_disjoint_and_overlapping_views_are_all_saved(round_trip, path):
    fused, flat = torch.rand(4, 12), torch.rand(10)
    state = dict(zip("qkv", fused.chunk(3, dim=1), strict=True)) | {"left": flat[:6], "right": flat[4:]}
    assert_same(round_trip(state), state)
    assert set(stock_tensors(path)) == set(state)


def test_gru_packed_into_one_buffer(round_trip):
    gru = nn.GRU(3, 4)
    nn.utils.vector_to_parameters(nn.utils.parameters_to_vector(gru.parameters()).detach(), gru.parameters())
    assert shares_memory(gru.weight_ih_l0, gru.bias_hh_l0)
    assert_same(round_trip(gru), gru.state_dict())


def test_a_small_slice_of_a_large_buffer_is_saved_alone(round_trip, path):
    part = torch.rand(1_000_000)[500:504]
    assert_same(round_trip(part), part)
    assert len(split(path)[1]) == 16


def test_lazy_and_gapped_tensors_come_back_as_their_values(round_trip):
    z = torch.randn(3, 4, dtype=torch.complex128)
    state = [z.conj(), z.conj().t(), z[0, :1].conj().imag, torch.rand(3).expand(2, 3), torch.rand(4, 4)[:, ::2]]
    assert state[2].is_neg()
    loaded = round_trip([*state, z])[:-1]
    assert_same(loaded, state)
    assert loaded[0].is_contiguous() and loaded[3].is_contiguous() and loaded[4].is_contiguous()
    assert not any(tensor.is_conj() or tensor.is_neg() for tensor in loaded)


def test_empty_tensors_all_come_back(round_trip, path):
    state = {"a": torch.empty(0), "b": torch.empty(0), "c": torch.empty(2, 0, dtype=torch.int8)}
    assert_same(round_trip(state), state)
    assert set(stock_tensors(path)) == set(state)


@pytest.mark.parametrize("shape", [(8, 4, 3, 3), (8, 4, 1, 1)])
def test_strides_come_back_and_the_file_is_row_major(round_trip, path, shape):
    tensor = torch.rand(shape).to(memory_format=torch.channels_last)
    assert round_trip({"w": tensor})["w"].stride() == tensor.stride()
    assert_same(stock_tensors(path)["w"], tensor)


def test_channels_last_with_fused_adamw_resumes_identically(round_trip):
    def build():
        model = nn.Conv2d(3, 4, 3).to(memory_format=torch.channels_last)
        return model, torch.optim.AdamW(model.parameters(), lr=0.1, fused=True)

    batches = list(torch.randn(6, 2, 3, 5, 5))
    (model, optimizer), (resumed, resumed_optimizer) = build(), build()
    train(model, optimizer, batches[:3])
    state = round_trip({"model": model, "optimizer": optimizer})
    resumed.load_state_dict(state["model"])
    resumed_optimizer.load_state_dict(state["optimizer"])
    train(model, optimizer, batches[3:])
    train(resumed, resumed_optimizer, batches[3:])
    assert_same(resumed.state_dict(), model.state_dict())


class RegistersASlice(nn.Module):
    def forward(self, batch):
        self.register_buffer("projection", torch.randn(6, 6)[:, :2])
        return batch @ self.projection


def test_a_buffer_that_forward_makes_from_a_column_slice(round_trip):
    model = RegistersASlice()
    model(torch.ones(1, 6))
    assert_same(round_trip(model), model.state_dict())
    assert not model.projection.is_contiguous()


@pytest.mark.parametrize("family", ["T5", "Bart"])
def test_transformers_ties_inside_a_plain_module(round_trip, family):
    transformers = pytest.importorskip("transformers")
    sizes = {"num_layers": 1, "d_ff": 8} if family == "T5" else {"encoder_layers": 1, "decoder_layers": 1}
    config = getattr(transformers, f"{family}Config")(vocab_size=20, d_model=16, **sizes)
    model = nn.ModuleDict({"inner": getattr(transformers, f"{family}ForConditionalGeneration")(config)})
    loaded = round_trip(model)
    assert_same(loaded, model.state_dict())
    (shared,) = [tensor for name, tensor in loaded.items() if name.endswith("shared.weight")]
    assert shares_memory(loaded["inner.lm_head.weight"], shared)

import copy
from collections import OrderedDict

import pytest
import safetensors.torch as stock
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.utils import prune

import safeckpt
from tests.support.compare import assert_same, shares_memory
from tests.support.files import flip, offset_of
from tests.support.models import HasChildCalledModule, Tied, WithExtraState, snapshot, tokens

WRITERS = [safeckpt.save, torch.save]


def trained():
    model = Tied()
    model(tokens()[0])
    return model


def assert_refused(target, path, pattern, **options):
    before = snapshot(target)
    with pytest.raises(safeckpt.MismatchError, match=f"(?s){pattern}") as caught:
        safeckpt.load_into(target, path, **options)
    assert_same(snapshot(target), before)
    return str(caught.value)


@pytest.mark.parametrize("write", WRITERS)
def test_parameters_keep_identity_memory_dtype_strides_and_ties(path, write):
    saved, target = trained(), Tied().double()
    target.body[0].weight.data = torch.empty(4, 4, dtype=torch.double).t()
    before = [(p, p.data_ptr(), p.stride()) for p in target.parameters()]
    write(saved.state_dict(), path)
    report = safeckpt.load_into(target, path)
    assert report.missing == report.unexpected == report.ignored == []
    assert_same(snapshot(target), snapshot(saved.double()))
    assert [(id(p), p.data_ptr(), p.stride()) for p in target.parameters()] == [(id(p), *rest) for p, *rest in before]
    assert target.head.weight is target.embed.weight


@pytest.mark.parametrize("write", WRITERS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_large_tensors_in_any_layout_on_either_side(path, large_state, write, dtype):
    state = {name: large_state[name] for name in ("odd", "transposed", "channels_last", "gaps")}
    write(state, path)
    target = {
        name: torch.empty(t.shape[::-1], dtype=dtype).permute(*reversed(range(t.dim()))) for name, t in state.items()
    }
    safeckpt.load_into(target, path)
    assert_same(target, {name: tensor.to(dtype) for name, tensor in state.items()})


def test_autograd_notices_the_new_values(path):
    model = nn.Linear(2, 2)
    safeckpt.save(model, path)
    loss = model(torch.ones(2, requires_grad=True)).sum()
    safeckpt.load_into(model, path)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def wrapped_everywhere(model):
    model.body[0] = torch.compile(model.body[0], backend="eager")
    model.body[1] = checkpoint_wrapper(model.body[1])
    model.body = nn.DataParallel(model.body)
    return torch.compile(nn.DataParallel(model), backend="eager")


@pytest.mark.parametrize("wrap_saved", [lambda model: model, nn.DataParallel, wrapped_everywhere])
@pytest.mark.parametrize("wrap_target", [lambda model: model, wrapped_everywhere])
@pytest.mark.parametrize("as_dict", [False, True])
def test_wrapper_prefixes_on_either_side_at_any_depth(path, wrap_saved, wrap_target, as_dict):
    saved, target = trained(), Tied()
    expected, live = snapshot(saved), target.state_dict()
    torch.save(wrap_saved(saved).state_dict(), path)
    wrapped = wrap_target(target)
    safeckpt.load_into(wrapped.state_dict() if as_dict else wrapped, path)
    assert_same(dict(live), expected)


def test_a_real_child_called_module_is_told_from_a_wrapper(path):
    saved, target = HasChildCalledModule(), HasChildCalledModule()
    for model in (saved, target):
        model.weight = nn.Parameter(torch.rand(2, 2))
    safeckpt.save(nn.DataParallel(saved).state_dict(), path)
    safeckpt.load_into(target, path)
    assert_same(snapshot(target), snapshot(saved))


def test_one_error_lists_everything_and_nothing_is_changed(path):
    state = trained().state_dict()
    state["body.0.weight"] = torch.ones(5, 4)
    state["stray"] = state.pop("body.1.running_var")
    state["body.0.bias"] = 3
    safeckpt.save(state, path)
    message = assert_refused(Tied(), path, str(path))
    assert "Missing from the checkpoint: 'body.1.running_var'" in message
    assert "Unexpected in the checkpoint: 'stray'" in message
    assert "'body.0.weight' has shape [5, 4] in the checkpoint and [4, 4] in the target" in message
    assert "'body.0.bias' is not a tensor" in message
    assert_refused(Tied(), path, "has shape", strict=False)


def test_without_strict_the_rest_loads_and_the_report_says_what_did_not(path):
    saved, target = nn.Linear(2, 2), nn.Linear(2, 2)
    safeckpt.save({"weight": saved.weight, "other": saved.bias}, path)
    report = safeckpt.load_into(target, path, strict=False)
    assert (report.missing, report.unexpected) == (["bias"], ["other"])
    assert torch.equal(target.weight, saved.weight)


@pytest.mark.parametrize("state", [{"other": torch.ones(1)}, {}, torch.ones(1), None])
def test_loading_nothing_at_all_always_raises(path, state):
    safeckpt.save(state, path)
    assert_refused(Tied(), path, "nothing would be loaded", strict=False)


def test_likely_causes(path):
    saved = trained()
    safeckpt.save({"state_dict": nn.ModuleDict({"net": saved})}, path)
    assert_refused(Tied(), path, "prefix 'net.'. Pass entry='state_dict.net'")
    safeckpt.load_into(target := Tied(), path, entry="state_dict.net")
    assert_same(snapshot(target), snapshot(saved))
    safeckpt.save(saved, path)
    assert_refused(nn.ModuleDict({"net": Tied()}), path, "target's keys have the prefix 'net.'")
    safeckpt.save({key.replace("body", "trunk"): value for key, value in saved.state_dict().items()}, path)
    assert_refused(Tied(), path, "'trunk' was renamed to 'body'")


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "change",
    [
        lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
        nn.utils.weight_norm,
        nn.utils.spectral_norm,
        nn.utils.parametrizations.orthogonal,
    ],
)
@pytest.mark.parametrize("is_saved", [True, False])
def test_no_advice_drops_a_mask_or_a_norm(path, change, is_saved):
    pair = [nn.Sequential(change(nn.Linear(3, 3))), nn.Sequential(nn.Linear(3, 3))]
    safeckpt.save(pair[not is_saved], path)
    message = assert_refused(pair[is_saved], path, f"the {'checkpoint' if is_saved else 'target'} computes '0.weight'")
    assert "Rename" not in message and "strict=False" not in message


@pytest.mark.parametrize(("saved", "own"), [(torch.int8, torch.float32), (torch.complex64, torch.float32)])
def test_a_cast_that_would_lose_the_meaning_is_a_mismatch(path, saved, own):
    safeckpt.save({"weight": torch.ones(2, 2, dtype=saved)}, path)
    assert_refused(nn.Linear(2, 2, bias=False, dtype=own), path, "in the checkpoint and float32 in the target")


@pytest.mark.parametrize("kept", [["embed.weight"], ["head.weight"], ["embed.weight", "head.weight"]])
def test_a_tie_stored_under_either_name_or_both(path, kept):
    saved, target = trained(), Tied()
    stock.save_file({k: v for k, v in snapshot(saved).items() if k in kept or k.startswith("body")}, path)
    safeckpt.load_into(target, path)
    assert_same(snapshot(target), snapshot(saved))


@pytest.mark.parametrize("write", [*WRITERS, stock.save_file])
@pytest.mark.parametrize("strict", [True, False])
def test_untied_weights_into_a_tied_model_are_a_mismatch(path, write, strict):
    state = snapshot(Tied())
    state["head.weight"][-1, -1] += 1e-3
    write(state, path)
    assert_refused(Tied(), path, "ties 'head.weight' to 'embed.weight'.*different values", strict=strict)


@pytest.mark.parametrize("write", [safeckpt.save, stock.save_model])
def test_tied_weights_into_an_untied_model(path, write):
    saved, target = Tied(), Tied()
    target.head.weight = nn.Parameter(torch.zeros(10, 4))
    write(saved, path)
    safeckpt.load_into(target, path)
    assert_same(snapshot(target), snapshot(saved))
    assert not shares_memory(target.head.weight, target.embed.weight)


def autoencoder():
    model = nn.Linear(3, 3, bias=False)
    model.zdecoder = nn.Parameter(model.weight.data.t())
    return model


def save_copies(model, path):
    safeckpt.save({name: tensor.contiguous() for name, tensor in snapshot(model).items()}, path)


@pytest.mark.parametrize("write", [safeckpt.save, save_copies])
@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_weight_tied_to_its_own_transpose(path, write, device):
    saved = autoencoder()
    with torch.device(device):
        target = autoencoder()
    write(saved, path)
    safeckpt.load_into(target, path)
    assert_same(snapshot(target), snapshot(saved))
    assert shares_memory(target.weight, target.zdecoder)


def test_a_view_that_disagrees_with_its_base_is_a_mismatch(path):
    weight = torch.rand(3, 3)
    safeckpt.save({"weight": weight, "zdecoder": weight}, path)
    assert_refused(autoencoder(), path, "different values")


def test_stock_save_model_records_a_slice_as_if_it_were_a_tie(path):
    def build():
        model = nn.Linear(3, 3, bias=False)
        model.register_buffer("top", model.weight.data[:1])
        return model

    saved, target = build(), build()
    stock.save_model(saved, path)
    safeckpt.load_into(target, path)
    assert_same(snapshot(target), snapshot(saved))


@pytest.mark.parametrize("write", WRITERS)
def test_a_tied_model_on_the_meta_device_is_materialized(path, write):
    saved = trained()
    with torch.device("meta"):
        target = Tied().bfloat16()
    target.body[0].bias.requires_grad_(False)
    weight = target.embed.weight
    write(saved.state_dict(), path)
    safeckpt.load_into(target, path)
    assert_same(snapshot(target), snapshot(saved.bfloat16()))
    assert target.head.weight is target.embed.weight is weight and type(weight) is nn.Parameter
    assert weight.requires_grad and not target.body[0].bias.requires_grad
    target(tokens()[0]).sum().backward()


def test_accelerates_empty_weights_keep_their_tie(path):
    accelerate = pytest.importorskip("accelerate")
    safeckpt.save(saved := Tied(), path)
    with accelerate.init_empty_weights():
        target = Tied()
    safeckpt.load_into(target, path)
    assert_same(snapshot(target), snapshot(saved))
    assert shares_memory(target.head.weight, target.embed.weight)


def test_a_buffer_that_would_stay_on_the_meta_device_is_not_passed_over(path):
    safeckpt.save(nn.Linear(2, 2), path)
    target = nn.Linear(2, 2, device="meta")
    target.register_buffer("table", torch.ones(2, device="meta"), persistent=False)
    with pytest.raises(safeckpt.MismatchError, match="'table' would stay on the meta device"):
        safeckpt.load_into(target, path)
    assert target.weight.is_meta
    assert safeckpt.load_into(target, path, strict=False).missing == ["table"] and not target.weight.is_meta


def test_damage_midway_says_that_the_target_is_partly_written(path):
    safeckpt.save(Tied(), path)
    flip(path, offset_of(path, "body.0.weight"))
    with pytest.raises(safeckpt.CorruptCheckpointError, match=r"'body.0.weight'.*partly written"):
        safeckpt.load_into(Tied(), path)


def test_extra_state_and_hooks_run_once_and_see_the_new_values(path):
    saved, target = WithExtraState({"seen": 3}), WithExtraState()
    for model in (saved, target):
        model.child = torch.compile(nn.Linear(1, 1), backend="eager")
    seen = []
    target.register_load_state_dict_post_hook(lambda module, _: seen.append(module.weight.clone()))
    safeckpt.save(saved, path)
    safeckpt.load_into(target, path)
    assert target.notes == {"seen": 3}
    assert_same(seen, [saved.weight.clone()])


class Versioned(nn.Linear):
    """Version 1 stored the weight transposed, and called it `kernel`."""

    _version = 2

    def _load_from_state_dict(self, state, prefix, metadata, *arguments):
        if metadata.get("version") == 1:
            state[prefix + "weight"] = state.pop(prefix + "kernel").t()
        super()._load_from_state_dict(state, prefix, metadata, *arguments)


def test_a_version_upgrade_runs_also_under_a_wrappers_prefix(path):
    old = OrderedDict({"module.0.kernel": torch.rand(2, 3), "module.0.bias": torch.rand(3)})
    old._metadata = {name: {"version": 1} for name in ("", "module", "module.0")}
    torch.save(old, path)
    target = nn.Sequential(Versioned(2, 3))
    safeckpt.load_into(target, path)
    assert torch.equal(target[0].weight, old["module.0.kernel"].t())
    assert_refused(nn.Sequential(Versioned(2, 4)), path, "0.bias")
    safeckpt.save(nn.DataParallel(target).state_dict(), path)
    safeckpt.load_into(nn.Sequential(Versioned(2, 3)), path)


def test_a_hook_may_swap_values_whose_keys_match(path):
    def swap(module, state, prefix, *_):
        state["a"], state["b"] = state["b"], state["a"]

    target = nn.ParameterDict({"a": torch.zeros(1), "b": torch.zeros(1)})
    target.register_load_state_dict_pre_hook(swap)
    safeckpt.save({"a": torch.tensor([1.0]), "b": torch.tensor([2.0])}, path)
    safeckpt.load_into(target, path)
    assert (target["a"].item(), target["b"].item()) == (2, 1)


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_batch_norm_from_before_it_counted_batches(path, device):
    state = snapshot(saved := nn.BatchNorm1d(2))
    del state["num_batches_tracked"]
    stock.save_file(state, path)
    safeckpt.load_into(target := nn.BatchNorm1d(2, device=device), path)
    assert_same(snapshot(target), snapshot(saved))


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning", "ignore:TypedStorage")
def test_torchs_own_modules_with_loading_code(path):
    def observer():
        return torch.ao.quantization.PerChannelMinMaxObserver()

    def quantized():
        return torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(3, 3)))

    batch = torch.randn(2, 3)
    pairs = [
        (nn.utils.weight_norm(nn.Linear(3, 3)), nn.utils.parametrizations.weight_norm(nn.Linear(3, 3))),
        (nn.Linear(3, 3), nn.LazyLinear(3)),
        (quantized(), quantized()),
        (observer(), observer()),
    ]
    for saved, target in pairs:
        output = saved(batch)
        safeckpt.save(saved, path)
        safeckpt.load_into(target, path)
        assert torch.equal(getattr(target, "min_val", batch), getattr(saved, "min_val", batch))
        assert torch.equal(target(batch), output)


def test_torchao_weights(path):
    quantization = pytest.importorskip("torchao.quantization")
    saved, target, batch = nn.Linear(32, 16), nn.Linear(32, 16), torch.randn(2, 32)
    plain = copy.deepcopy(target)
    for model in (saved, target):
        quantization.quantize_(model, quantization.Int8WeightOnlyConfig(version=2))
    for write in WRITERS:
        write(saved.state_dict(), path)
        safeckpt.load_into(target, path)
        assert torch.equal(target(batch), saved(batch))
    assert_refused(plain, path, "is a Int8Tensor in the checkpoint and plain in the target")


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("build", [lambda: nn.LSTM(3, 3), lambda: nn.utils.weight_norm(nn.Linear(3, 3))])
def test_meta_modules_that_keep_references_to_their_parameters(path, build):
    saved, batch = build(), torch.rand(2, 3)
    with torch.device("meta"):
        target = build()
    safeckpt.save(saved, path)
    safeckpt.load_into(target, path)
    output = target(batch)[0]
    assert torch.equal(output, saved(batch)[0])
    output.sum().backward()
    assert all(parameter.grad is not None for parameter in target.parameters())


def test_a_load_state_dict_of_the_models_own(path):
    class Own(nn.Linear):
        def load_state_dict(self, state):
            super().load_state_dict({key: value * 2 for key, value in state.items()})

    safeckpt.save(saved := nn.Linear(2, 2), path)
    safeckpt.load_into(target := Own(2, 2), path)
    assert torch.equal(target.weight, saved.weight * 2)

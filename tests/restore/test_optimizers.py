from unittest import mock

import pytest
import torch
from torch import nn

import safeckpt
from tests.support.compare import assert_same
from tests.support.models import snapshot, train
from tests.support.optimizers import every_optimizer, step, with_embedding

BATCHES = list(torch.randn(6, 2, 3, generator=torch.Generator().manual_seed(0)))


class TwoLayers(nn.Module):
    def __init__(self, order="ab"):
        super().__init__()
        for name in order:
            self.add_module(name, nn.Linear(3, 3))

    def forward(self, batch):
        return self.b(self.a(batch).tanh())


def run(order="ab", parameters=nn.Module.parameters, cls=torch.optim.AdamW, steps=0):
    model = TwoLayers(order)
    state = {"model": model, "optimizer": cls(parameters(model), lr=0.1)}
    train(*state.values(), BATCHES[:steps])
    return state


def assert_go_on_alike(first, second, batches=BATCHES[3:]):
    for state in (first, second):
        train(state["model"], state["optimizer"], batches)
    assert_same(sorted(snapshot(first["model"]).items()), sorted(snapshot(second["model"]).items()))


def save_state_dicts(state, path):
    torch.save({key: value.state_dict() for key, value in state.items()}, path)


@every_optimizer
def test_every_optimizer_resumes_identically(path, cls):
    saved, target = with_embedding(cls), with_embedding(cls)
    step(*saved)
    safeckpt.save(saved, path)
    safeckpt.load_into(target, path)
    for pair in (saved, target):
        step(*pair)
    assert_same(target[0].weight, saved[0].weight)


def test_same_shaped_parameters_that_changed_order(path):
    saved, target = run("ab", steps=3), run("ba")
    safeckpt.save(saved, path)
    safeckpt.load_into(target, path)
    assert_go_on_alike(saved, target)


def test_without_names_the_saved_models_order_is_followed_with_a_warning(path):
    saved, target = run("ab", steps=3), run("ba")
    save_state_dicts(saved, path)
    with pytest.warns(UserWarning, match="taken to follow the saved model's order"):
        safeckpt.load_into(target, path)
    assert_go_on_alike(saved, target)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("moved", [["a.weight", "a.bias"], ["a.weight"]])
def test_keys_that_were_only_moved_within_the_dict_do_not_count_as_a_new_order(path, moved):
    saved, target = run(steps=3), run()
    state = {key: value.state_dict() for key, value in saved.items()}
    for key in moved:
        state["model"].move_to_end(key)
    safeckpt.save(state, path)
    safeckpt.load_into(target, path)
    assert_go_on_alike(saved, target)


def test_a_layer_that_a_hook_renames_keeps_its_moments(path):
    def rename(module, state, *_):
        state.update({f"c.{name}": state.pop(f"a.{name}") for name in ("weight", "bias")})

    saved, target = run(steps=3), run("cb")
    target["model"].register_load_state_dict_pre_hook(rename)
    safeckpt.save(saved, path)
    safeckpt.load_into(target, path)
    assert_same(target["optimizer"].state[target["model"].c.weight], saved["optimizer"].state[saved["model"].a.weight])


def test_an_optimizer_whose_own_order_changed(path):
    saved, target = run(steps=3), run(parameters=lambda model: list(model.parameters())[::-1])
    safeckpt.save({"optimizer": saved["optimizer"], "model": nn.DataParallel(saved["model"])}, path)
    safeckpt.load_into(target, path)
    assert_go_on_alike(saved, target)


def test_an_order_of_the_users_own_is_not_second_guessed(path):
    saved, target = (run(parameters=lambda model: list(model.parameters())[::-1], steps=n) for n in (3, 0))
    save_state_dicts(saved, path)
    safeckpt.load_into(target, path)
    assert_go_on_alike(saved, target)


def test_torchs_own_parameter_names_serve_without_the_model(path):
    saved, target = run("ab", nn.Module.named_parameters, steps=3), run("ba", nn.Module.named_parameters)
    save_state_dicts(saved, path)
    for part in target.values():
        safeckpt.load_into(part, path)
    assert target["optimizer"].param_groups[0]["param_names"][0] == "b.weight"
    assert_go_on_alike(saved, target)


def test_one_optimizer_over_two_models_and_a_loose_parameter(path):
    def build(reverse):
        models, loose = [nn.Linear(3, 3), nn.Linear(3, 3)], nn.Parameter(torch.rand(3))
        parameters = [*models[0].parameters(), loose, *models[1].parameters()]
        optimizer = torch.optim.Adam(parameters[::-1] if reverse else parameters)
        return {"models": models, "loose": loose, "optimizer": optimizer}, parameters

    (saved, saved_parameters), (target, parameters) = build(False), build(True)
    sum((p * torch.rand_like(p)).sum() for p in saved_parameters).backward()
    saved["optimizer"].step()
    safeckpt.save(saved, path)
    safeckpt.load_into(target, path)
    assert_same(
        [target["optimizer"].state[p] for p in parameters], [saved["optimizer"].state[p] for p in saved_parameters]
    )


class WideMoments(torch.optim.Optimizer):
    """It keeps fp32 moments, a mask and a string, whatever its parameters are."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            state = self.state[parameter]
            state.setdefault("sums", [torch.zeros(parameter.shape)])[0].add_(parameter.grad.float() / 3)
            state |= {"exp_avg": state["sums"][0] / 7, "mask": parameter > 0, "note": "text"}


class WithLoader(WideMoments):
    def load_state_dict(self, state):
        assert all(each["exp_avg"].numel() for each in state["state"].values())
        super().load_state_dict(state)


@pytest.mark.parametrize("cls", [WideMoments, WithLoader])
@pytest.mark.parametrize("with_model", [True, False])
def test_fp32_moments_of_bf16_weights_keep_their_dtype(path, cls, with_model):
    saved, target = run(cls=cls), run(cls=cls)
    for state in (saved, target):
        state["model"].bfloat16()
    train(*saved.values(), [batch.bfloat16() for batch in BATCHES])
    safeckpt.save(saved, path)
    safeckpt.load_into(target if with_model else target["optimizer"], path)
    assert_same(target["optimizer"].state_dict(), saved["optimizer"].state_dict())


@pytest.mark.parametrize("cls", [torch.optim.AdamW, torch.optim.NAdam, torch.optim.RMSprop])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
@pytest.mark.parametrize("with_model", [True, False])
def test_state_follows_a_model_into_another_precision(path, cls, dtype, with_model):
    saved, target, stock = run(cls=cls, steps=3), run(cls=cls), run(cls=cls)
    safeckpt.save(saved, path)
    for key, value in stock.items():
        stock["model"].to(dtype)
        value.load_state_dict(saved[key].state_dict())
    target["model"].to(dtype)
    for part in [target] if with_model else target.values():
        safeckpt.load_into(part, path)
    for state in (target, stock):
        train(*state.values(), [BATCHES[3].to(dtype)])
    torch.testing.assert_close(snapshot(target["model"]), snapshot(stock["model"]))


class Lenient(torch.optim.AdamW):
    """It takes only the moments that have their parameter's shape."""

    def load_state_dict(self, state):
        for number, parameter in enumerate(self.param_groups[0]["params"]):
            if state["state"][number]["exp_avg"].shape == parameter.shape:
                self.state[parameter] = state["state"][number]


def test_an_own_loader_gets_state_that_has_been_matched_by_name(path):
    saved, target = run("ab", cls=Lenient, steps=3), run("ba", cls=Lenient)
    safeckpt.save(saved, path)
    safeckpt.load_into(target, path)
    assert_go_on_alike(saved, target)


@pytest.mark.parametrize("name", ["Lookahead", "TRAC"])
def test_state_in_a_form_of_its_own_cannot_follow_a_new_order(path, name):
    wrapper = getattr(pytest.importorskip("pytorch_optimizer"), name)

    def cls(parameters, lr):
        return wrapper(torch.optim.AdamW(parameters, lr))

    safeckpt.save(run("ab", cls=cls, steps=3), path)
    with pytest.raises(
        safeckpt.MismatchError, match=f"(?s)nothing was changed.*'model.b.weight'.*another order.*{name}"
    ):
        safeckpt.load_into(run("ba", cls=cls), path)


def test_a_loader_that_drops_state_is_found_out(path):
    class Forgetful(torch.optim.AdamW):
        def load_state_dict(self, state):
            super().load_state_dict(state | {"state": {0: state["state"][0]}})

    safeckpt.save(run(cls=Forgetful, steps=1), path)
    with pytest.raises(safeckpt.MismatchError, match=r"'optimizer.state.1', 'optimizer.state.2'.* did not arrive"):
        safeckpt.load_into(run(cls=Forgetful), path)


def test_state_that_shares_memory_goes_on_sharing_it(path):
    saved, target = run(cls=WideMoments, steps=1), run(cls=WideMoments, steps=2)
    state = saved["optimizer"].state[saved["model"].a.weight]
    state |= {"twin": state["exp_avg"], "row": state["exp_avg"][1]}
    safeckpt.save(saved, path)
    safeckpt.load_into(target, path)
    state = target["optimizer"].state[target["model"].a.weight]
    assert state["twin"] is state["exp_avg"] and state["row"].data_ptr() == state["exp_avg"][1].data_ptr()


@pytest.mark.parametrize("cls", [torch.optim.AdamW, Lenient])
def test_lazy_layers_before_their_first_forward(tmp_path, cls):
    def build():
        model = nn.Sequential(nn.LazyLinear(3), nn.LazyBatchNorm1d(), nn.LazyLinear(2))
        return {"model": model, "optimizer": cls(model.parameters())}

    with safeckpt.Checkpointer(tmp_path, saved := build()) as ckpt:
        ckpt.resume()
        train(*saved.values(), BATCHES[:3])
        ckpt.save(3)
    with safeckpt.Checkpointer(tmp_path, target := build()) as ckpt:
        ckpt.resume()
    assert_go_on_alike(saved, target)


def test_torchaos_offloading_optimizer_gets_its_own_copy_of_the_weights_back(path):
    """It insists on a GPU, so the CPU stands in for one, with streams that do nothing."""
    offloading = pytest.importorskip("torchao.optim.cpu_offload")
    empty_like = torch.empty_like

    def cls(parameters, lr):
        return offloading.CPUOffloadOptimizer(parameters, lr=lr, minimal_size=4)

    with (
        mock.patch.object(offloading, "get_available_devices", return_value=["cuda"]),
        mock.patch.object(
            offloading, "torch", mock.Mock(wraps=torch, cuda=mock.MagicMock(), optim=torch.optim)
        ) as fake,
    ):
        fake.empty_like = lambda tensor, pin_memory, **options: empty_like(tensor, **options)
        saved, target = run(cls=cls, steps=3), run(cls=cls)
        assert len(saved["optimizer"].optim_dict) == 2
        safeckpt.save(saved, path)
        safeckpt.load_into(target, path)
        assert_go_on_alike(saved, target)


def test_fused_state_takes_the_strides_of_a_parameter_since_made_channels_last(path):
    def build(layout):
        model = nn.Conv2d(3, 4, 3).to(memory_format=layout)
        return model, torch.optim.AdamW(model.parameters(), lr=0.1, fused=True)

    def step_with(gradient, model, optimizer):
        model.weight.grad = torch.empty_like(model.weight).copy_(gradient)
        optimizer.step()

    saved, target, gradients = build(torch.contiguous_format), build(torch.channels_last), torch.randn(4, 4, 3, 3, 3)
    step_with(gradients[0], *saved)
    safeckpt.save(saved, path)
    safeckpt.load_into(target, path)
    assert target[1].state[target[0].weight]["exp_avg"].stride() == target[0].weight.stride()
    for gradient in gradients[1:]:
        step_with(gradient, *saved)
        step_with(gradient, *target)
    torch.testing.assert_close(target[0].weight, saved[0].weight)


def test_state_that_exists_is_filled_where_it_is(path):
    saved, target = run(steps=3), run(steps=1)
    moment = target["optimizer"].state[target["model"].a.weight]["exp_avg"]
    safeckpt.save(saved, path)
    safeckpt.load_into(target, path)
    assert target["optimizer"].state[target["model"].a.weight]["exp_avg"] is moment
    assert_go_on_alike(saved, target)


def test_an_optimizer_built_on_the_meta_device(path):
    saved = run(steps=3)
    with torch.device("meta"):
        target = run()
    safeckpt.save(saved, path)
    safeckpt.load_into(target, path)
    assert_go_on_alike(saved, target)


def test_accelerates_wrapper(path):
    accelerate = pytest.importorskip("accelerate")
    saved, target = run("ab", steps=3), run("ba")
    accelerator = accelerate.Accelerator(cpu=True)
    for state in (saved, target):
        state["optimizer"] = accelerator.prepare(state["optimizer"])
    safeckpt.save(saved, path)
    safeckpt.load_into(target, path)
    assert_go_on_alike(saved, target)


def groups(*names):
    return lambda model: [{"params": getattr(model, name).parameters()} for name in names]


@pytest.mark.parametrize(
    ("saved", "target", "pattern"),
    [
        ({}, {"cls": torch.optim.SGD}, "another kind of optimizer than SGD"),
        ({}, {"cls": torch.optim.Adamax}, "another kind of optimizer than Adamax"),
        ({"cls": torch.optim.Adamax}, {}, "another kind of optimizer than AdamW"),
        ({"cls": torch.optim.NAdam}, {"cls": torch.optim.RAdam}, "another kind of optimizer than RAdam"),
        ({}, {"parameters": groups("a", "b")}, "1 parameter groups in the checkpoint and 2"),
        ({"parameters": groups("a", "b")}, {"parameters": groups("b", "a")}, "'model.b.weight' in another"),
        ({"parameters": groups("a")}, {}, "Missing from the checkpoint: 'optimizer.state.model.b.weight'"),
        ({}, {"parameters": groups("a")}, "Unexpected in the checkpoint: 'optimizer.state.model.b.bias'"),
    ],
)
def test_an_optimizer_that_does_not_fit_leaves_the_model_alone_too(path, saved, target, pattern):
    safeckpt.save(run(**saved, steps=1), path)
    target = run(**target)
    before = snapshot(target["model"])
    with pytest.raises(safeckpt.MismatchError, match=pattern):
        safeckpt.load_into(target, path)
    assert_same(snapshot(target["model"]), before)


def test_by_position_the_counts_and_shapes_must_agree(path):
    safeckpt.save(run(steps=1)["optimizer"], path)
    with pytest.raises(safeckpt.MismatchError, match="4 parameters in group 0 in the checkpoint and 2"):
        safeckpt.load_into(run(parameters=groups("a"))["optimizer"], path)
    with pytest.raises(safeckpt.MismatchError, match=r"exp_avg of shape \[3, 3\] for 'parameter 0'"):
        safeckpt.load_into(run(parameters=lambda model: list(model.parameters())[::-1])["optimizer"], path)
    safeckpt.save(TwoLayers(), path)
    with pytest.raises(safeckpt.MismatchError, match="no optimizer state"):
        safeckpt.load_into(run()["optimizer"], path, strict=False)


def test_state_that_belongs_to_no_parameter(path):
    saved, target = run(steps=1), run()
    extra = {"calls": 3, ("group", 0): {"scale": torch.rand(2)}}
    saved["optimizer"].state.update(extra)
    safeckpt.save(saved, path)
    safeckpt.load_into(target, path)
    assert_same({key: target["optimizer"].state.get(key) for key in extra}, extra)


@pytest.mark.parametrize("with_model", [False, True])
@pytest.mark.parametrize("edit", [lambda group: group["params"].pop(0), lambda group: group.update(param_names=None)])
def test_param_names_that_no_longer_fit_their_group_are_not_relied_on(path, edit, with_model):
    def built():
        model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
        edit((optimizer := torch.optim.AdamW(model.named_parameters())).param_groups[0])
        return {"model": model, "optimizer": optimizer}

    saved, target = built(), built()
    saved["model"](torch.rand(2)).sum().backward()
    saved["optimizer"].step()
    safeckpt.save(saved, path)
    safeckpt.load_into(target if with_model else target["optimizer"], path)
    assert_same(target["optimizer"].state_dict()["state"], saved["optimizer"].state_dict()["state"])

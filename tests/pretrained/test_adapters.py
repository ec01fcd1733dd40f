import copy
import os

import pytest
import torch

import safeckpt
from tests.support.compare import assert_same
from tests.support.files import stock_tensors
from tests.support.models import tiny
from tests.support.versions import needs

peft = pytest.importorskip("peft")
TOKENS = torch.arange(8)[None]

CONFIGS = {
    "lora": lambda rank=2: peft.LoraConfig(r=rank, modules_to_save=["lm_head"], task_type="CAUSAL_LM"),
    "prompt": lambda rank=2: peft.PromptTuningConfig(num_virtual_tokens=rank, task_type="CAUSAL_LM"),
}


@pytest.fixture
def base():
    return tiny("LlamaForCausalLM")


def adapted(base, config, own=False):
    model = copy.deepcopy(base)
    if own:
        model.add_adapter(config)
    return model if own else peft.get_peft_model(model, config)


def as_if_trained(model):
    for name, parameter in model.named_parameters():
        if parameter.requires_grad or "layernorm" in name:  # the norms are unfrozen by hand
            parameter.requires_grad_().data.normal_()
    return model.eval()


@pytest.mark.parametrize(("kind", "own"), [("lora", False), ("prompt", False), ("lora", True)])
def test_an_adapter_folder_opens_in_peft_and_in_load_into(tmp_path, base, kind, own):
    model = as_if_trained(adapted(base, CONFIGS[kind](), own))
    safeckpt.save(model, tmp_path)
    assert sorted(os.listdir(tmp_path)) == ["adapter_config.json", "adapter_model.safetensors"]
    assert not any("mlp" in name for name in stock_tensors(tmp_path / "adapter_model.safetensors"))
    assert not model.peft_config["default"].inference_mode
    target = adapted(base, CONFIGS[kind](), own).eval()
    safeckpt.load_into(target, tmp_path)
    for loaded in (peft.PeftModel.from_pretrained(copy.deepcopy(base), tmp_path), target):
        assert_same(loaded(TOKENS).logits.detach(), model(TOKENS).logits.detach())


def test_pefts_own_folder_and_one_that_does_not_fit(tmp_path, base):
    model, target = (adapted(base, peft.LoraConfig(r=2, init_lora_weights=False)).eval() for _ in range(2))
    model.save_pretrained(tmp_path)
    safeckpt.load_into(target, tmp_path)
    assert_same(target(TOKENS).logits, model(TOKENS).logits)
    with pytest.raises(safeckpt.MismatchError, match=r"lora_A.weight' has shape \[2, 16\]"):
        safeckpt.load_into(adapted(base, peft.LoraConfig(r=3)), tmp_path)
    with pytest.raises(safeckpt.MismatchError, match="lora_alpha=8 in the checkpoint and 32"):
        safeckpt.load_into(adapted(base, peft.LoraConfig(r=2, lora_alpha=32)), tmp_path)


def test_a_single_file_holds_the_whole_model(path, base):
    model, target = (
        as_if_trained(adapted(base, CONFIGS["lora"]())),
        adapted(tiny("LlamaForCausalLM"), CONFIGS["lora"]()),
    )
    safeckpt.save(model, path)
    safeckpt.load_into(target, path)
    assert_same(target.state_dict(), model.state_dict())


def test_further_adapters_get_their_own_folders(tmp_path, base):
    def build():
        model = adapted(base, peft.LoraConfig(r=2))
        model.add_adapter("second", peft.LoraConfig(r=2, init_lora_weights=False))
        model.set_adapter("second")
        return model.eval()

    safeckpt.save(model := build(), tmp_path)
    safeckpt.load_into(target := build(), tmp_path)
    assert_same(target.state_dict(), model.state_dict())
    safeckpt.load_into(target := build(), tmp_path / "second")
    assert torch.equal(target(TOKENS).logits, model(TOKENS).logits)
    loaded = peft.PeftModel.from_pretrained(copy.deepcopy(base), tmp_path / "second")
    assert torch.equal(loaded(TOKENS).logits, model(TOKENS).logits)


def test_an_adapter_does_not_go_beside_full_weights(tmp_path, base):
    safeckpt.save(base, tmp_path)
    with pytest.raises(safeckpt.CheckpointError, match=r"holds model.safetensors.*another folder"):
        safeckpt.save(adapted(base, CONFIGS["lora"]()), tmp_path)


@pytest.mark.parametrize(
    ("method", "setting", "others"),
    [
        ("FOURIERFT", {"scaling": 3.0}, {}),
        ("FOURIERFT", {"random_loc_seed": 1}, {}),
        ("VERA", {"projection_prng_key": 1}, {"save_projection": False}),
        ("RANDLORA", {"randlora_alpha": 3}, {}),
        ("OFT", {"use_cayley_neumann": False}, {}),
        ("HRA", {"apply_GS": True}, {}),
        ("LORA", {"init_lora_weights": "pissa"}, {}),
    ],
)
def test_a_setting_that_changes_what_the_weights_mean_is_a_mismatch(tmp_path, method, setting, others):
    from tests.sweeps.adapters import adapted

    safeckpt.save(adapted(method, **setting | others), tmp_path)
    ((key, value),) = setting.items()
    with pytest.raises(safeckpt.MismatchError, match=f"{key}={value!r} in the checkpoint"):
        safeckpt.load_into(adapted(method, **others), tmp_path)


@needs("peft", "0.18", "does not load VeRA projections")
def test_other_settings_may_differ(tmp_path, caplog):
    from tests.sweeps.adapters import adapted

    safeckpt.save(adapted("VERA", projection_prng_key=1, vera_dropout=0.5), tmp_path / "vera/", max_shard_size="1GB")
    safeckpt.load_into(adapted("VERA"), tmp_path / "vera")
    assert not caplog.text
    safeckpt.save(adapted("ADALORA", orth_reg_weight=0.1), tmp_path / "ada/", max_shard_size="1GB")
    safeckpt.load_into(adapted("ADALORA"), tmp_path / "ada")
    assert "orth_reg_weight=0.1 in the checkpoint" in caplog.text

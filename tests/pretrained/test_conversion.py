import pytest
import torch

import safeckpt
from tests.support.compare import assert_same
from tests.support.models import snapshot, tiny
from tests.support.versions import needs


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("name", ["MixtralForCausalLM", "ViTModel", "GPTNeoXForCausalLM", "LlamaForCausalLM"])
@needs("transformers", "5", "renames no keys")
def test_keys_that_transformers_renames_or_fuses(tmp_path, name, device):
    saved = tiny(name)
    saved.save_pretrained(tmp_path, max_shard_size="20KB")
    assert name.startswith("Llama") or set(safeckpt.load(tmp_path)) != set(saved.state_dict())
    with torch.device(device):
        target = tiny(name)
    parameters, random_state = list(target.parameters()), torch.get_rng_state()
    safeckpt.load_into(target, tmp_path)
    assert_same(snapshot(target), snapshot(saved))
    assert_same([buffer.data for buffer in target.buffers()], [buffer.data for buffer in saved.buffers()])
    assert all(new is old for new, old in zip(target.parameters(), parameters, strict=True))
    assert torch.equal(torch.get_rng_state(), random_state)


@pytest.mark.parametrize("name", ["MixtralForCausalLM", "BertForMaskedLM"])
@pytest.mark.parametrize(("layers", "fault"), [(1, "Unexpected"), (3, "Missing")])
def test_a_model_of_another_depth_is_a_mismatch(tmp_path, name, layers, fault):
    tiny(name).save_pretrained(tmp_path)
    target = tiny(name, num_hidden_layers=layers)
    before = snapshot(target)
    with pytest.raises(safeckpt.MismatchError, match=rf"{fault} \w+ the checkpoint: '[\w.]+\.[12]\."):
        safeckpt.load_into(target, tmp_path)
    assert_same(snapshot(target), before)


def test_another_tasks_head_is_ignored_and_a_new_head_is_missing(tmp_path):
    saved = tiny("BertForPreTraining")
    saved.save_pretrained(tmp_path)
    report = safeckpt.load_into(tiny("BertForMaskedLM"), tmp_path)
    assert {name.split(".")[1] for name in report.ignored} == {"pooler", "seq_relationship"}
    safeckpt.convert(tmp_path, tmp_path / "converted")
    assert safeckpt.load_into(tiny("BertForMaskedLM"), tmp_path / "converted") == report
    target = tiny("BertForSequenceClassification")
    with pytest.raises(safeckpt.MismatchError, match=r"Missing from the checkpoint: 'classifier.weight'"):
        safeckpt.load_into(target, tmp_path)
    assert safeckpt.load_into(target, tmp_path, strict=False).missing == ["classifier.weight", "classifier.bias"]
    assert_same(snapshot(target.bert), snapshot(saved.bert))


def test_in_our_own_checkpoints_no_head_is_passed_over(path):
    safeckpt.save(tiny("BertForSequenceClassification"), path)
    with pytest.raises(safeckpt.MismatchError, match=r"Unexpected in the checkpoint: 'classifier.weight'"):
        safeckpt.load_into(tiny("BertModel"), path)

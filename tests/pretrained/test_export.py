import copy
import os

import pytest
import torch
from huggingface_hub import PyTorchModelHubMixin
from torch import nn

import safeckpt
from tests.support.compare import assert_same
from tests.support.files import stock_tensors
from tests.support.models import snapshot, tiny
from tests.support.processes import python, run
from tests.support.versions import needs


@needs("transformers", "5", "ties an untied head again")
def test_from_pretrained_opens_every_value_in_a_process_without_safeckpt(tmp_path):
    own_tie, untied, strided = tiny("GPT2LMHeadModel"), tiny("GPT2LMHeadModel"), tiny("BertForMaskedLM")
    own_tie.transformer.h[1].mlp.c_fc.weight = own_tie.transformer.h[0].mlp.c_fc.weight
    untied.lm_head.weight = nn.Parameter(torch.rand(32, 16))
    strided.cls.predictions.transform.dense.weight.data = torch.rand(16, 16).t()
    undeclared = tiny("LlamaForCausalLM", tie_word_embeddings=False).bfloat16()
    undeclared.lm_head.weight = undeclared.model.embed_tokens.weight
    models = [own_tie, untied, strided, undeclared, tiny("T5ForConditionalGeneration"), tiny("MixtralForCausalLM")]
    for number, model in enumerate(models):
        config, folder = copy.deepcopy(model.config), tmp_path / str(number)
        safeckpt.save(tiny("BertModel"), f"{folder}/")  # which must not win over the shards
        safeckpt.save(nn.DataParallel(model), folder, max_shard_size="4KB")
        torch.save(model.state_dict(), tmp_path / f"{number}.pt")
        assert model.config == config
        assert_same(safeckpt.load(folder), model.state_dict())
    code = """
        import sys
        sys.modules["safeckpt"] = None
        import torch, transformers
        for folder in sys.argv[1:]:
            cls = getattr(transformers, transformers.AutoConfig.from_pretrained(folder).architectures[0])
            found, expected = cls.from_pretrained(folder, dtype="auto").state_dict(), torch.load(folder + ".pt")
            torch.testing.assert_close(found, expected, rtol=0, atol=0)
            print("same")
    """
    assert run(python(code, *(tmp_path / str(n) for n in range(len(models))))).split() == ["same"] * len(models)


@needs("transformers", "5", "does not declare its ties")
def test_only_declared_ties_are_dropped(tmp_path):
    model = tiny("GPT2LMHeadModel")
    model.transformer.h[1].ln_1.weight = model.transformer.h[0].ln_1.weight
    safeckpt.save(model, tmp_path)
    assert set(model.state_dict()) - set(stock_tensors(tmp_path / "model.safetensors")) == {"lm_head.weight"}
    assert sorted(os.listdir(tmp_path)) == ["config.json", "generation_config.json", "model.safetensors"]
    safeckpt.save(model.state_dict(), tmp_path)
    assert set(stock_tensors(tmp_path / "model.safetensors")) == set(model.state_dict())


def test_a_failed_save_leaves_the_old_config(tmp_path, monkeypatch):
    safeckpt.save(tiny("BertModel"), tmp_path)
    before = {path.name: path.read_bytes() for path in tmp_path.iterdir()}
    model = tiny("GPT2LMHeadModel")
    monkeypatch.setattr("safeckpt.core.tensors.transfer.gather", lambda *_, **__: 1 / 0)
    for size in ("1GB", "4KB"):
        with pytest.raises(ZeroDivisionError):
            safeckpt.save(model, tmp_path, max_shard_size=size)
        assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == before


class Published(nn.Module, PyTorchModelHubMixin):
    def __init__(self, width: int = 2):
        super().__init__()
        self.first, self.second = nn.Linear(width, width), nn.Linear(width, width)


def test_hub_mixin(tmp_path, caplog):
    model = Published(width=5)
    model.second.weight = model.first.weight
    safeckpt.save(model, tmp_path, max_shard_size=10)
    assert "cannot read shards" in caplog.text
    assert_same(snapshot(Published.from_pretrained(tmp_path)), snapshot(model))

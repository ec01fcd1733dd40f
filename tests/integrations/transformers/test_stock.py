"""Between runs with safeckpt and runs without."""

import pickle

import pytest
import torch

import safeckpt
from tests.support.compare import assert_same
from tests.support.files import flip
from tests.support.models import tiny
from tests.support.runs import steps_in
from tests.support.trainers import Plain, Rows, assert_resumes, gpt2, lora, trained, trainer, transformers, weights
from tests.support.versions import needs

QUIET = {"data": Rows(noisy=False)}


def mixtral():
    return tiny("MixtralForCausalLM", num_local_experts=4)


def cased_bert():
    return transformers.BertForMaskedLM.from_pretrained("google-bert/bert-base-cased", num_hidden_layers=1)


MODELS = {
    "plain": lambda: Plain(awkward=False),
    "gpt2": gpt2,
    "mixtral": mixtral,
    "lora": lambda: lora(unfreeze=False),
    "named adapter": lambda: lora(unfreeze=False, name="mine"),
}


@pytest.mark.parametrize("kind", MODELS)
def test_a_run_begun_without_safeckpt(tmp_path, kind):
    stock = trained(tmp_path, MODELS[kind], safe=False, **QUIET)
    for step in (8, 12):
        resumed = trained(tmp_path / str(step), MODELS[kind], resume=tmp_path / f"checkpoint-{step}", seed=1, **QUIET)
        assert_same(weights(resumed), weights(stock))


@pytest.mark.parametrize("model", [mixtral, lambda: lora(name="mine")])
def test_models_whose_keys_stock_skips(tmp_path, model):
    assert_resumes(tmp_path, [8], model)


@pytest.mark.hub
@pytest.mark.parametrize("safe", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_bert_with_its_old_names(tmp_path, safe):
    settings = QUIET | {"max_steps": 2, "save_steps": 1, "learning_rate": 1e-3}
    unbroken = trained(tmp_path, cased_bert, safe=safe, **settings)
    resumed = trained(tmp_path / "again", cased_bert, resume=tmp_path / "checkpoint-1", **settings)
    assert_same(weights(resumed), weights(unbroken))


@pytest.mark.parametrize("lost", ["optimizer.pt", "rng_state.pth", "trainer_state.json", None])
def test_a_damaged_stock_checkpoint_is_passed_over_and_the_limit_counts_the_rest(tmp_path, lost):
    stock = trained(tmp_path, gpt2, safe=False, **QUIET)
    optimizer = tmp_path / "checkpoint-18/optimizer.pt"
    (optimizer.parent / lost).unlink() if lost else flip(optimizer, 2000)
    assert safeckpt.latest(tmp_path) == str(tmp_path / "checkpoint-16")
    assert_same(weights(trained(tmp_path, gpt2, resume=True, save_total_limit=2, **QUIET)), weights(stock))
    assert steps_in(tmp_path) == [16, 18]


def test_what_stock_has_lost_is_not_resumed_in_silence(tmp_path):
    trained(tmp_path, lora, safe=False, max_steps=4)
    with pytest.raises(safeckpt.MismatchError, match=r"ln_1.*trained beside the adapter"):
        trained(tmp_path, lora, resume=True)
    (tmp_path / "checkpoint-4/optimizer.pt").unlink()
    with pytest.raises(safeckpt.CorruptCheckpointError, match="lacks the 'optimizer' state"):
        trained(tmp_path, lora, resume=tmp_path / "checkpoint-4")


@pytest.mark.parametrize("only_model", [False, True])
def test_a_stock_trainer_stops_at_our_checkpoint(tmp_path, only_model):
    trained(tmp_path, gpt2, max_steps=4, save_only_model=only_model)
    with pytest.raises(pickle.UnpicklingError):
        trained(tmp_path, gpt2, safe=False, resume=True)
    with pytest.raises(pickle.UnpicklingError):
        torch.load(tmp_path / "checkpoint-4/optimizer.pt", weights_only=False)


@pytest.mark.parametrize("model", [Plain, gpt2, mixtral, lora])
@needs("accelerate", "1.12", "loses the epoch when it skips batches")
def test_the_way_back(tmp_path, model):
    ours = trained(tmp_path, model, **QUIET)
    safeckpt.convert(tmp_path / "checkpoint-8", tmp_path / "back", layout="stock")
    stock = trainer(tmp_path / "stock", model, safe=False, seed=1, save_strategy="no", **QUIET)
    stock.train(str(tmp_path / "back"))
    assert_same(weights(stock), weights(ours))
    assert "optimizer" in safeckpt.load(tmp_path / "back")


def test_the_way_back_refuses(tmp_path):
    trained(tmp_path, max_steps=8)
    with pytest.raises(safeckpt.CheckpointError, match="exists already"):
        safeckpt.convert(tmp_path / "checkpoint-4", tmp_path / "checkpoint-8", layout="stock")
    with pytest.raises(safeckpt.CheckpointError, match="only a checkpoint from"):
        safeckpt.convert(tmp_path / "checkpoint-4/model.safetensors", tmp_path / "new", layout="stock")
    with pytest.raises(ValueError, match="no other option"):
        safeckpt.convert(tmp_path / "checkpoint-4", tmp_path / "new", layout="stock", dtype="float16")
    flip(tmp_path / "checkpoint-4/model.safetensors", -1)
    with pytest.raises(safeckpt.CorruptCheckpointError):
        safeckpt.convert(tmp_path / "checkpoint-4", tmp_path / "new", layout="stock")
    assert not (tmp_path / "new").exists()


def test_a_tied_t5_inside_a_plain_module(tmp_path):
    class Around(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.t5 = tiny("T5ForConditionalGeneration", decoder_start_token_id=0)

        def forward(self, input_ids, labels):
            return {"loss": self.t5(input_ids, labels=labels).loss}

    assert_resumes(tmp_path, [4], Around, max_steps=8)
    loaded = safeckpt.load(tmp_path / "4/checkpoint-8")["model"]
    assert loaded["t5.lm_head.weight"].data_ptr() == loaded["t5.shared.weight"].data_ptr()

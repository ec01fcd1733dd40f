import pytest
import torch

import safeckpt
from tests.support.compare import assert_same
from tests.support.models import tiny
from tests.support.trainers import assert_resumes, gpt2, lora, on, trained, trainer, weights

peft = pytest.importorskip("peft")

PROMPTS = {
    "prompt tuning": lambda: peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
    "p-tuning": lambda: peft.PromptEncoderConfig(task_type="CAUSAL_LM", num_virtual_tokens=2, encoder_hidden_size=4),
    "projected prefix": lambda: peft.PrefixTuningConfig(
        task_type="CAUSAL_LM", num_virtual_tokens=2, prefix_projection=True, encoder_hidden_size=4
    ),
}


def prompted(kind):
    with torch.random.fork_rng():
        torch.manual_seed(7)
        base = gpt2()
    return peft.get_peft_model(base, PROMPTS[kind]())


@pytest.mark.parametrize("kind", PROMPTS)
def test_a_prompt_encoder_resumes(tmp_path, kind):
    assert_resumes(tmp_path, [4], lambda: prompted(kind), max_steps=8)
    assert peft.PeftModel.from_pretrained(gpt2(), tmp_path / "4/checkpoint-8").peft_config["default"].is_prompt_learning


def test_a_stock_checkpoint_that_has_lost_the_encoder_is_refused(tmp_path):
    trained(tmp_path, lambda: prompted("p-tuning"), safe=False, max_steps=4)
    with pytest.raises(safeckpt.MismatchError, match="prompt_encoder"):
        trained(tmp_path, lambda: prompted("p-tuning"), resume=True)


def test_a_base_that_training_changes_is_saved_from_then_on(tmp_path):
    def run(root, resume=None):
        def merge(step):
            if step == 6:
                made.model.merge_adapter()
                for module in made.model.modules():
                    getattr(module, "merged_adapters", []).clear()

        made = trainer(root, lora, callbacks=[on("on_step_end", merge)])
        made.train(resume)
        return weights(made)

    unbroken = run(tmp_path)
    assert not (tmp_path / "checkpoint-4/state/safeckpt_changed.safetensors").exists()
    assert_same(run(tmp_path / "a", tmp_path / "checkpoint-8"), unbroken)
    assert_same(run(tmp_path / "b", tmp_path / "a/checkpoint-12"), unbroken)
    with pytest.raises(safeckpt.CheckpointError, match="would lose"):
        safeckpt.convert(tmp_path / "checkpoint-8", tmp_path / "back", layout="stock")


def test_a_new_head_needs_no_seed(tmp_path):
    def classifier(seed):
        torch.manual_seed(7)
        base = tiny("GPT2ForSequenceClassification")
        base.score.weight.data.normal_(generator=torch.Generator().manual_seed(seed))
        return {"model": peft.get_peft_model(base, peft.LoraConfig(task_type="SEQ_CLS", fan_in_fan_out=True))}

    with safeckpt.Checkpointer(tmp_path, first := classifier(1)) as ckpt:
        ckpt.save(1)
    with safeckpt.Checkpointer(tmp_path, second := classifier(2)) as ckpt:
        ckpt.resume()
    tokens = torch.arange(6)[None]
    assert_same(second["model"].eval()(tokens).logits.detach(), first["model"].eval()(tokens).logits.detach())

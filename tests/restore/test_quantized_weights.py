import pytest
import torch
from torch import nn

import safeckpt
from tests.support.models import tiny

bnb = pytest.importorskip("bitsandbytes")
BATCH = torch.randn(3, 64, generator=torch.Generator().manual_seed(0))

LAYERS = {
    "nf4": lambda size: bnb.nn.Linear4bit(64, size, quant_type="nf4"),
    "fp4, one level": lambda size: bnb.nn.Linear4bit(64, size, bias=False, compress_statistics=False),
    "bf16 storage": lambda size: bnb.nn.Linear4bit(64, size, quant_type="nf4", quant_storage=torch.bfloat16),
    "int8": lambda size: bnb.nn.Linear8bitLt(64, size, has_fp16_weights=False),
}


def network(kind, size=64):
    return nn.Sequential(LAYERS[kind](size), nn.Linear(size, 2))


def used(model):
    model.to("cpu")(BATCH)
    return model


@pytest.mark.parametrize("kind", LAYERS)
@pytest.mark.parametrize("prepare", [lambda model: model, lambda model: model.to("cpu"), used])
@pytest.mark.parametrize("strict", [True, False])
def test_weights_come_back_with_their_scales(path, caplog, kind, prepare, strict):
    safeckpt.save(saved := used(network(kind)), path)
    weight = (target := prepare(network(kind)))[0].weight
    report = safeckpt.load_into(target, path, strict=strict)
    assert report.missing == report.unexpected == [] and target[0].weight is weight
    assert torch.equal(target(BATCH), saved(BATCH)) and torch.equal(target.to("cpu")(BATCH), saved(BATCH))
    assert "safeckpt" not in [record.name for record in caplog.records]


@pytest.mark.parametrize("kind", ["nf4", "int8"])
def test_what_does_not_fit(path, kind):
    safeckpt.save(state := used(network(kind)).state_dict(), path)
    with pytest.raises(
        safeckpt.MismatchError, match=r"'0.weight' has shape \[64, 64\] in the checkpoint and \[32, 64\]"
    ):
        safeckpt.load_into(used(network(kind, 32)), path)
    with pytest.raises(safeckpt.MismatchError, match=r"'0.weight' (has shape|is int8)"):
        safeckpt.load_into(nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 2)), path, strict=False)
    safeckpt.save({key: state[key] for key in ("0.weight", "1.weight")}, path)
    with pytest.raises(safeckpt.MismatchError, match="has no scales"):
        safeckpt.load_into(used(network(kind)), path, strict=False)


def test_packed_values_are_not_taken_for_nan_nor_cast(tmp_path):
    model = used(network("bf16 storage"))
    model[0].weight.data[0] = torch.nan
    with safeckpt.Checkpointer(tmp_path, {"model": model}) as ckpt:
        ckpt.save(1)
    safeckpt.convert(tmp_path / "checkpoint-1", tmp_path / "wide", entry="model", dtype="float32")
    with safeckpt.Checkpointer(tmp_path, {"model": (resumed := network("bf16 storage"))}) as ckpt:
        assert ckpt.resume() == 1
    safeckpt.load_into(converted := network("bf16 storage"), tmp_path / "wide")
    assert torch.equal(resumed(BATCH), model(BATCH)) and torch.equal(converted(BATCH), model(BATCH))


@pytest.mark.parametrize(
    "settings", [{"load_in_4bit": True, "bnb_4bit_quant_storage": "bfloat16"}, {"load_in_8bit": True}]
)
@pytest.mark.parametrize("through", ["plugin", "checkpointer"])
def test_qlora(tmp_path, settings, through):
    accelerate, peft, transformers = map(pytest.importorskip, ("accelerate", "peft", "transformers"))
    from safeckpt.integrations.accelerate import SafeCheckpointPlugin

    tiny("LlamaForCausalLM", hidden_size=64, intermediate_size=64).save_pretrained(tmp_path / "base")
    tokens = torch.arange(8)[None]

    def launch(resume):
        config = transformers.BitsAndBytesConfig(**settings)
        base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base", quantization_config=config)
        model = peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM")).train()
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
        accelerator = accelerate.Accelerator(cpu=True)
        SafeCheckpointPlugin().attach(accelerator)
        model, optimizer = accelerator.prepare(model, optimizer)
        with safeckpt.Checkpointer(tmp_path / "run", {"model": model, "optimizer": optimizer}) as ckpt:
            if resume:
                accelerator.load_state(tmp_path / "state") if through == "plugin" else ckpt.resume()
            for step in range(2 * resume, 4):
                model(tokens, labels=tokens).loss.backward()
                optimizer.step()
                optimizer.zero_grad()
                if step == 1:
                    accelerator.save_state(tmp_path / "state") if through == "plugin" else ckpt.save(2)
        return model(tokens).logits

    assert torch.equal(launch(False), launch(True))
    accelerate.state.AcceleratorState._reset_state(True)

"""`save_pretrained` and PEFT's `merge_and_unload` are the oracles."""

import json
import os
import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file

import safeckpt
from tests.support.compare import assert_same
from tests.support.models import tiny
from tests.support.trainers import gpt2, trained, transformers

pytestmark = pytest.mark.filterwarnings("ignore:.*(single process|known hole|fan_in_fan_out)")
TEMPLATE = "{% for message in messages %}{{ message.content }} b{% endfor %}"


def tokenizer(words="a b c"):
    from tokenizers import Tokenizer, models, pre_tokenizers

    inner = Tokenizer(models.WordLevel({word: n for n, word in enumerate(["[UNK]", *words.split()])}, "[UNK]"))
    inner.pre_tokenizer = pre_tokenizers.Whitespace()
    made = transformers.PreTrainedTokenizerFast(tokenizer_object=inner, unk_token="[UNK]", pad_token="[UNK]")
    made.chat_template = {"default": TEMPLATE, "tools": "c"}
    return made


def tensors_in(folder):
    return dict(sorted(item for path in folder.glob("*.safetensors") for item in load_file(path).items()))


def assert_has_tokenizer(folder):
    opened = transformers.AutoTokenizer.from_pretrained(folder)
    assert opened("c a").input_ids == [3, 1] and opened.chat_template == {"default": TEMPLATE, "tools": "c"}


def lightnings(state, path):
    keys = {f"model._orig_mod.{name}": value for name, value in state.items()} | {"criterion.weight": torch.ones(2)}
    torch.save({"state_dict": keys, "epoch": 1}, path)


@pytest.mark.parametrize("write", [safeckpt.save, lightnings, lambda state, path: dcp.save(state, checkpoint_id=path)])
@pytest.mark.parametrize(
    "family",
    ["GPT2LMHeadModel", "MixtralForCausalLM", "T5ForConditionalGeneration", "BertForMaskedLM", "GPTNeoXForCausalLM"],
)
def test_it_is_what_save_pretrained_writes(tmp_path, family, write):
    (model := tiny(family)).save_pretrained(theirs := tmp_path / "theirs")
    write(model.state_dict(), tmp_path / "source")
    safeckpt.export(tmp_path / "source", ours := tmp_path / "ours", config=theirs)
    safeckpt.export(theirs, again := tmp_path / "again")
    for folder in (ours, again):
        assert_same(tensors_in(folder), tensors_in(theirs))
        assert sorted(os.listdir(folder)) == sorted(os.listdir(theirs))
        assert json.loads((folder / "config.json").read_text()) == json.loads((theirs / "config.json").read_text())


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("T5ForConditionalGeneration", {}),
        ("Ernie4_5_MoeForCausalLM", {"moe_num_experts": 8, "moe_intermediate_size": 8}),
    ],
)
def test_what_from_pretrained_keeps_in_float32_stays_so(tmp_path, family, settings, dtype):
    (model := tiny(family, **settings)).save_pretrained(source := tmp_path / "source")
    type(model).from_pretrained(source, dtype=getattr(torch, dtype)).save_pretrained(tmp_path / "theirs")
    safeckpt.export(source, tmp_path / "ours", dtype=dtype)
    assert_same(tensors_in(tmp_path / "ours"), tensors_in(tmp_path / "theirs"))


def test_a_buffer_that_the_model_computes_is_left_out(tmp_path):
    (model := tiny("BertForMaskedLM")).save_pretrained(theirs := tmp_path / "theirs")
    buffers = dict(model.named_buffers())
    assert buffers.keys() - model.state_dict().keys()
    safeckpt.save(model.state_dict() | buffers, tmp_path / "source")
    safeckpt.export(tmp_path / "source", tmp_path / "ours", config=theirs)
    assert_same(tensors_in(tmp_path / "ours"), tensors_in(theirs))


def test_what_save_pretrained_leaves_out_is_left_out(tmp_path):
    sizes = {"d_model": 16, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8, "encoder_layers": 1, "decoder_layers": 1}
    model = transformers.MarianMTModel(transformers.MarianConfig(vocab_size=32, pad_token_id=0, **sizes))
    model.save_pretrained(tmp_path / "theirs")
    safeckpt.save(model, tmp_path / "source")
    safeckpt.export(tmp_path / "source", tmp_path / "ours", config=tmp_path / "theirs")
    assert_same(ours := tensors_in(tmp_path / "ours"), tensors_in(tmp_path / "theirs"))
    assert "model.encoder.embed_positions.weight" in model.state_dict().keys() - ours.keys()


@pytest.mark.parametrize("safe", [True, False])
def test_a_trainers_checkpoint(tmp_path, cli, safe):
    made = trained(tmp_path, gpt2, safe=safe, max_steps=4, processing_class=tokenizer())
    source = tmp_path / "checkpoint-4"
    out = tmp_path / "out"
    assert cli("export", source, out, "--dtype", "bfloat16", "--max-shard-size", "5KB").status == 0
    model, report = transformers.AutoModelForCausalLM.from_pretrained(out, dtype="auto", output_loading_info=True)
    assert_same(model.state_dict(), made.model.bfloat16().state_dict())
    assert not any(report.values()) and len(list(out.glob("*.safetensors"))) > 1
    assert not [name for name in os.listdir(out) if any(word in name for word in ("train", "optim", "rng", "safeckpt"))]
    safeckpt.convert(source, f"{tmp_path}/converted/")
    for folder in (out, tmp_path / "converted"):
        assert_has_tokenizer(folder)
    assert "--overwrite" in cli("export", source, out).err
    with pytest.raises(safeckpt.CheckpointError, match="source"):
        safeckpt.export(source, source)


def test_what_the_source_lacks_comes_from_config(tmp_path, caplog):
    (model := gpt2()).config.save_pretrained(other := tmp_path / "other")
    dcp.save({"model": model.state_dict()}, checkpoint_id=(source := tmp_path / "source"))
    (source / "config.json").write_text('{"learning_rate": 0.1}')
    with pytest.raises(safeckpt.CheckpointError, match=r"no config\.json.*--config"):
        safeckpt.export(source, tmp_path / "out")
    assert not (tmp_path / "out").exists()
    safeckpt.export(source, tmp_path / "out", config=other / "config.json")
    assert "no tokenizer" in caplog.text and (tmp_path / "out/generation_config.json").exists()
    assert json.loads((tmp_path / "out/config.json").read_text())["architectures"] == ["GPT2LMHeadModel"]
    tokenizer("x y z").save_pretrained(other)
    tokenizer().save_pretrained(source / "huggingface")
    safeckpt.export(source, tmp_path / "out", config=other)
    assert_has_tokenizer(tmp_path / "out")


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: tiny("GPT2LMHeadModel", num_hidden_layers=1), "Missing: 'transformer.h.1"),
        (lambda: tiny("GPT2LMHeadModel", vocab_size=33), r"has the shape \[33, 16\]"),
        (lambda: tiny("GPT2ForSequenceClassification"), "Unexpected: 'score.weight'"),
        (lambda: tiny("GPT2LMHeadModel", tie_word_embeddings=False), "tie_word_embeddings"),
        (lambda: torch.nn.ModuleDict({"net": gpt2(), "ema": gpt2()}), "Choose one"),
    ],
)
def test_weights_of_another_model(tmp_path, path, make, words):
    gpt2().save_pretrained(tmp_path / "config")
    safeckpt.save(make(), path)
    with pytest.raises(safeckpt.MismatchError, match=words):
        safeckpt.export(path, tmp_path / "out", config=tmp_path / "config")
    assert not (tmp_path / "out").exists()


def test_a_model_with_code_of_its_own(tmp_path, caplog):
    (source := tmp_path / "source").mkdir()
    parts = {"text_config": {"model_type": "inner", "dtype": "float32"}}
    config = {"model_type": "own", "auto_map": {"AutoModel": "own.Model"}, "torch_dtype": "float32"} | parts
    for name, text in {"config.json": json.dumps(config), "own.py": "1 / 0", "preprocessor_config.json": "{}"}.items():
        (source / name).write_text(text)
    torch.save({"module.w": torch.ones(2)}, source / "pytorch_model.bin")
    safeckpt.export(source, out := tmp_path / "out", dtype=torch.float16)
    assert sorted(os.listdir(out)) == ["config.json", "model.safetensors", "own.py", "preprocessor_config.json"]
    assert list(tensors_in(out)) == ["w"] and "float32" not in (out / "config.json").read_text()
    assert "not checked" in caplog.text


def with_adapter(tmp_path, family="LlamaForCausalLM", grow=False, **settings):
    peft = pytest.importorskip("peft")
    tiny("LlamaForCausalLM").save_pretrained(base := tmp_path / "base")
    tokenizer().save_pretrained(base)
    labels = {"num_labels": 5} if "Sequence" in family else {}
    model = getattr(transformers, family).from_pretrained(base, **labels)
    model.resize_token_embeddings(35, mean_resizing=False) if grow else None
    task = "SEQ_CLS" if labels else "CAUSAL_LM"
    model = peft.get_peft_model(
        model, peft.LoraConfig(task_type=task, target_modules=["q_proj", "up_proj"], **settings)
    )
    for parameter in filter(lambda each: each.requires_grad, model.parameters()):
        parameter.data += torch.randn_like(parameter) / 10
    model.save_pretrained(tmp_path / "adapter")
    return model


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"use_dora": True, "use_rslora": True, "rank_pattern": {"q_proj": 2}},
        {"modules_to_save": ["lm_head"]},
        {"family": "LlamaForSequenceClassification"},
        {"grow": True},
    ],
    ids=str,
)
def test_an_adapter_is_merged_as_by_peft(tmp_path, settings):
    with_adapter(tmp_path, **settings).merge_and_unload().save_pretrained(tmp_path / "theirs")
    safeckpt.export(tmp_path / "adapter", out := tmp_path / "out", merge_adapter=True)
    assert_same(tensors_in(out), tensors_in(tmp_path / "theirs"))
    assert_has_tokenizer(out)
    ours, theirs = (transformers.AutoConfig.from_pretrained(each) for each in (out, tmp_path / "theirs"))
    assert all(getattr(ours, key) == getattr(theirs, key) for key in ("architectures", "vocab_size", "num_labels"))
    assert not list(out.glob("adapter*")) and getattr(transformers, ours.architectures[0]).from_pretrained(out)


@pytest.mark.parametrize("with_base", [True, False])
def test_an_adapter_under_its_live_keys(tmp_path, with_base):
    model = with_adapter(tmp_path, use_dora=True, modules_to_save=["lm_head"])
    state = {name: each.detach() for name, each in model.named_parameters() if with_base or each.requires_grad}
    dcp.save({"model": state}, checkpoint_id=(source := tmp_path / "source"))
    with pytest.raises(safeckpt.CheckpointError, match=r"no adapter_config\.json"):
        safeckpt.export(source, tmp_path / "out")
    safeckpt.export(source, tmp_path / "out", config=tmp_path / "adapter")
    assert_same(tensors_in(tmp_path / "out"), tensors_in(tmp_path / "adapter"))
    assert sorted(os.listdir(tmp_path / "out")) == ["adapter_config.json", "adapter_model.safetensors"]
    safeckpt.export(source, tmp_path / "merged", config=tmp_path / "adapter", merge_adapter=True)
    assert_same(tensors_in(tmp_path / "merged"), dict(sorted(model.merge_and_unload().state_dict().items())))


def test_a_base_that_has_moved(tmp_path, cli):
    with_adapter(tmp_path)
    shutil.move(tmp_path / "base", moved := tmp_path / "moved")
    assert "--base" in cli("export", tmp_path / "adapter", tmp_path / "out", "--merge-adapter").err
    assert cli("export", tmp_path / "adapter", tmp_path / "out", "--merge-adapter", "--base", moved).status == 0
    assert "no adapter" in cli("export", moved, tmp_path / "other", "--merge-adapter").err


@pytest.mark.hub
def test_from_the_hub(tmp_path):
    safeckpt.export("hf://distilbert/distilgpt2", tmp_path, dtype="float16")
    model, words = (
        cls.from_pretrained(tmp_path) for cls in (transformers.AutoModelForCausalLM, transformers.AutoTokenizer)
    )
    tokens = model.float().generate(**words("One, two, three,", return_tensors="pt"), max_new_tokens=1)
    assert words.decode(tokens[0]).endswith("four") and not any(".attn.bias" in key for key in tensors_in(tmp_path))


@pytest.mark.parametrize("settings", [{}, {"bias": "all"}, {"modules_to_save": ["norm"]}], ids=str)
def test_an_adapter_of_another_name_and_what_was_trained_beside_it(tmp_path, settings):
    peft = pytest.importorskip("peft")
    tiny("LlamaForCausalLM", attention_bias=True).save_pretrained(tmp_path / "base")
    base = transformers.LlamaForCausalLM.from_pretrained(tmp_path / "base")
    model = peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", **settings), "mine")
    model.lm_head.requires_grad_(bool(settings))
    state = {
        name: each.data.add_(torch.rand_like(each)) for name, each in model.named_parameters() if each.requires_grad
    }
    dcp.save({"model": state}, checkpoint_id=tmp_path / "source")
    model.peft_config["mine"].save_pretrained(tmp_path / "source/mine")
    safeckpt.export(tmp_path / "source", tmp_path / "adapter")
    safeckpt.export(tmp_path / "source", tmp_path / "merged", merge_adapter=True)
    expected = model.merge_and_unload().state_dict()
    opened = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter").merge_and_unload()
    for found in (opened, transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged")):
        assert_same(dict(sorted(found.state_dict().items())), dict(sorted(expected.items())))


def test_a_new_head_for_images_is_merged(tmp_path):
    peft = pytest.importorskip("peft")
    tiny("ViTForImageClassification", image_size=8, patch_size=4).save_pretrained(tmp_path / "base")
    options = {"num_labels": 5, "ignore_mismatched_sizes": True}
    base = transformers.ViTForImageClassification.from_pretrained(tmp_path / "base", **options)
    settings = peft.LoraConfig(target_modules="all-linear", modules_to_save=["classifier"], init_lora_weights=False)
    (model := peft.get_peft_model(base, settings)).save_pretrained(tmp_path / "adapter")
    safeckpt.export(tmp_path / "adapter", tmp_path / "out", merge_adapter=True)
    assert_same(type(base).from_pretrained(tmp_path / "out").state_dict(), model.merge_and_unload().state_dict())


@pytest.mark.parametrize("family", ["T5ForConditionalGeneration", "MarianMTModel"])
def test_what_transformers_keeps_wide_or_leaves_out(tmp_path, path, family):
    sizes = {"decoder_layers": 1, "decoder_attention_heads": 2, "pad_token_id": 0, "decoder_start_token_id": 0}
    (model := tiny(family, **sizes if "Marian" in family else {})).save_pretrained(tmp_path / "wide")
    type(model).from_pretrained(tmp_path / "wide", dtype=torch.float16).save_pretrained(tmp_path / "theirs")
    safeckpt.save(model, path)
    safeckpt.export(path, tmp_path / "ours", config=tmp_path / "wide", dtype="float16")
    assert_same(tensors_in(tmp_path / "ours"), tensors_in(tmp_path / "theirs"))

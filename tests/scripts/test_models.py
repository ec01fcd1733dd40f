"""Folders that diffusers and sentence-transformers must open."""

import os

import pytest
import torch

import safeckpt
from tests.support.compare import assert_same

pytestmark = [pytest.mark.scripts, pytest.mark.filterwarnings("ignore")]


def unet():
    import diffusers

    blocks = {"down_block_types": ("DownBlock2D",), "up_block_types": ("UpBlock2D",), "block_out_channels": (8,)}
    return diffusers.UNet2DModel(8, layers_per_block=1, norm_num_groups=2, **blocks)


def assert_opens(folder, model):
    assert_same(dict(type(model).from_pretrained(folder).state_dict()), dict(model.state_dict()))
    assert_same(dict(safeckpt.load(folder)), dict(model.state_dict()))


@pytest.mark.parametrize("after", [None, "5KB"])
@pytest.mark.parametrize("before", [{}, {"max_shard_size": "5KB"}, {"safe_serialization": False}])
@pytest.mark.parametrize("bare", [False, True])
def test_diffusers_opens_the_new_weights(tmp_path, before, after, bare):
    unet().save_pretrained(tmp_path, **before)
    for size in (after, after, None):
        model = unet()
        safeckpt.save(model.state_dict() if bare else model, tmp_path, max_shard_size=size)
        assert_opens(tmp_path, model)
    assert [name for name in os.listdir(tmp_path) if "safetensors" in name] == ["diffusion_pytorch_model.safetensors"]


def test_what_else_a_diffusers_folder_may_hold(tmp_path, caplog):
    from tests.support.models import tiny

    safeckpt.save(unet().state_dict(), tmp_path)  # as 0.1.0 saved a model
    unet().save_pretrained(tmp_path, variant="fp16")
    safeckpt.save(model := unet(), tmp_path)
    assert_opens(tmp_path, model)
    assert "old weights in 'diffusion_pytorch_model.fp16.safetensors'" in caplog.text
    with pytest.raises(safeckpt.CheckpointError, match="it holds diffusion_pytorch_model"):
        safeckpt.save(tiny("GPT2LMHeadModel"), tmp_path)
    (tmp_path / "model_index.json").write_text("{}")
    with pytest.raises(safeckpt.CheckpointError, match="subfolder"):
        safeckpt.save(model, tmp_path)


def test_a_diffusers_model_in_a_run(tmp_path):
    import accelerate

    from safeckpt.integrations.accelerate import SafeCheckpointPlugin

    with safeckpt.Checkpointer(tmp_path / "run", {"model": (model := unet())}) as checkpointer:
        checkpointer.save(1)
    safeckpt.convert(tmp_path / "run/checkpoint-1", tmp_path / "shards", max_shard_size="5KB")
    assert_opens(tmp_path / "shards", model)
    assert_same(type(model).from_pretrained(tmp_path / "run/checkpoint-1").state_dict(), model.state_dict())
    SafeCheckpointPlugin().attach(accelerator := accelerate.Accelerator(cpu=True))
    accelerator.save_model(accelerator.prepare(model), tmp_path / "model")
    accelerator.save_state(tmp_path / "state")
    assert all((tmp_path / name / "model.safetensors").exists() for name in ("model", "state"))  # as without it


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    from tests.support.texts import save_tiny

    return save_tiny(tmp_path_factory.mktemp("bert"), "BertModel")


def embedder(encoder, kind="dense", seed=0):
    import peft
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    torch.manual_seed(seed)
    first = modules.Transformer(encoder)
    width = first.get_embedding_dimension()
    parts = [first, modules.Pooling(width), modules.Dense(width, 4), modules.Normalize()]
    if kind == "static":
        parts = [modules.StaticEmbedding(first.tokenizer, embedding_dim=width), parts[2]]
    model = SentenceTransformer(modules=parts, device="cpu")
    if kind == "adapter":
        model.add_adapter(peft.LoraConfig(target_modules=["query"], init_lora_weights=False))
    for parameter in (parameter for parameter in model.parameters() if parameter.requires_grad):
        parameter.data.normal_()
    return model


def assert_embeds_alike(folder, model):
    texts = ["w1 w2", "w3"]
    assert_same(type(model)(str(folder), device="cpu").encode(texts), model.encode(texts))


@pytest.mark.parametrize("kind", ["dense", "static", "adapter"])
def test_sentence_transformers_opens_a_folder(tmp_path, encoder, kind):
    embedder(encoder, kind, seed=1).save(str(tmp_path / "old"))
    for name in ("old", "new"):
        safeckpt.save(model := embedder(encoder, kind), f"{tmp_path / name}/")
        assert model.training == embedder(encoder, kind).training
        assert_embeds_alike(tmp_path / name, model)
    safeckpt.convert(tmp_path / "new", f"{tmp_path}/copy/")
    assert_embeds_alike(tmp_path / "copy", model)
    safeckpt.load_into(fresh := embedder(encoder, kind, seed=2), tmp_path / "new")
    assert_same(fresh.state_dict(), model.state_dict())


@pytest.mark.parametrize("kind", ["dense", "adapter"])
def test_its_trainer(tmp_path, encoder, kind):
    import datasets
    import sentence_transformers as library
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

    from tests.support.texts import rows
    from tests.support.trainers import arguments, pickles_in

    def trained(root, seed=0, resume=None):
        model, data = embedder(encoder, kind, seed), datasets.Dataset.from_list(rows(16, "anchor", "positive"))
        settings = {"eval_strategy": "steps", "eval_steps": 4, "load_best_model_at_end": root.name == "best"}
        args = arguments(root, library.SentenceTransformerTrainingArguments, max_steps=8, **settings)
        trainer = library.SentenceTransformerTrainer(model, args, data, data, MultipleNegativesRankingLoss(model))
        trainer.train(resume_from_checkpoint=resume)
        return trainer

    trained(tmp_path / "stock")
    with safeckpt.install(strict=True):
        (trainer := trained(tmp_path / "ours")).save_model(str(tmp_path / "final"))
        resumed = trained(tmp_path / "resumed", 1, str(tmp_path / "ours/checkpoint-4"))
        assert trained(tmp_path / "moved", 1, str(tmp_path / "stock/checkpoint-4")).state.global_step == 8
        best = trained(tmp_path / "best")
    assert_same(resumed.model.state_dict(), trainer.model.state_dict())
    assert_embeds_alike(best.state.best_model_checkpoint, best.model)
    for source in ("ours", "stock"):
        safeckpt.convert(tmp_path / source / "checkpoint-8", f"{tmp_path}/from-{source}/")
    for folder in ("ours/checkpoint-8", "final", "from-ours", "from-stock"):
        assert_embeds_alike(tmp_path / folder, trainer.model)
        assert not pickles_in(tmp_path / folder)
    assert (tmp_path / "final/README.md").exists()
    weights = [path for path in (tmp_path / "ours/checkpoint-8").rglob("*.safetensors") if path.parent.name != "state"]
    size = sum(each.numel() for path in weights for each in safeckpt.load(path).values())
    assert size < 1.2 * sum(each.numel() for each in trainer.model.state_dict().values())

import sys

import pytest
import torch

import safeckpt
from tests.support.compare import assert_same
from tests.support.processes import ROOT, python, run

COMMIT = "a" * 40


@pytest.fixture
def cached(tmp_path):
    """A Hub cache with a sharded repository in it, whose files are links to blobs."""
    repository = tmp_path / "cache" / "models--owner--name"
    snapshot = repository / "snapshots" / COMMIT
    safeckpt.save({"a": torch.ones(2), "b": torch.zeros(2)}, snapshot, max_shard_size=8)
    safeckpt.save({"c": torch.ones(1)}, f"{snapshot}/part/")
    (repository / "blobs").mkdir()
    for number, file in enumerate([file for file in snapshot.rglob("*") if file.is_file()]):
        file.symlink_to(file.rename(repository / "blobs" / str(number)))
    (repository / "refs" / "refs" / "pr").mkdir(parents=True)
    for ref in ("main", "refs/pr/1"):
        (repository / "refs" / ref).write_text(COMMIT)
    return repository


def test_a_cache_full_of_links_as_the_path(cached):
    for place in (
        cached,
        cached / "snapshots" / COMMIT,
        cached / "snapshots" / COMMIT / "model.safetensors.index.json",
    ):
        assert list(safeckpt.load(place)) == ["a", "b"]


def test_every_form_of_url_from_the_cache_while_offline(cached):
    ends = ["", "@main", f"@{COMMIT}/model.safetensors.index.json", "@refs/pr/1/part", "/part/model.safetensors"]
    code = "import sys, safeckpt; print(*(''.join(safeckpt.inspect(url).tensors) for url in sys.argv[1:]))"
    urls = [f"hf://owner/name{end}" for end in ends]
    assert run(python(code, *urls), HF_HUB_CACHE=str(cached.parent), HF_HUB_OFFLINE="1").split() == [
        *["ab"] * 3,
        "c",
        "c",
    ]


@pytest.mark.parametrize("url", ["hf://gpt2", "hf://", "hf://owner/name/../x"])
def test_a_malformed_url(url):
    with pytest.raises(ValueError, match=r"hf://owner/name\[@revision\]"):
        safeckpt.load(url)


@pytest.mark.hub
def test_a_file_by_name_and_one_that_is_not_there():
    url = "hf://timm/resnet18.a1_in1k"
    assert safeckpt.load(f"{url}@main/model.safetensors", keys="fc.bias")["fc.bias"].shape == (1000,)
    with pytest.raises(FileNotFoundError, match=r"absent.safetensors"):
        safeckpt.load(f"{url}/absent.safetensors")


@pytest.mark.hub
@pytest.mark.parametrize(
    ("name", "class_name", "device"),
    [
        pytest.param("openai-community/gpt2", "GPT2LMHeadModel", "cpu", marks=pytest.mark.slow),
        ("google-bert/bert-base-uncased", "BertForMaskedLM", "cpu"),
        ("google-bert/bert-base-uncased", "BertModel", "meta"),
        ("google-t5/t5-small", "T5ForConditionalGeneration", "meta"),
    ],
)
def test_real_models_give_the_outputs_of_from_pretrained(name, class_name, device):
    cls = getattr(pytest.importorskip("transformers"), class_name)
    reference = cls.from_pretrained(name)
    with torch.device(device):
        model = cls(cls.config_class.from_pretrained(name)).eval()
    report = safeckpt.load_into(model, f"hf://{name}")
    assert report.missing == report.unexpected == []
    tokens = torch.randint(1000, (2, 9))
    inputs = {"input_ids": tokens} | ({"decoder_input_ids": tokens} if "t5" in name else {})
    with torch.no_grad():
        assert_same(model(**inputs)[0], reference(**inputs)[0])


@pytest.mark.hub
@pytest.mark.slow
def test_resnet_gives_the_outputs_of_timm():
    vision = f"{sys.prefix}/vision"
    if not (ROOT / vision).is_dir():
        pytest.skip("needs requirements/vision.txt")
    code = """
        import sys, torch, safeckpt
        # torchvision expects these from its compiled part, which a ResNet does not need.
        for operator in ("nms", "qnms") if torch.version.cuda is None else ():
            torch.library.define(f"torchvision::{operator}", "(Tensor boxes, Tensor scores, float limit) -> Tensor")
        import timm
        reference, model = (timm.create_model("resnet18.a1_in1k", pretrained=flag).eval() for flag in (True, False))
        safeckpt.load_into(model, "hf://timm/resnet18.a1_in1k")
        images = torch.rand(2, 3, 64, 64)
        print(torch.equal(model(images), reference(images)))
    """
    assert run(python(code), PYTHONPATH=vision).split() == ["True"]

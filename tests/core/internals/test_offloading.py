import pytest
import torch
from torch import nn

import safeckpt
from tests.support.compare import assert_same
from tests.support.models import Tied, snapshot, tiny, tokens
from tests.support.versions import needs

accelerate = pytest.importorskip("accelerate")
BATCH, CPU = tokens()[0], torch.device("cpu")

WAYS = {
    "a layer on disk": lambda model, folder: accelerate.dispatch_model(
        model, {"embed": "cpu", "body": "disk", "head": "cpu"}, offload_dir=folder, offload_buffers=True
    ),
    "half a tie on disk": lambda model, folder: accelerate.dispatch_model(
        model, {"embed": "cpu", "body": "cpu", "head": "disk"}, offload_dir=folder
    ),
    "disk": lambda model, folder: accelerate.disk_offload(model, folder, CPU),
    "host": lambda model, _: accelerate.cpu_offload(model, CPU),
    "whole blocks": lambda model, _: accelerate.cpu_offload(model, CPU, preload_module_classes=["Sequential"]),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_offloaded_model_loads_and_saves(tmp_path, path, caplog, way, dtype):
    saved = Tied().to(dtype)
    saved(BATCH)
    safeckpt.save(saved.eval(), path)
    target = WAYS[way](Tied().to(dtype).eval(), str(tmp_path / "offload"))
    target(BATCH)
    offloaded = [name for name, each in target.named_parameters() if each.is_meta]
    safeckpt.load_into(target, path)
    for _ in range(2):
        assert torch.equal(target(BATCH), saved(BATCH))
    assert offloaded and offloaded == [name for name, each in target.named_parameters() if each.is_meta]
    safeckpt.save(target, path)
    assert_same(dict(safeckpt.load(path)), snapshot(saved))
    with safeckpt.Checkpointer(tmp_path / "run", {"model": target}) as ckpt:
        ckpt.save(1)
    with safeckpt.Checkpointer(
        tmp_path / "run", {"model": (other := WAYS[way](Tied().to(dtype).eval(), str(tmp_path / "other")))}
    ) as ckpt:
        ckpt.resume()
    assert torch.equal(other(BATCH), saved(BATCH))
    assert "safeckpt" not in [record.name for record in caplog.records]


def test_a_misfit_changes_nothing(tmp_path, path):
    safeckpt.save(nn.ModuleDict({"body": Tied().body}), path)
    target = WAYS["disk"](Tied().eval(), str(tmp_path / "offload"))
    before = target(BATCH)
    with pytest.raises(safeckpt.MismatchError, match="nothing was changed"):
        safeckpt.load_into(target, path)
    assert torch.equal(target(BATCH), before)


@pytest.mark.parametrize("has_folder", [True, False])
@needs("transformers", "5", "cannot run a tied head from a disk")
def test_the_files_that_from_pretrained_offloads_to_stay_as_they_are(tmp_path, has_folder):
    old, new = (tiny("LlamaForCausalLM", tie_word_embeddings=True) for _ in range(2))
    old.save_pretrained(tmp_path / "old")
    new.save_pretrained(tmp_path / "new")
    before = (tmp_path / "old/model.safetensors").read_bytes()
    places = dict.fromkeys(["model.layers.0", "model.norm", "model.rotary_emb"], "cpu")
    places |= dict.fromkeys(["model.layers.1", "model.embed_tokens", "lm_head"], "disk")
    folder = str(tmp_path / "offload") if has_folder else None
    model = type(old).from_pretrained(tmp_path / "old", device_map=places, offload_folder=folder)
    safeckpt.load_into(model, tmp_path / "new")
    safeckpt.save(model, f"{tmp_path}/copy/")
    for each in (model, type(old).from_pretrained(tmp_path / "copy")):
        assert torch.equal(each(BATCH[None]).logits, new(BATCH[None]).logits)
    assert (tmp_path / "old/model.safetensors").read_bytes() == before

import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import safeckpt
from tests.support.processes import ROOT, python, run


def with_a_loss(cls=torch.optim.AdamW):
    model, loss = nn.Linear(2, 2), nn.Linear(2, 1)
    return {"model": model, "optimizer": cls([*model.parameters(), *loss.parameters()])}, loss


def lookahead(parameters):
    return pytest.importorskip("pytorch_optimizer").Lookahead(torch.optim.AdamW(parameters))


@pytest.mark.parametrize("cls", [torch.optim.AdamW, lookahead])
def test_what_an_optimizer_trains_outside_the_model_is_saved(tmp_path, path, cls):
    saved, loss = with_a_loss(cls)
    safeckpt.save(saved, path)
    with safeckpt.Checkpointer(tmp_path / "run", saved) as ckpt:
        ckpt.save(1)
    (first, from_file), (second, from_run) = with_a_loss(cls), with_a_loss(cls)
    safeckpt.load_into(first, path)
    with safeckpt.Checkpointer(tmp_path / "run", second) as ckpt:
        ckpt.resume()
    assert torch.equal(from_file.weight, loss.weight) and torch.equal(from_run.weight, loss.weight)
    assert list(safeckpt.load(path)["optimizer"]) == list(saved["optimizer"].state_dict())
    safeckpt.convert(path, tmp_path / "copy")
    safeckpt.load_into((third := with_a_loss(cls))[0], tmp_path / "copy")
    assert torch.equal(third[1].weight, loss.weight)


class Holder:
    def __init__(self, module):
        self.module = module

    def state_dict(self):
        return self.module.state_dict()

    def load_state_dict(self, state):
        self.module.load_state_dict(state)


@pytest.mark.parametrize("hold", [lambda loss: loss, Holder, nn.Module.state_dict, lambda loss: [*loss.parameters()]])
def test_what_the_state_holds_anyway_is_not_saved_twice(tmp_path, hold):
    state, loss = with_a_loss()
    with safeckpt.Checkpointer(tmp_path, state | {"loss": hold(loss)}) as ckpt:
        ckpt.save(1)
    assert b"unnamed" not in (tmp_path / "checkpoint-1/state/optimizer.safetensors").read_bytes()


def test_an_optimizer_that_is_saved_by_itself_holds_no_weights(path):
    safeckpt.save({"optimizer": with_a_loss()[0]["optimizer"], "step": 1}, path)
    assert b"unnamed" not in path.read_bytes()


@pytest.mark.parametrize(("was", "now"), [("trainable", "frozen"), ("frozen", "trainable")])
def test_a_layer_that_is_frozen_in_another_way_is_named(tmp_path, caplog, was, now):
    def build(flag):
        model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2).requires_grad_(flag == "trainable"))
        return {"model": model, "optimizer": torch.optim.SGD(model.parameters())}

    with safeckpt.Checkpointer(tmp_path, build(was)) as ckpt:
        ckpt.save(4)
    for flag, expected in ((was, ""), (now, f"is {now} now: 'model.1.weight', 'model.1.bias'")):
        with safeckpt.Checkpointer(tmp_path, build(flag)) as ckpt:
            ckpt.resume()
        assert expected in caplog.text and bool(caplog.text) == bool(expected)


@pytest.mark.hub
@pytest.mark.slow
def test_the_classifier_of_a_sentence_transformers_loss(tmp_path):
    if not (embeddings := Path(sys.prefix, "embeddings")).is_dir():
        pytest.skip("needs requirements/embeddings.txt")
    code = """
        import sys, datasets, torch, sentence_transformers as st
        from sentence_transformers.sentence_transformer.losses import SoftmaxLoss
        from safeckpt.integrations.transformers import SafeCheckpointCallback

        def trained(name, seed, resume=None):
            model = st.SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
            torch.manual_seed(seed)
            loss = SoftmaxLoss(model, 384, 2)
            rows = {"a": list("abcdefgh"), "b": list("stuvwxyz"), "label": [0, 1] * 4}
            settings = {"max_steps": 4, "save_steps": 2, "per_device_train_batch_size": 2, "report_to": []}
            arguments = st.SentenceTransformerTrainingArguments(f"{sys.argv[1]}/{name}", use_cpu=True, **settings)
            st.SentenceTransformerTrainer(
                model, arguments, datasets.Dataset.from_dict(rows), loss=loss, callbacks=[SafeCheckpointCallback()]
            ).train(resume)
            return [*loss.classifier.parameters(), *model.parameters()]

        unbroken = trained("a", 0)
        print(all(map(torch.equal, trained("b", 1, f"{sys.argv[1]}/a/checkpoint-2"), unbroken)))
    """
    assert run(python(code, tmp_path), PYTHONPATH=f"{ROOT}:{embeddings}").split()[-1] == "True"

import pytest
import torch
from torch import nn

import safeckpt
from tests.support.gpus import GIB, by_code, data_parallel, with_gpus_of
from tests.support.models import tiny
from tests.support.versions import needs


def bert(task, **settings):
    transformers = pytest.importorskip("transformers")
    return getattr(transformers, task)(transformers.BertConfig(**settings))


def tokens(count, length=512):
    return {"input_ids": torch.ones(count, length, dtype=torch.long), "labels": torch.ones(count, length).long()}


def test_a_masked_language_model_under_data_parallel(monkeypatch):
    with_gpus_of(monkeypatch, 16 * GIB)
    model = bert("BertForMaskedLM", vocab_size=40_000, hidden_size=12, num_hidden_layers=1, intermediate_size=8)
    (finding,) = safeckpt.diagnose(data_parallel(model, 8), tokens(64))
    assert finding.code == "data-parallel-gather" and finding.numbers["gathered_outputs"] == 64 * 512 * 40_000 * 4
    assert "GPU 0: 64 x 512 x 40,000 float32 logits, an estimated 4.88 GiB" in finding.cause
    assert "torchrun --nproc-per-node 8" in finding.fix
    assert safeckpt.diagnose(model, tokens(8)) == []


@needs("transformers", "5", "cannot run BERT on the meta device")
def test_a_token_classifier_on_four_small_gpus(monkeypatch):
    with_gpus_of(monkeypatch, 11 * GIB)
    with torch.device("meta"):
        model = bert("BertForTokenClassification", attn_implementation="eager")
    optimizer = torch.optim.AdamW(model.parameters())
    (finding,) = safeckpt.diagnose(data_parallel(model, 4), tokens(64), optimizer)
    numbers, weights = finding.numbers, sum(parameter.nbytes for parameter in model.parameters())
    assert finding.code == "memory-budget" and "do not pool" in finding.cause and "estimated" in finding.cause
    assert (numbers["gradients"], numbers["optimizer"], numbers["batch_size"]) == (weights, 2 * weights, 16)
    assert numbers["gathered_outputs"] < 1 << 20 and numbers["activations"] > 10 * GIB
    fits = numbers["batch_size_that_fits"]
    assert f"about {fits} per device" in finding.fix
    assert safeckpt.diagnose(data_parallel(model, 4), tokens(4 * fits), optimizer) == []
    assert safeckpt.diagnose(data_parallel(model, 4), tokens(4 * fits + 4), optimizer) != []


def test_from_pretrained_leaves_dropout_off(tmp_path):
    from_config = bert("BertModel", hidden_size=48, num_hidden_layers=2, intermediate_size=96)
    from_config.save_pretrained(tmp_path)
    loaded, batch = type(from_config).from_pretrained(tmp_path), {"input_ids": tokens(1)["input_ids"]}
    (finding,) = safeckpt.diagnose(loaded, batch)
    assert finding.code == "eval-mode-dropout" and "'embeddings.dropout'" in finding.cause
    assert len(finding.numbers["modules"]) >= 7 and "model.train()" in finding.fix
    assert finding.numbers["activations_in_training"] > 2 * finding.numbers["activations"]
    assert not any(module.training for module in loaded.modules())
    assert [finding.code for finding in safeckpt.diagnose(loaded)] == ["eval-mode-dropout"]
    assert safeckpt.diagnose(from_config, batch) == safeckpt.diagnose(loaded.train(), batch) == []


def test_healthy_set_ups_get_nothing():
    frozen = nn.Sequential(nn.Linear(4, 4), nn.Dropout()).requires_grad_(False).eval()
    convolution = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4)).to(memory_format=torch.channels_last)
    for model, batch in (
        (nn.Sequential(frozen, nn.Dropout(), nn.Linear(4, 1)), (torch.rand(9, 4), torch.rand(9))),
        (nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.0)).eval(), torch.rand(1, 4)),
        (torch.compile(convolution), [torch.rand(3, 3, 8, 8)]),
        (nn.LSTM(3, 4, 2, dropout=0.1, batch_first=True), torch.rand(5, 2, 3)),
        (tiny("GPT2LMHeadModel").train(), tokens(3, 4)),
        (nn.LazyLinear(2), None),
        (nn.ReLU(), torch.rand(2)),
    ):
        assert safeckpt.diagnose(model, batch) == []
    student, teacher = (nn.Sequential(nn.Linear(4, 4), nn.Dropout()) for _ in range(2))
    assert (
        safeckpt.diagnose(nn.ModuleList([student, teacher.eval()]), None, torch.optim.SGD(student.parameters())) == []
    )
    assert safeckpt.diagnose(torch.optim.swa_utils.AveragedModel(student).eval()) == []


def test_what_is_not_contiguous_is_named_and_can_be_mended():
    model = nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 2))
    model[1].weight = nn.Parameter(torch.rand(4, 2).t())
    model.register_buffer("column", torch.rand(3, 3)[:, 0])
    (finding,) = safeckpt.diagnose(nn.DataParallel(model))
    assert finding.code == "non-contiguous" and finding.numbers["strides"] == {"1.weight": (1, 2), "column": (3,)}
    assert "make_contiguous" in finding.message and safeckpt.make_contiguous(model) and not safeckpt.diagnose(model)


@pytest.mark.parametrize(
    "make",
    [
        torch.optim.AdamW,
        torch.optim.SGD,
        torch.optim.RMSprop,
        torch.optim.Adadelta,
        lambda parameters: torch.optim.SGD(parameters, momentum=0.9),
        lambda parameters: torch.optim.Adam(parameters, amsgrad=True),
    ],
)
def test_the_optimizers_state_is_known_before_its_first_step(monkeypatch, make):
    with_gpus_of(monkeypatch, 1)
    model = nn.Sequential(nn.Linear(30, 20).requires_grad_(False), nn.Linear(20, 10))
    optimizer = make(model.parameters())
    before = by_code(safeckpt.diagnose(model, optimizer=optimizer))["memory-budget"]
    model(torch.rand(30)).sum().backward()
    optimizer.step()
    held = sum(value.nbytes for state in optimizer.state.values() for value in state.values() if value.dim())
    assert (before.numbers["optimizer"], before.numbers["gradients"]) == (held, 210 * 4)
    assert safeckpt.diagnose(model, optimizer=optimizer) == [before] and "No batch size helps" in before.fix


def test_bad_arguments():
    with pytest.raises(TypeError, match=r"torch\.nn\.Module"):
        safeckpt.diagnose({})
    with pytest.raises(TypeError, match="holds no tensor"):
        safeckpt.diagnose(nn.Linear(1, 1), ["text"])
    with pytest.raises(ValueError, match="lazy"):
        safeckpt.diagnose(nn.LazyLinear(1), torch.ones(2, 2))


@pytest.mark.gpu
def test_the_estimate_is_near_what_a_gpu_allocates(monkeypatch):
    from safeckpt.diagnostics.activations import measure

    model, batch = (
        nn.Sequential(*(nn.Sequential(nn.Linear(512, 512), nn.GELU()) for _ in range(8))).cuda(),
        torch.rand(4096, 512),
    )
    state, estimate = torch.cuda.get_rng_state(), measure(model, batch).all_activations(4096)
    before, output = torch.cuda.memory_allocated(), model(batch.cuda())
    assert estimate == pytest.approx(torch.cuda.memory_allocated() - before, rel=0.1) and output.requires_grad
    assert torch.equal(state, torch.cuda.get_rng_state())

import copy
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import safeckpt
from safeckpt.core import generators
from safeckpt.diagnostics.activations import measure
from tests.support.compare import assert_same


class Restless(nn.Module):
    """Its forward pass changes all that it can."""

    def __init__(self):
        super().__init__()
        self.embed, self.norm, self.drop = nn.Embedding(9, 4, max_norm=0.1), nn.BatchNorm1d(4), nn.Dropout().eval()
        self.linear = nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4))
        self.codebook, self.swapped = nn.Parameter(torch.rand(4)), nn.Parameter(torch.rand(4))
        self.mean, self.variance = (nn.Parameter(torch.ones(4), requires_grad=False) for _ in range(2))
        self.calls, self.history, self.total, self.generator = 0, {"sizes": []}, torch.zeros(()), torch.Generator()
        self.scripted, self.nested = torch.jit.script(nn.BatchNorm1d(4)), ([np.random.default_rng(0)], np.zeros(1))
        self.idle = torch.jit.script(nn.ReLU()).eval()
        self.fails = False

    def forward(self, tokens):
        self.calls += 1
        self.history["sizes"].append(len(tokens))
        self.total += torch.rand((), generator=self.generator) + random.random() + np.random.rand()
        self.register_buffer(f"cache{self.calls}", torch.rand(2))
        self.codebook.data[1:].mul_(0.9)
        self.swapped.data = self.swapped.data + 1
        hidden = nn.functional.batch_norm(self.embed(tokens.add_(1)), self.mean, self.variance, training=True)
        self.nested[1][0] += self.nested[0][0].random()
        hidden = self.scripted(hidden)
        assert not self.fails
        return self.drop(self.linear(self.norm(hidden)))


def everything_about(model, batch):
    own = [model.calls, model.history, model.total, model.generator.get_state(), batch]
    own += [model.nested[0][0].bit_generator.state, model.nested[1]]
    modes, gradients = [module.training for module in model.modules()], [p.grad for p in model.parameters()]
    memory = [(id(tensor), tensor.data_ptr()) for tensor in (*model.parameters(), *model.buffers())]
    return copy.deepcopy([model.state_dict(), own, modes, gradients, memory, generators.states_of(generators.GLOBALS)])


@pytest.mark.parametrize("fails", [False, True])
def test_nothing_changes(fails):
    model, batch = Restless(), torch.arange(6)
    model(batch.clone()).sum().backward()
    model.fails, before = fails, everything_about(model, batch)
    if fails:
        with pytest.raises(AssertionError):
            safeckpt.diagnose(model, batch)
    else:
        assert [finding.code for finding in safeckpt.diagnose(model, batch)] == ["eval-mode-dropout"]
    assert_same(everything_about(model, batch), before)


def test_a_backward_pass_that_is_pending_still_works():
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 1), nn.LayerNorm(1).requires_grad_(False))
    loss = model(torch.rand(5, 3)).sum()
    safeckpt.diagnose(model, torch.rand(5, 3))
    loss.backward()
    assert model[0].weight.grad is not None


def really_saved(model, batch):
    held = {}
    with torch.autograd.graph.saved_tensors_hooks(lambda t: held.setdefault(t.untyped_storage(), t), lambda t: t):
        held[model(batch).untyped_storage()] = None
    return sum(each.nbytes() for each in held.keys() - {t.untyped_storage() for t in model.state_dict().values()})


class Checkpointed(nn.Sequential):
    def forward(self, hidden):
        return checkpoint(super().forward, hidden, use_reentrant=False)


@pytest.mark.parametrize("kind", [nn.Sequential, Checkpointed])
@pytest.mark.parametrize("autocast", [False, True])
def test_a_few_samples_tell_what_the_whole_batch_saves(kind, autocast):
    model, batch = (
        kind(nn.Linear(8, 64), nn.BatchNorm1d(64), nn.GELU(), nn.Dropout(), nn.Linear(64, 3)),
        torch.rand(50, 8),
    )
    with torch.autocast("cpu", enabled=autocast):
        with torch.inference_mode():
            measured = measure(model, batch)
        assert measured.all_activations(50) == really_saved(model, batch)
    assert [(output.shape, output.each) for output in measured.outputs] == [((3,), 6 if autocast else 12)]


def test_a_batch_that_cannot_be_cut_is_run_whole():
    class Graph(nn.Linear):
        def forward(self, batch):
            return super().forward(batch["nodes"])[batch["edges"]] + batch["nodes"].sum()

    batch = {"nodes": torch.rand(9, 2), "weights": torch.rand(9), "edges": torch.tensor([8, 7])}
    assert measure(Graph(2, 2), batch).all_activations(9) >= 9 * 2 * 4


def test_a_sequence_first_batch():
    model, batch = nn.TransformerEncoderLayer(16, 2, 16), torch.rand(64, 8, 16)
    measured = measure(model, (batch, torch.rand(8)))
    assert (measured.samples, measured.all_activations(8)) == (8, pytest.approx(really_saved(model, batch), rel=0.01))


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_traced_models_and_packed_sequences():
    traced = torch.jit.trace(nn.Linear(2, 3), torch.rand(5, 2))
    assert measure(traced, [torch.rand(5, 2)]).outputs[0].shape == (3,)
    packed = nn.utils.rnn.pack_sequence([torch.rand(n, 2) for n in (4, 3, 3, 2, 1)])
    assert measure(nn.LSTM(2, 3), packed).samples == 5

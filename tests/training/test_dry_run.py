import pytest
import torch
from torch import nn

import safeckpt
from tests.support.runs import steps_in


class Counter:
    def __init__(self):
        self.count, self.loads = 0, 0

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count, self.loads = state["count"], self.loads + 1


class Misspelt(Counter):
    def load_state_dict(self, state):
        self.count = state["steps"]


class Forgets(Counter):
    def load_state_dict(self, state):
        pass


class OnlyBeforeItStarts(Counter):
    def load_state_dict(self, state):
        assert not self.count and torch.rand(()) < 2
        super().load_state_dict(state)


class Unbuildable:
    pass


def first_step(root, value):
    with safeckpt.Checkpointer(root, {"model": nn.Linear(1, 1), "it": value}, every=100) as ckpt:
        ckpt.resume()
        value.count, before = 1, torch.get_rng_state()
        ckpt.maybe_save(1)
        assert torch.equal(torch.get_rng_state(), before)
        ckpt.save(1)


@pytest.mark.parametrize("cls", [Counter, OnlyBeforeItStarts])
def test_it_touches_nothing_live(tmp_path, caplog, cls):
    first_step(tmp_path, counter := cls())
    assert (counter.loads, caplog.text, steps_in(tmp_path)) == (0, "", [1])


APPLIED = []


class CallsBack(Counter):
    def __init__(self):
        super().__init__()
        self.apply = lambda count: APPLIED.append(count)

    def load_state_dict(self, state):
        self.apply(state["count"])


class SetsAGlobal(Counter):
    def load_state_dict(self, state):
        self._apply(state["count"])

    def _apply(self, count):
        APPLIED.append(count)


class GoesByIdentity(Counter):
    def __init__(self):
        super().__init__()
        self.owner = nn.Linear(1, 1)
        self.by_id = {id(self.owner): 0}

    def load_state_dict(self, state):
        self.by_id[id(self.owner)] += state["count"]


@pytest.mark.parametrize("cls", [CallsBack, SetsAGlobal, GoesByIdentity])
def test_a_loader_that_reaches_beyond_its_object_is_not_tried(tmp_path, caplog, cls):
    first_step(tmp_path, cls())
    assert not APPLIED and not caplog.text


def test_a_loader_that_cannot_take_its_own_state_is_refused_after_the_first_step(tmp_path, monkeypatch, caplog):
    with pytest.raises(safeckpt.UnsupportedValueError, match=r"dry run.*'it' raises KeyError\('steps'\)"):
        first_step(tmp_path, Misspelt())
    monkeypatch.setenv("SAFECKPT_RESTORE_CHECK", "warn")
    first_step(tmp_path, Misspelt())
    assert "KeyError" in caplog.text and steps_in(tmp_path) == [1]


def test_a_loader_that_forgets_is_reported(tmp_path, caplog):
    first_step(tmp_path, Forgets())
    assert "a resume would fail. 'it.count' did not arrive" in caplog.text


def test_a_value_that_cannot_be_rebuilt_is_refused(tmp_path):
    safeckpt.register(Unbuildable, lambda _: {}, lambda state: state["size"])
    with pytest.raises(safeckpt.UnsupportedValueError, match=r"dry run.*cannot load 'it'.*KeyError"):
        first_step(tmp_path, Unbuildable())


def test_under_the_adapters(tmp_path):
    from tests.support.accelerators import Job, accelerate
    from tests.support.trainers import Plain, on, trained

    class Unsavable(Plain):
        def get_extra_state(self):
            return lambda: 0

    steps = []
    with pytest.raises(safeckpt.UnsupportedValueError, match="it is code"):
        trained(tmp_path / "trainer", Unsavable, callbacks=[on("on_step_end", steps.append)])
    assert steps == [1]
    (job := Job()).accelerator.register_for_checkpointing(Misspelt())
    with pytest.raises(safeckpt.UnsupportedValueError, match=r"'custom_checkpoint_1' raises KeyError"):
        job.train(tmp_path / "accelerate")
    assert job.progress.step == 1 and not (tmp_path / "accelerate/step_1").exists()
    accelerate.state.AcceleratorState._reset_state(True)
    accelerate.state.GradientState._reset_state()

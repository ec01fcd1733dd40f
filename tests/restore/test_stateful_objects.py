import pytest
import torch
from torch import nn

import safeckpt
from tests.support.models import WithExtraState


class Owner:
    def __init__(self, inner):
        self.inner = inner

    def state_dict(self):
        return {"inner": self.inner}

    def load_state_dict(self, state):
        self.inner = state["inner"]


class ExpectsAState(Owner):
    def load_state_dict(self, state):
        self.inner.load_state_dict(state["inner"])


class ExpectsAnObject(Owner):
    def load_state_dict(self, state):
        self.inner.load_state_dict(state["inner"].state_dict())


@pytest.mark.parametrize("cls", [Owner, ExpectsAState, ExpectsAnObject])
def test_a_live_object_within_a_state_is_filled_in_place(path, cls):
    safeckpt.save(saved := cls(nn.Linear(2, 2)), path)
    safeckpt.load_into(target := cls(inner := nn.Linear(2, 2)), path)
    assert target.inner is inner and torch.equal(inner.weight, saved.inner.weight)


def test_a_loader_that_expects_a_state_leaves_no_trace_of_its_first_try(path):
    class Logs(Owner):
        def state_dict(self):
            return {"inner": self.inner, "log": self.log}

        def load_state_dict(self, state):
            self.log.extend(state["log"])
            assert isinstance(state["inner"], dict)
            self.inner.load_state_dict(state["inner"])

    saved, target = Logs(nn.Linear(2, 2)), Logs(nn.Linear(2, 2))
    saved.log, target.log = [1, 2], []
    safeckpt.save(saved, path)
    safeckpt.load_into(target, path)
    assert target.log == [1, 2] and torch.equal(target.inner.weight, saved.inner.weight)


def test_torchdatas_nodes_go_on_where_they_were(path):
    nodes = pytest.importorskip("torchdata.nodes")
    saved, target = (nodes.Loader(nodes.IterableWrapper(range(9))) for _ in range(2))
    assert list(zip(range(3), saved, strict=False))[-1] == (2, 2)
    safeckpt.save({"data": saved}, path)
    safeckpt.load_into({"data": target}, path)
    assert next(iter(target)) == 3


def test_a_live_object_in_a_modules_extra_state(path):
    safeckpt.save(WithExtraState({"it": Attributes(step=3)}), path)
    safeckpt.load_into(target := WithExtraState({"it": (inner := Attributes(step=0))}), path)
    assert target.notes["it"] is inner and inner.step == 3
    safeckpt.load_into(alone := Attributes(step=0), path, entry="_extra_state.it")
    assert alone.step == 3


def test_a_live_object_that_the_target_lacks_does_not_become_a_dict_in_silence(path):
    safeckpt.save({"owner": Owner(nn.Linear(2, 2))}, path)
    with pytest.raises(safeckpt.MismatchError, match=r"'owner.inner' was a live object"):
        safeckpt.load_into({"owner": Owner(None)}, path)


class Attributes:
    def __init__(self, **attributes):
        vars(self).update(attributes)

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


class Replaces(Attributes):
    def load_state_dict(self, state):
        self.__dict__ = dict(state)


def test_a_key_that_the_checkpoint_lacks_is_missing_unless_the_loader_sees_to_it(path):
    safeckpt.save({"it": Attributes(step=3)}, path)
    with pytest.raises(
        safeckpt.MismatchError, match=r"(?s)nothing was changed.*Missing from the checkpoint: 'it.fresh'"
    ):
        safeckpt.load_into({"it": (target := Attributes(step=0, fresh=True))}, path)
    assert target.step == 0
    safeckpt.load_into({"it": (target := Replaces(step=0, fresh=True))}, path)
    assert vars(target) == {"step": 3}


def test_a_state_that_holds_another_like_it_is_not_ambiguous(path):
    safeckpt.save({"it": Attributes(step=3, best={"step": 1, "best": None})}, path)
    safeckpt.load_into({"it": (target := Attributes(step=0, best=None))}, path)
    assert target.step == 3

"""Pickles that torch's restricted loader refuses, or that would keep it busy for ever."""

import io
import os
import pickle

import numpy as np
import pytest
import torch
from torch import nn

import safeckpt
from tests.layouts.torch_save.test_loader import Calls, Config, both_formats, rewritten, torch_save
from tests.support.compare import assert_same, shares_memory
from tests.support.models import Tied, snapshot

pytestmark = pytest.mark.filterwarnings("ignore:.*known hole")


class Items(list):
    pass


class Slots:
    __slots__ = ("a",)


def odd_values(tmp_path):
    (slots := Slots()).a = 1
    odd = [Config(), Items([1]), slots, Config, torch.empty(2, device="meta"), Calls(os.mkdir, str(tmp_path / "ran"))]
    return [*odd, pytest.importorskip("easydict").EasyDict(a={"b": 1})]


@both_formats
def test_the_weights_load_beside_what_does_not(path, tmp_path, zipped, caplog):
    saved = Tied()
    for odd in odd_values(tmp_path):
        torch_save({"model": saved.state_dict(), "mean": np.arange(3.0), "odd": odd}, path, zipped)
        loaded = safeckpt.load(path, keys=["model", "mean"])
        assert_same(loaded, {"model": saved.state_dict(), "mean": np.arange(3.0)})
        assert shares_memory(loaded["model"]["head.weight"], loaded["model"]["embed.weight"])
        safeckpt.load_into(model := Tied(), path)
        assert_same(snapshot(model), snapshot(saved))
        assert "'odd' cannot be read" in caplog.messages[-1]
        safeckpt.convert(path, tmp_path / "weights", entry="model")
        assert safeckpt.diff(path, tmp_path / "weights", entry="model").equal
        for action in (safeckpt.load, lambda f: safeckpt.convert(f, io.BytesIO()), lambda f: safeckpt.diff(f, f)):
            with pytest.raises((safeckpt.UnsafePickleError, safeckpt.UnsupportedValueError), match=r"'odd'.*keys="):
                action(path)
    assert not (tmp_path / "ran").exists()


def test_a_pickled_module_is_still_explained(path):
    torch.save({"model": Tied(), "loss": torch.ones(())}, path)
    with pytest.raises(safeckpt.UnsafePickleError, match="--trust-pickle"):
        safeckpt.load_into(Tied(), path)


def test_the_advice_works_for_a_dict_of_another_class(path):
    cls = pytest.importorskip("easydict").EasyDict
    torch.save({"config": cls(a={"b": 1}), "w": torch.ones(2)}, path)
    with torch.serialization.safe_globals([cls]):
        config = safeckpt.load(path)["config"]
    assert type(config) is cls and config.a.b == 1


class Counts:
    def __init__(self):
        self.count = torch.ones(2)

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


def test_an_object_that_becomes_its_state_is_pointed_out(path, caplog):
    torch.save({"batch": Counts()}, path)
    with torch.serialization.safe_globals([Counts]):
        assert_same(safeckpt.load(path), {"batch": {"count": torch.ones(2)}})
    assert "Counts at batch" in caplog.text


@both_formats
def test_part_of_a_pickled_model_is_a_problem(path, zipped):
    torch_save(nn.Linear(30, 30), path, zipped)
    assert safeckpt.verify(path).ok
    for length in range(path.stat().st_size - 1, 40, -199):
        os.truncate(path, length)
        assert not safeckpt.verify(path).ok


def shared_tuples(make=lambda inner: (inner, inner)):
    value = ()
    for _ in range(40):
        value = make(value)
    return value


@both_formats
@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.ones(1).expand(2**42),
        lambda: [(base := torch.ones(2)), base[:1].expand(2**21, 2**21)],
        lambda: nn.Parameter(torch.ones(1).expand(2**42)),
        shared_tuples,
        lambda: shared_tuples(lambda inner: slice(inner, inner)),
        lambda: shared_tuples(lambda inner: Calls(tuple, [inner, inner])),
        lambda: Calls(bytearray, 2**42),
        lambda: Calls(list, range(2**42)),
    ],
)
def test_a_small_file_that_stands_for_a_huge_one(path, make, zipped):
    torch_save(make(), path, zipped)
    with pytest.raises(safeckpt.CorruptCheckpointError, match=r"expanded by more|share their items"):
        safeckpt.load(path)


@pytest.mark.parametrize("key", [pickle.dumps(shared_tuples(), 2)[2:-1], b")" + b"\x85" * 10**6], ids=["wide", "deep"])
def test_a_key_that_cannot_be_hashed_in_time(path, key):
    torch.save({}, path)
    rewritten(path, lambda _: b"\x80\x02}" + key + b"Ns.")
    with pytest.raises(safeckpt.CorruptCheckpointError, match=r"share their items|nested"):
        safeckpt.load(path)


def test_usual_sharing_is_no_such_thing(path):
    torch.save(state := {"mask": torch.ones(1).expand(512, 512), "sizes": [(1, 2, 3)] * 100_000}, path)
    assert_same(safeckpt.load(path), state)

import dataclasses
import functools
import os
import sys

import pytest
import torch
from torch import nn

import safeckpt
from tests.support.files import forge_tree

pydantic, easydict, munch, yacs = map(pytest.importorskip, ("pydantic", "easydict", "munch", "yacs.config"))
CALLS = []


@dataclasses.dataclass
class Settings:
    width: int
    layers: list = dataclasses.field(default_factory=list)

    def __post_init__(self):
        self.derived = self.width * 2

    def __setattr__(self, name, value):
        CALLS.append(name)
        super().__setattr__(name, value)


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    name: str


@dataclasses.dataclass
class OwnHash:
    name: str

    def __hash__(self):
        CALLS.append("hash")
        return 0


@dataclasses.dataclass
class Cleans:
    folder: str

    def __del__(self):
        CALLS.append("del")


class Schema(pydantic.BaseModel, extra="allow"):
    rate: float = 0.1
    inner: Settings | None = None
    _cache: int = 0

    @pydantic.field_validator("rate")
    @classmethod
    def doubled(cls, rate):
        CALLS.append("validator")
        return rate * 2


class OwnAttributes(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__ = self


def test_they_come_back_and_none_of_their_code_runs(path):
    (schema := Schema(rate=0.5, inner=Settings(3, [1]), more=2))._cache = 7
    state = [schema, {Frozen("a"): {Frozen("b")}}]
    safeckpt.save(state, path)
    target = [Schema(inner=Settings(1)), {}]
    CALLS.clear()
    loaded = safeckpt.load(path)
    safeckpt.load_into(target, path)
    assert not CALLS and loaded == state == target
    assert (loaded[0].rate, loaded[0].more, loaded[0]._cache, loaded[0].inner.derived) == (1.0, 2, 7, 6)
    assert loaded[0].model_fields_set == schema.model_fields_set


@pytest.mark.parametrize("cls", [easydict.EasyDict, munch.munchify, yacs.CfgNode, lambda d: OwnAttributes(**d)])
def test_attribute_dicts(path, cls):
    safeckpt.save({"config": (saved := cls({"rate": 0.5, "model": cls({"sizes": [1, 2]})}))}, path)
    target = cls({"rate": 0.1, "gone": 1, "model": cls({"sizes": []})})
    inner = target.model
    safeckpt.load_into({"config": target}, path)
    assert target.model is inner and not hasattr(target, "gone")
    for found in (safeckpt.load(path)["config"], target):
        assert found == saved and type(found) is type(found.model) is type(saved)
        assert found.rate == 0.5 and found.model.sizes is found["model"]["sizes"]
        found.rate = 0.25
        assert found["rate"] == 0.25


def test_what_they_keep_beside_their_items(round_trip):
    (frozen := yacs.CfgNode({"a": {"b": 1}})).freeze()
    found, default = round_trip([frozen, munch.DefaultMunch("none", {"a": 1})])
    assert found.a.is_frozen() and default.absent == "none"


def test_a_class_that_has_changed(path, monkeypatch):
    def redefine(*fields, **options):
        monkeypatch.setattr(sys.modules[__name__], "Frozen", dataclasses.make_dataclass("Frozen", fields, **options))

    safeckpt.save(Frozen("a"), path)
    redefine("name", ("added", list, dataclasses.field(default_factory=list)))
    assert vars(safeckpt.load(path)) == {"name": "a", "added": []}
    redefine("name", "added")
    with pytest.raises(safeckpt.UnsupportedValueError, match="a field 'added' that it lacked"):
        safeckpt.load(path)
    redefine(("title", str, ""), slots=True)
    with pytest.raises(safeckpt.UnsupportedValueError, match="no longer has the field 'name'"):
        safeckpt.load(path)


@pytest.mark.parametrize(
    ("build", "node", "pattern"),
    [
        (lambda: Cleans("a"), ["record", f"{__name__}:Cleans", ["dict", "folder", "a"]], "__del__"),
        (lambda: {OwnHash("a"): 1}, ["dict", ["record", f"{__name__}:OwnHash", ["dict", "name", "a"]], 1], "__hash__"),
        (
            lambda: {OwnHash("a")},
            ["set", ["list", ["record", f"{__name__}:OwnHash", ["dict", "name", "a"]]]],
            "__hash__",
        ),
        (lambda: os.system, ["reference", "os:system"], "it is code|can name only"),
        (
            lambda: nn.functional.handle_torch_function,
            ["reference", "torch.nn.functional:handle_torch_function"],
            "it is code|can name only",
        ),
        (
            lambda: functools.partial(print),
            ["partial", ["reference", "builtins:print"], ["tuple"], ["dict"]],
            "partial|can name only",
        ),
        (lambda: os.environ, ["record", "os:_Environ", ["dict"]], "_Environ"),
        (lambda: sys.flags.__class__, ["attrdict", "collections:Counter", ["dict"], None], "it is code|attribute dict"),
    ],
)
def test_what_would_run_code_is_refused_on_both_sides(path, build, node, pattern):
    with pytest.raises(safeckpt.UnsupportedValueError, match=pattern):
        safeckpt.save(value := build(), path)
    safeckpt.save(None, path)
    forge_tree(path, node)
    CALLS.clear()
    with pytest.raises(safeckpt.UnsupportedValueError, match=pattern):
        safeckpt.load(path)
    assert not CALLS and value is not None


def test_a_config_may_name_layers_optimizers_and_activations(round_trip):
    named = [nn.GELU, torch.optim.AdamW, torch.optim.lr_scheduler.StepLR, nn.functional.gelu, nn.functional.conv1d]
    assert round_trip(named) == named
    assert round_trip(functools.partial(nn.LayerNorm, 3, eps=0.5))().eps == 0.5

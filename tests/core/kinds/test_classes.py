import dataclasses
import enum
import sys
from collections import namedtuple

import pytest
import torch

import safeckpt
from tests.support.compare import assert_same
from tests.support.files import forge_tree


class Phase(str, enum.Enum):
    WARMUP = "warmup"


class Access(enum.IntFlag):
    READ = 1
    WRITE = 2


Point = namedtuple("Point", "x y")


@dataclasses.dataclass(frozen=True)
class Settings:
    width: int
    phase: Phase


@dataclasses.dataclass(slots=True)
class Slotted:
    width: int


class Plain:
    def __eq__(self, other):
        return type(other) is Plain


def test_enums_and_named_tuples(round_trip):
    state = [Phase.WARMUP, Access.READ | Access.WRITE, Point(torch.ones(2), Point(1, 2)), {Phase.WARMUP: 1}]
    state.append(torch.ones(2, 2).max(dim=0))
    assert_same(round_trip(state), state)


def test_a_class_that_could_not_be_found_again_is_refused_when_saving(path):
    with pytest.raises(safeckpt.UnsupportedValueError, match=r"'p'.*top level"):
        safeckpt.save({"p": namedtuple("Local", "a")(1)}, path)


def test_loading_imports_nothing(path, tmp_path, monkeypatch):
    (tmp_path / "not_yet_imported.py").write_text("import enum\nclass Mode(enum.Enum):\n    A = 1\n")
    monkeypatch.syspath_prepend(tmp_path)
    safeckpt.save(None, path)
    forge_tree(path, ["dict", "mode", ["enum", "not_yet_imported:Mode", "A"]])
    with pytest.raises(safeckpt.UnsupportedValueError, match=r"'mode'.*not_yet_imported:Mode.*Import that class"):
        safeckpt.load(path)
    assert "not_yet_imported" not in sys.modules


@pytest.mark.parametrize(
    "node",
    [["enum", "builtins:print", "x"], ["namedtuple", "builtins:list", ["dict"]], ["object", "argparse:Action", None]],
)
def test_a_file_cannot_name_other_things(path, node):
    safeckpt.save(None, path)
    forge_tree(path, node)
    with pytest.raises(safeckpt.UnsupportedValueError, match=node[1]):
        safeckpt.load(path)


def test_named_tuple_fields_are_matched_by_name(path, monkeypatch):
    safeckpt.save(Point(x=1, y=2), path)
    monkeypatch.setitem(globals(), "Point", namedtuple("Point", "y x"))
    assert safeckpt.load(path) == (2, 1)
    monkeypatch.setitem(globals(), "Point", namedtuple("Point", "x z"))
    with pytest.raises(safeckpt.UnsupportedValueError, match="has the fields"):
        safeckpt.load(path)


def test_safe_globals_are_needed_on_both_sides(path):
    state = [Settings(3, Phase.WARMUP), Slotted(2), Plain()]
    with pytest.raises(safeckpt.UnsupportedValueError, match=r"safeckpt.register\(Plain"):
        safeckpt.save(state, path)
    with torch.serialization.safe_globals([Settings, Slotted, Plain]):
        safeckpt.save(state, path)
        assert safeckpt.load(path) == state
    with pytest.raises(safeckpt.UnsupportedValueError, match="add_safe_globals"):
        safeckpt.load(path)

import argparse
import datetime as dt
import decimal
import fractions
import pathlib
import random
import struct
import types
import uuid
from collections import Counter, OrderedDict, defaultdict, deque

import pytest
import torch

import safeckpt
from tests.support.compare import assert_same
from tests.support.files import split

VALUES = {
    "none": None,
    "bools": [True, False, 1, 0, 1.0],
    "floats": [0.1, -0.0, 1e308, 5e-324, float("inf"), -float("inf"), float("nan")],
    "nan with a payload": struct.unpack(">d", bytes.fromhex("fff8000000000123"))[0],
    "integers": [2**53, 2**53 + 1, 2**127 + 1, -(2**128)],
    "integer too long for str()": 1 << 20_000,
    "complex": complex(1, float("inf")),
    "strings": ["", "päth/日本語/🎉", '"\\\n\0', "\udcff", "\ud83d" + "\ude00"],
    "bytes": [b"", b"\0\xff", bytes(range(256)) * 50, bytearray(b"ab"), bytearray(5000)],
    "empty containers": [[], (), {}, set(), frozenset(), OrderedDict(), deque()],
    "sets": [{1, "1", (2, 3), None, frozenset({4, "x"})}, frozenset({2.5}), set(range(3000))],
    "keys": {1: "a", "1": "b", None: "c", (1, ("x",)): "d", 2.5: "e", b"k": "f", 1 << 20_000: "g", False: "h"},
    "lists that look like tags": [["tensor", 0], ("ref", 0), {"names": 0}, ["dict"]],
    "long lists": [list(range(5000)), tuple(n / 7 for n in range(5000)), [True] * 5000, [2**63] * 5000],
    "long mixed list": [1, 2.0] * 2500,
    "deque": deque([1, [2]], maxlen=5),
    "Counter": Counter({30: 1, 80: 2, "x": 0}),
    "defaultdict": [defaultdict(list, a=[1]), defaultdict(int), defaultdict(None, b=2)],
    "namespaces": [argparse.Namespace(lr=0.1, out=pathlib.Path("a/b")), types.SimpleNamespace(x=torch.ones(1))],
    "paths": [pathlib.Path("/a/ü"), pathlib.PurePosixPath("a"), pathlib.PureWindowsPath(r"C:\a")],
    "ranges": [range(1, 10, 3), slice(None, 5), ...],
    "times": [
        dt.datetime(2024, 1, 2, 3, 4, 5, 6, fold=1),
        dt.datetime(2024, 1, 2, tzinfo=dt.timezone.utc),
        dt.time(1, 2, tzinfo=dt.timezone(dt.timedelta(hours=2), "EET")),
        dt.date(2024, 2, 29),
        dt.timedelta(-1, 2, 3),
    ],
    "numbers": [decimal.Decimal("1.10"), fractions.Fraction(1, 3), uuid.UUID(int=7)],
    "random state": random.Random(3).getstate(),
}


@pytest.mark.parametrize("name", VALUES)
def test_round_trip(round_trip, name):
    assert_same(round_trip(VALUES[name]), VALUES[name])


def test_random_generator_goes_on_where_it_was(round_trip):
    generator = random.Random(5)
    generator.gauss(0, 1)
    assert round_trip(generator).gauss(0, 1) == generator.gauss(0, 1)


@pytest.mark.parametrize(
    "value",
    [bytes(3 << 20), list(range(500_000)), [f"file-{n}.jpg" for n in range(200_000)], "x" * (3 << 20)],
    ids=["bytes", "numbers", "strings", "text"],
)
def test_large_values_stay_out_of_the_header(round_trip, path, value):
    assert round_trip({"value": value, "w": torch.ones(1)})["value"] == value
    assert path.stat().st_size - len(split(path)[1]) == 4096


def test_defaultdict_with_code_as_its_factory_is_refused(path):
    with pytest.raises(safeckpt.UnsupportedValueError, match=r"'stats'.*default_factory.*dict\(value\)"):
        safeckpt.save({"stats": defaultdict(lambda: 1)}, path)

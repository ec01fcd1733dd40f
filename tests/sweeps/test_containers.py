"""Live objects, nested at random in every container that a save looks into, keep their identity and get their state."""

import argparse
import dataclasses
import enum
import random
import types
from collections import OrderedDict, defaultdict, deque, namedtuple

import numpy as np
import pytest
import torch
from torch import nn

import safeckpt
from tests.support.compare import assert_same
from tests.support.depth import THOROUGH

pydantic, easydict, munch = map(pytest.importorskip, ("pydantic", "easydict", "munch"))

Pair = namedtuple("Pair", "a b")


class Side(enum.Enum):
    LEFT = 1


@dataclasses.dataclass
class Fields:
    a: object
    b: object


@dataclasses.dataclass(slots=True)
class Slots:
    a: object
    b: object


@dataclasses.dataclass(frozen=True)
class Key:
    name: str


class Model(pydantic.BaseModel):
    a: object
    b: object


class Allowed:
    def __init__(self, a, b):
        self.a, self.b = a, b


class Holder:
    """Its state holds its live parts, as a warm-up scheduler's does."""

    def __init__(self, a, b):
        self.a, self.b = a, b

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


def objects(a, b):
    array = np.empty(2, object)
    array[0], array[1] = a, b
    return array


def easy(a, b):
    made = easydict.EasyDict()
    for store in (vars(made).update, lambda **items: dict.update(made, items)):  # or it would copy lists and dicts
        store(a=a, b=b)
    return made


KEYS = ["name", 3, "3", 2.5, None, (1, 2), (2, 1), ("a", (0,)), Side.LEFT, b"x", frozenset({1}), Key("k"), "a.b"]
BY_KEY = [dict, OrderedDict, lambda pairs: defaultdict(list, pairs)]
BY_POSITION = [lambda a, b: [a, b], lambda a, b: (a, b), lambda a, b: deque([a, b], 5), objects]
BY_NAME = [Pair, Fields, Slots, Model, Allowed, types.SimpleNamespace, argparse.Namespace, munch.Munch, easy]


class Tree:
    """One `shape` gives one nesting. The `values` decide what it holds, and the order of its keys."""

    def __init__(self, shape, values):
        self._shape, self._values = random.Random(shape), random.Random(values)
        torch.manual_seed(values)
        self.leaves = []
        """Each as a function that finds it from the root, itself, and a function that reads it."""
        self.root = {"top": self._node(lambda root: root["top"], self._shape.randint(1, 6))}

    def _leaf(self, is_stateful):
        number = self._values.random()
        module = nn.Linear(2, 2)
        optimizer = torch.optim.SGD([torch.ones(1)], lr=number)
        stateful = [
            (module, lambda each: each.weight.detach().clone()),
            (torch.optim.lr_scheduler.StepLR(optimizer, 1, number), lambda each: each.gamma),
        ]
        others = [
            (torch.rand(3), torch.clone),
            (nn.Parameter(torch.rand(3)), lambda each: each.detach().clone()),
            (np.full(3, number), np.copy),
            ([[number]] * self._values.randint(0, 1) + [[number, 1]], lambda each: [list(row) for row in each]),
            ({number}, set),
            (random.Random(number), random.Random.getstate),
            (number, float),
        ]
        return self._shape.choice(stateful if is_stateful else stateful + others)

    def _node(self, find, depth):
        if depth <= 0 or self._shape.random() < 0.15:
            leaf, read = self._leaf(is_stateful=depth < 0)
            self.leaves.append((find, leaf, read))
            return leaf
        family = self._shape.choice([BY_KEY, BY_POSITION, BY_NAME, BY_NAME, [Holder]])
        make, depth = self._shape.choice(family), -1 if family == [Holder] else depth - 1
        if family is BY_KEY:
            pairs = [
                (key, self._node(lambda root, key=key: find(root)[key], depth)) for key in self._shape.sample(KEYS, 3)
            ]
            made = make(self._values.sample(pairs, 3))
        elif family is BY_POSITION:
            made = make(*[self._node(lambda root, n=n: find(root)[n], depth) for n in range(2)])
        else:
            made = make(**{name: self._node(lambda root, name=name: getattr(find(root), name), depth) for name in "ab"})
        if not isinstance(made, tuple):
            self.leaves.append((find, made, type))
        return made


def through_a_file(saved, target, folder):
    safeckpt.save(saved, folder / "file")
    safeckpt.load_into(target, folder / "file")


def through_a_run(saved, target, folder):
    with safeckpt.Checkpointer(folder, saved, background=False) as ckpt:
        ckpt.save(1)
    with safeckpt.Checkpointer(folder, target) as ckpt:
        ckpt.resume()


@pytest.mark.parametrize("first", range(0, 1000 if THOROUGH else 50, 25))
@pytest.mark.parametrize("restore", [through_a_file, through_a_run])
def test_nested_live_objects(tmp_path, caplog, restore, first):
    for seed in range(first, first + 25):
        saved, target = Tree(seed, 1), Tree(seed, 2)
        (folder := tmp_path / str(seed)).mkdir()
        with torch.serialization.safe_globals([Allowed]):
            restore(saved.root, target.root, folder)
        for (_, expected, read), (find, leaf, _) in zip(saved.leaves, target.leaves, strict=True):
            found = find(target.root)
            assert found is leaf or type(leaf) is float, f"seed {seed}"
            assert_same(read(found), read(expected))
    assert not caplog.text

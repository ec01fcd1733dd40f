"""Equality that also holds types, order, dtypes and bits to account."""

import argparse
import struct
import types
from collections import OrderedDict, defaultdict, deque

import numpy as np
import torch


def bits(tensor):
    tensor = tensor.detach().cpu().resolve_conj().resolve_neg()
    integers = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}.get(tensor.element_size())
    return (tensor.view(integers) if integers else tensor).numpy().tobytes()


def assert_same(found, expected):
    assert type(found) is type(expected)
    if isinstance(expected, torch.Tensor):
        _assert_same_tensor(found, expected)
    elif isinstance(expected, dict):
        assert_same(list(found.items()), list(expected.items()))
        if isinstance(expected, OrderedDict):
            assert_same(vars(found), vars(expected))
        if isinstance(expected, defaultdict):
            assert found.default_factory is expected.default_factory
    elif isinstance(expected, (list, tuple, deque)):
        assert getattr(found, "maxlen", None) == getattr(expected, "maxlen", None)
        for left, right in zip(found, expected, strict=True):
            assert_same(left, right)
    elif isinstance(expected, (np.ndarray, np.generic)):
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
        if expected.dtype == object:
            assert_same(found.tolist(), expected.tolist())
        else:
            assert found.tobytes() == expected.tobytes()
    elif isinstance(expected, (argparse.Namespace, types.SimpleNamespace)):
        assert_same(vars(found), vars(expected))
    elif isinstance(expected, float):
        assert struct.pack("d", found) == struct.pack("d", expected)
    elif isinstance(expected, (set, frozenset)):
        assert {(type(member), member) for member in found} == {(type(member), member) for member in expected}
    elif isinstance(expected, int):
        assert found == expected
    else:
        assert (found, repr(found)) == (expected, repr(expected))


def _assert_same_tensor(found, expected):
    for trait in ("dtype", "shape", "layout", "device", "requires_grad"):
        assert getattr(found, trait) == getattr(expected, trait)
    assert_same(vars(found), vars(expected))
    if expected.is_quantized:
        assert found.qscheme() == expected.qscheme()
        assert bits(found.int_repr()) == bits(expected.int_repr())
        assert bits(found.dequantize()) == bits(expected.dequantize())
    elif expected.layout is not torch.strided:
        assert bits(found.to_dense()) == bits(expected.to_dense())
    else:
        assert bits(found) == bits(expected)


def shares_memory(first, second):
    return first.untyped_storage().data_ptr() == second.untyped_storage().data_ptr()

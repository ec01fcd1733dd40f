import itertools
import math

import pytest
import torch

from safeckpt.format.finite import FiniteWatch, has_nan, is_finite


@pytest.mark.parametrize("name", ["float16", "bfloat16", "float8_e5m2", "float8_e4m3fn", "float32", "float64"])
def test_it_agrees_with_torch_on_every_sign_and_exponent(name):
    dtype = getattr(torch, name)
    tops = (
        torch.arange(2**16, dtype=torch.int32)
        .to(torch.int16)
        .view(torch.uint8)
        .view(-1, 2)[:: 1 if dtype.itemsize == 1 else 8]
    )
    low = torch.zeros(len(tops), max(0, dtype.itemsize - 2), dtype=torch.uint8)
    patterns = tops[:256, :1].contiguous() if dtype.itemsize == 1 else torch.cat([low, tops], 1)
    for raw, value in zip(patterns.numpy(), patterns.view(dtype).double().flatten(), strict=True):
        assert is_finite(raw.data, name) == bool(value.isfinite())
        assert is_finite(raw.data, name, allow_negative_infinity=True) == bool(value.isfinite() or value.isneginf())


@pytest.mark.parametrize("dtype", ["float64", "float32", "bfloat16", "float16", "float8_e5m2"])
def test_nan_is_told_from_infinity(dtype):
    for value, expected in ((math.nan, True), (-math.nan, True), (math.inf, False), (-math.inf, False), (1.0, False)):
        data = torch.tensor([0.0, value]).to(getattr(torch, dtype)).view(torch.uint8).numpy().data
        assert has_nan(data, dtype) == expected


@pytest.mark.parametrize("dtype", ["float64", "float32", "bfloat16", "float16", "float8_e5m2", "float8_e4m3fn"])
@pytest.mark.parametrize("others", [0.0, -0.3, 300.0])
def test_the_watch_finds_one_value_at_any_place(dtype, others):
    for place, value in itertools.product(range(16), (1.5, math.nan, math.inf, -math.inf)):
        values = torch.full((16,), others).index_fill(0, torch.tensor(place), value).to(getattr(torch, dtype))
        (watch := FiniteWatch({0: dtype}))(0, values.view(torch.uint8).numpy().data)
        found = values.float()
        assert watch.failed == ({} if found.isfinite().all() else {0: bool(found.isnan().any())})

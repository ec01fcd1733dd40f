import copy
import time

import numpy as np
import pytest
import torch
from torch import nn

import safeckpt
from tests.support.models import WithExtraState


class Average:
    """It takes back all but what it `forgets`."""

    forgets = ()

    def __init__(self, value):
        self.fast, self.slow = torch.full((3,), float(value)), torch.full((3,), float(value))
        self.count, self.log, self.table = value, [0.5] * value, np.full(2, value)
        self.by_layer = {n: torch.ones(1) for n in range(value)}

    def state_dict(self):
        return copy.deepcopy({key: vars(self)[key] for key in ("fast", "slow", "count", "log", "table", "by_layer")})

    def load_state_dict(self, state):
        vars(self).update({key: value for key, value in state.items() if key not in self.forgets})


def through_a_file(saved, target, folder):
    safeckpt.save(saved, folder / "file")
    safeckpt.load_into(target, folder / "file")


def through_a_run(saved, target, folder):
    with safeckpt.Checkpointer(folder, saved) as ckpt:
        ckpt.save(1)
    with safeckpt.Checkpointer(folder, target) as ckpt:
        ckpt.resume()


@pytest.mark.parametrize("restore", [through_a_file, through_a_run])
@pytest.mark.parametrize("key", ["slow", "count", "log", "table", "by_layer"])
def test_what_a_loader_forgets_is_named(tmp_path, restore, key):
    (target := Average(0)).forgets = [key]
    with pytest.raises(safeckpt.MismatchError, match=rf"\n  'ema.{key}(.0', 'ema.by_layer.1)?' did not arrive"):
        restore({"ema": Average(2)}, {"ema": target}, tmp_path)


def test_the_way_on(tmp_path, monkeypatch, caplog):
    (target := Average(0)).forgets = ["slow"]
    with pytest.raises(safeckpt.MismatchError, match="partly written.*SAFECKPT_RESTORE_CHECK=warn"):  # noqa: RUF043
        through_a_file(Average(2), target, tmp_path)
    monkeypatch.setenv("SAFECKPT_RESTORE_CHECK", "warn")
    safeckpt.load_into(target, tmp_path / "file")
    assert "'slow' did not arrive" in caplog.text
    monkeypatch.setenv("SAFECKPT_RESTORE_CHECK", "off")
    with pytest.raises(ValueError, match="'raise' or 'warn'"):
        safeckpt.load_into(target, tmp_path / "file")


class Skips(nn.Linear):
    def load_state_dict(self, state, strict=True):
        super().load_state_dict({"weight": state["weight"]}, strict=False)


class DropsExtraState(WithExtraState):
    def set_extra_state(self, state):
        pass


class ReportsACopy(nn.Linear):
    """It runs on a copy, which no load refreshes."""

    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.cached = self.bias.detach().clone()
        self.register_state_dict_post_hook(lambda module, state, *_: state.update(bias=module.cached))


@pytest.mark.parametrize(
    ("build", "key"),
    [
        (lambda _: Skips(2, 2), "bias"),
        (lambda n: DropsExtraState({"seen": n}), "_extra_state.seen"),
        (lambda _: ReportsACopy(2, 2), "bias"),
    ],
)
def test_what_a_module_passes_over_is_named(path, build, key):
    safeckpt.save(build(1), path)
    with pytest.raises(safeckpt.MismatchError, match=f"  '{key}' did not arrive"):
        safeckpt.load_into(build(2), path, strict=False)


@pytest.mark.parametrize("restore", [through_a_file, through_a_run])
def test_two_values_for_one_tensor(tmp_path, restore):
    model, twin = nn.Linear(2, 2), nn.Linear(2, 2)
    (tmp_path / "same").mkdir()
    restore({"model": model, "ema": copy.deepcopy(model)}, {"model": twin, "ema": twin}, tmp_path / "same")
    with pytest.raises(safeckpt.MismatchError, match="'ema.weight' differ in the checkpoint, and are one tensor"):  # noqa: RUF043
        restore({"model": model, "ema": nn.Linear(2, 2)}, {"model": twin, "ema": twin}, tmp_path)


def holding(tensor, own_loader):
    module = nn.Module()
    module.register_buffer("values", tensor)
    if own_loader:
        module.register_load_state_dict_pre_hook(lambda *_: None)
    return module


@pytest.mark.parametrize("own_loader", [False, True])
@pytest.mark.parametrize(
    ("fitting", "excess", "source", "dtype"),
    [
        (65519.0, 65520.0, torch.float32, torch.float16),
        (-6e4, -1e5, torch.bfloat16, torch.float16),
        (3e38, 1e39, torch.float64, torch.float32),
        (448.0, 500.0, torch.float32, torch.float8_e4m3fn),
        (2**31 - 1, 2**31, torch.int64, torch.int32),
        (0, -1, torch.int8, torch.uint8),
        (127, 128, torch.uint8, torch.int8),
        (65504, 70000, torch.int32, torch.float16),
    ],
)
def test_a_cast_that_overflows_or_wraps(path, own_loader, fitting, excess, source, dtype):
    others = [float("nan"), float("-inf")] if source.is_floating_point else [0, 1]
    target = holding(torch.zeros(3, dtype=dtype), own_loader)
    safeckpt.save(holding(torch.tensor([*others, fitting], dtype=source), False), path)
    safeckpt.load_into(target, path)
    safeckpt.save(holding(torch.tensor([*others, excess], dtype=source), False), path)
    with pytest.raises(safeckpt.MismatchError, match=f"'values' has values that do not fit {str(dtype)[6:]}"):
        safeckpt.load_into(target, path)


@pytest.mark.parametrize("own_loader", [False, True])
def test_a_mask_may_become_the_minus_infinity_that_the_target_has(path, own_loader):
    safeckpt.save(holding(mask := torch.tensor([0, -1e9]), False), path)
    safeckpt.load_into(target := holding(mask.half(), own_loader), path)
    assert torch.equal(target.values, mask.half())


class Describes(Average):
    """It reports what the restarted script is to keep as its own."""

    def __init__(self, value):
        super().__init__(value)
        self.facts = {"commit": f"c{value}", "saved_at": value, "shards": value, "best": torch.tensor(-value)}

    def state_dict(self):
        return super().state_dict() | self.facts

    def load_state_dict(self, state):
        super().load_state_dict({key: value for key, value in state.items() if key not in self.facts})
        assert state["shards"] > 0 and state["best"] < self.facts["best"]


class KeepsTheDict(Average):
    forgets = ("slow",)

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.last = state


class Stamped(Average):
    def state_dict(self):
        return super().state_dict() | {"time": time.perf_counter_ns()}


class Rescales(Average):
    def load_state_dict(self, state):
        super().load_state_dict(state | {"slow": state["slow"] * 2})


class NewVersion(Average):
    def state_dict(self):
        state = super().state_dict()
        return {"version": 2, "renamed": state.pop("slow")} | state

    def load_state_dict(self, state):
        super().load_state_dict(state if state["version"] == 1 else state | {"slow": state["renamed"]})


class OldVersion(Average):
    def state_dict(self):
        return {"version": 1} | super().state_dict()


class PutsBy(Average):
    """As samplers and streaming datasets do, it takes up its state at the next use."""

    def load_state_dict(self, state):
        self.pending = copy.deepcopy(state)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("saved", "target", "warnings"),
    [
        (Average, Average, 0),
        (PutsBy, PutsBy, 0),
        (Stamped, Stamped, 1),
        (Describes, Describes, 1),
        (Average, KeepsTheDict, 1),
        (Average, Rescales, 1),
        (OldVersion, NewVersion, 1),
    ],
)
def test_an_object_may_change_what_it_loads(path, caplog, saved, target, warnings):
    safeckpt.save({"one": saved(2), "two": saved(3)}, path)
    safeckpt.load_into({"one": target(0), "two": target(1)}, path)
    assert len(caplog.records) == warnings


def test_a_rescaling_hook_may_load_one_checkpoint_twice(path):
    safeckpt.save(saved := nn.Linear(2, 2), path)
    target = nn.Linear(2, 2)
    target.register_load_state_dict_pre_hook(lambda _, state, *__: state.update(bias=state["bias"] * 2))
    for _ in range(2):
        safeckpt.load_into(target, path)
    assert torch.equal(target.bias, saved.bias * 2)

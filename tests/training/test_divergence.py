import math

import pytest
import torch
from torch import nn

import safeckpt
from tests.support.runs import steps_in


def trained_state():
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    model.register_buffer("mask", torch.tensor([0, -math.inf]))
    model.register_buffer("lowest", torch.tensor(math.inf))  # as in an observer
    state = {"model": model, "optimizer": torch.optim.AdamW(model.parameters()), "ema": {"w": torch.ones(2)}}
    model(torch.randn(4, 2)).square().sum().backward()
    state["optimizer"].step()
    return state


def moments(state):
    return state["optimizer"].state[state["model"][0].weight]["exp_avg_sq"]


def step_resumed(root, **options):
    with safeckpt.Checkpointer(root, trained_state(), **options) as ckpt:
        return ckpt.resume()


TENSORS = {"optimizer.state.0.exp_avg_sq": moments, "model.1.running_var": lambda state: state["model"][1].running_var}


@pytest.mark.parametrize("path", TENSORS)
@pytest.mark.parametrize("poison", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("launches", ["one", "resumed", "not resumed"])
def test_the_last_good_checkpoint_stays_and_is_resumed(tmp_path, caplog, path, poison, launches):
    state = trained_state()
    ckpt = safeckpt.Checkpointer(tmp_path, state, keep_last=1)
    for step in range(1, 6):
        if step == 3:
            if launches != "one":
                ckpt.close()
                ckpt = safeckpt.Checkpointer(tmp_path, state := trained_state(), keep_last=1)
                ckpt.resume() if launches == "resumed" else ckpt.maybe_save(2)
            TENSORS[path](state).view(-1)[1] = poison
        ckpt.save(step)
    ckpt.close()
    assert steps_in(tmp_path) == [2, 5] and f"such as {path!r}. A resume will skip it" in caplog.text
    assert [info.diverged for info in safeckpt.checkpoints(tmp_path)] == [False, True]
    assert safeckpt.latest(tmp_path).endswith("-2") and step_resumed(tmp_path) == 2


def test_in_a_store(bucket):
    with safeckpt.Checkpointer(
        bucket / "run", state := trained_state(), keep_last=1, storage_options=bucket.options
    ) as ckpt:
        ckpt.save(1)
        moments(state).fill_(math.inf)
        ckpt.save(2)
    assert step_resumed(bucket / "run", storage_options=bucket.options) == 1


def test_what_was_never_finite_does_not_count(tmp_path, caplog):
    for launch in range(2):
        state = trained_state()
        state["optimizer"].state[state["model"][0].weight]["bound"] = torch.tensor([math.inf])
        with safeckpt.Checkpointer(tmp_path, state | {"best": torch.tensor(math.nan)}, keep_last=1) as ckpt:
            step = ckpt.resume()
            ckpt.save(step + 1)
            state["model"].register_buffer(f"made_later_{launch}", torch.tensor([math.nan])) if launch else None
            ckpt.save(step + 2)
    assert steps_in(tmp_path) == [4] and not caplog.records


def test_a_mask_that_turns_nan_counts(tmp_path):
    with safeckpt.Checkpointer(tmp_path, state := trained_state(), keep_last=1) as ckpt:
        ckpt.save(1)
        state["model"].mask[0] = math.nan
        ckpt.save(2)
    assert step_resumed(tmp_path) == 1


@pytest.mark.parametrize("pick", [lambda state: state["model"].lowest, lambda state: state["ema"]["w"]])
def test_what_may_be_meant_is_resumed_and_pushes_nothing_out(tmp_path, caplog, pick):
    with safeckpt.Checkpointer(tmp_path, state := trained_state(), keep_last=1) as ckpt:
        for step, value in enumerate([1, math.inf, math.inf], 1):
            pick(state).fill_(value)
            ckpt.save(step)
    assert ["That may be meant" in message for message in caplog.messages] == [True]
    with safeckpt.Checkpointer(tmp_path, state := trained_state(), keep_last=1) as ckpt:
        assert ckpt.resume() == 3
        ckpt.save(4)
        ckpt.wait()
        assert steps_in(tmp_path) == [1, 4]
        pick(state).fill_(2)
        ckpt.save(5)
    assert steps_in(tmp_path) == [5]


def test_nan_statistics_in_the_first_checkpoint(tmp_path):
    with safeckpt.Checkpointer(tmp_path, state := trained_state()) as ckpt:
        state["model"][1].running_mean.fill_(math.nan)
        ckpt.save(1)
    with pytest.raises(safeckpt.CorruptCheckpointError, match=r"running_mean"):
        step_resumed(tmp_path)


def test_resuming_one_by_its_step_accepts_its_values(tmp_path):
    with safeckpt.Checkpointer(tmp_path, state := trained_state(), keep_last=1) as ckpt:
        ckpt.save(1)
        state["model"][1].running_mean[0] = -math.inf
        ckpt.save(2)
    with safeckpt.Checkpointer(tmp_path, trained_state(), keep_last=1) as ckpt:
        ckpt.save(ckpt.resume(step=2) + 1)
    assert steps_in(tmp_path) == [3] and step_resumed(tmp_path) == 3


def test_a_damaged_earlier_checkpoint_does_not_stop_the_save(tmp_path, caplog):
    with safeckpt.Checkpointer(tmp_path, state := trained_state(), background=False) as ckpt:
        ckpt.save(1)
        (tmp_path / "checkpoint-1/state/optimizer.safetensors").unlink()
        moments(state).fill_(math.inf)
        ckpt.save(2)
    assert steps_in(tmp_path) == [1, 2] and "Could not tell whether" in caplog.text


def test_under_a_trainer(tmp_path):
    from tests.support.trainers import on, trainer

    poison = on("on_step_end", lambda step: step == 8 and made.model.norm.running_var.fill_(math.inf))
    made = trainer(tmp_path, callbacks=[poison], save_total_limit=1, max_steps=12)
    made.train()
    assert steps_in(tmp_path) == [4, 12] and safeckpt.latest(tmp_path).endswith("-4")


def test_observers_and_metrics_that_are_reset_are_resumed(tmp_path):
    torchmetrics = pytest.importorskip("torchmetrics")
    from torch.ao.quantization import MinMaxObserver

    def calibrated():
        model = nn.ModuleDict({"observer": MinMaxObserver(), "highest": torchmetrics.MaxMetric()})
        model["highest"].persistent(True)
        for module in model.values():
            module(torch.ones(1))
        return model

    with safeckpt.Checkpointer(tmp_path, {"model": (model := calibrated())}) as ckpt:
        ckpt.save(1)
        model["observer"].reset_min_max_vals()
        model["highest"].reset()
        ckpt.save(2)
    assert safeckpt.latest(tmp_path).endswith("-2")


def test_a_fresh_node_that_has_only_a_suspect_checkpoint(tmp_path):
    options = {"keep_last": 1, "mirror": tmp_path / "mirror"}
    with safeckpt.Checkpointer(tmp_path / "a", state := trained_state(), **options) as ckpt:
        ckpt.save(1)
        state["ema"]["w"][0] = math.nan
        ckpt.save(2)
    with safeckpt.Checkpointer(tmp_path / "b", state := trained_state(), **options) as ckpt:
        ckpt.save(ckpt.resume() + 1)
        moments(state).fill_(math.inf)
        ckpt.save(4)
    assert steps_in(tmp_path / "mirror") == [1, 3, 4] and safeckpt.latest(tmp_path / "mirror").endswith("-3")

"""Run on two ranks, and then on three: a Checkpointer under DDP."""

import errno
import math
import os
import signal
import time
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import safeckpt
from safeckpt.distributed import snapshots
from safeckpt.distributed.ranks import Ranks
from safeckpt.storage import lock
from safeckpt.tensorio.write import background as lane
from safeckpt.training import schedule
from tests.support.cases import case, count, folder, logged, rank, run_cases
from tests.support.compare import assert_same
from tests.support.files import flip, full_disk
from tests.support.runs import (
    outcome,
    resumed,
    save_steps,
    set_value,
    small_state,
    steps_in,
    train,
    training_state,
    value_of,
)


def state_files(path):
    return sorted(file.name.removesuffix(".safetensors") for file in (path / "state").iterdir())


def on(chosen, action):
    dist.barrier()
    if rank == chosen:
        action()
    dist.barrier()


@case()
def a_resume_is_bit_identical_on_each_rank(root):
    train(root / "unbroken", unbroken := training_state())
    train(root / "broken", training_state(), stop=5)
    state = training_state(seed=7)
    assert train(root / "broken", state, stop=4) == 4
    assert_same(outcome(state), outcome(unbroken))
    assert not logged
    files = state_files(root / "broken" / "checkpoint-4")
    assert [name for name in files if name.startswith(("model", "optimizer", "scheduler"))] == [
        "optimizer",
        "scheduler",
    ]
    assert safeckpt.verify(root / "broken" / "checkpoint-4").ok


@case()
def buffers_and_values_stay_with_their_rank(root):
    def build(value):
        model = nn.BatchNorm1d(2)
        model.running_mean.fill_(value)
        return {"model": model, "order": torch.tensor([0, 1]).roll(value)}

    with safeckpt.Checkpointer(root, build(rank)) as ckpt:
        ckpt.save(1)
    with safeckpt.Checkpointer(root, state := build(5)) as ckpt:
        ckpt.resume()
    assert (
        state["model"].running_mean[0] == state["order"][0] == safeckpt.load(root / "checkpoint-1")["order"][0] == rank
    )


@case()
def weights_that_differ_are_saved_by_each_rank(root):
    state = small_state(rank)
    with safeckpt.Checkpointer(root, state) as ckpt:
        ckpt.save(1)
        set_value(state, math.nan if rank else 0)
        ckpt.save(2)
    assert resumed(root) == (1, rank)


@case()
def a_signal_on_one_rank_stops_all_at_the_same_step(root):
    def each_step(step):
        if (rank, step) == (1, 3):
            signal.raise_signal(signal.SIGUSR1)

    with pytest.raises(SystemExit) as caught:
        train(root, training_state(), every=100, each_step=each_step)
    assert (caught.value.code, steps_in(root)) == (128 + signal.SIGUSR1, [3])


@case()
def one_ranks_clock_decides_for_all(root):
    with safeckpt.Checkpointer(root, small_state(), every=timedelta(hours=1)) as ckpt:
        assert not ckpt.maybe_save(1)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(schedule.Schedule, "is_late", lambda _: rank == 1)
            assert ckpt.maybe_save(2)
    assert steps_in(root) == [2]


@case()
def damage_that_one_rank_finds_sends_all_back(root):
    torch.manual_seed(rank)
    save_steps(root, [1, 2])
    on(0, lambda: flip(root / "checkpoint-2/state/safeckpt_rng.rank-1.safetensors", -1))
    assert not safeckpt.verify(root / "checkpoint-2").ok
    assert resumed(root) == (1, 1)
    assert steps_in(root) == [1]


@case()
def a_misfit_on_one_rank_changes_nothing_on_any(root):
    save_steps(root, [1])
    state = small_state(5) | ({"more": 0} if rank else {})
    with safeckpt.Checkpointer(root, state) as ckpt:
        with pytest.raises(safeckpt.MismatchError, match="more" if rank else "On rank 1"):
            ckpt.resume()
        with pytest.raises(safeckpt.CheckpointError, match="do not both have 'more'"):
            ckpt.save(2)
    assert value_of(state) == 5


@case()
def a_full_disk_on_one_rank_raises_on_all(root):
    torch.manual_seed(rank)
    save_steps(root, [1])
    for failing, background in ((0, True), (1, True), (1, False)):
        ckpt = safeckpt.Checkpointer(root, small_state(), keep_last=1, background=background)
        with ckpt, pytest.MonkeyPatch.context() as patch, pytest.raises(OSError) as caught:
            if rank == failing:
                patch.setattr(os, "pwrite", full_disk)
            ckpt.save(2)
            for step in range(3, 10_000):
                ckpt.maybe_save(step)
        assert caught.value.errno == errno.ENOSPC
        assert rank == failing or f"On rank {failing}" in str(caught.value)
        on(0, lambda: assert_same(os.listdir(root), ["checkpoint-1"]))


@case()
def a_refusal_on_one_rank_raises_on_all(root):
    state = small_state() | {"hook": (lambda: 0) if rank else None}
    with safeckpt.Checkpointer(root, state) as ckpt, pytest.raises(safeckpt.UnsupportedValueError, match="'hook'"):
        ckpt.save(1)


@case()
def one_rank_short_of_memory_takes_all_to_the_foreground(root):
    torch.manual_seed(rank)
    with pytest.MonkeyPatch.context() as patch, safeckpt.Checkpointer(root, small_state()) as ckpt:
        patch.setattr(snapshots, "free_memory", lambda: 0 if rank else 2**40)
        ckpt.save(1)
        assert steps_in(root) == [1]


@case()
def the_ranks_of_a_host_need_room_for_one_snapshot(root):
    """Rank 0 takes the 40 MB of weights, and all share the other 40."""
    torch.manual_seed(0)
    state = {"model": nn.Linear(2500, 4000), "moments": [torch.rand(1_000_000) for _ in range(10)]}
    for free, fits in ((105e6, True), (95e6, False)):
        with pytest.MonkeyPatch.context() as patch, safeckpt.Checkpointer(root / str(fits), state) as ckpt:
            patch.setattr(snapshots, "free_memory", lambda free=free: free)
            patch.setattr(lane, "start", start := mock.Mock(wraps=lane.start))
            ckpt.save(1)
        assert start.called == fits


@case()
def ranks_at_different_steps_are_told_so(root):
    pattern = r"Rank 0 is at maybe_save\(0\), and rank 1 at maybe_save\(1\)"
    with pytest.raises(safeckpt.CheckpointError, match=pattern), safeckpt.Checkpointer(root, small_state()) as ckpt:
        ckpt.maybe_save(rank)


@case()
def a_save_on_rank_0_alone_is_explained(root):
    with (
        pytest.raises(safeckpt.CheckpointError, match="if rank == 0"),
        safeckpt.Checkpointer(root, small_state()) as ckpt,
    ):
        if rank == 0:
            ckpt.save(1)


@case()
def a_rank_that_never_comes_is_named(root):
    with (
        pytest.raises(safeckpt.CheckpointError) as caught,
        safeckpt.Checkpointer(root, small_state(), timeout=2) as ckpt,
    ):
        time.sleep(6 * rank)
        ckpt.save(1)
    assert rank or "Rank 1 did not join save(1)" in str(caught.value)


@case()
def ranks_with_different_roots_are_refused(root):
    with pytest.raises(safeckpt.CheckpointError, match="not the folder that rank 0 sees"):
        save_steps(root / str(rank), [1], timeout=4)


@case()
def closing_straight_after_an_exchange_does_not_hang():
    for number in range(50):
        ranks = Ranks(timedelta(seconds=20))
        assert ranks.exchange("a number", number) == [number] * count
        ranks.close()


@case(ranks=3)
def another_number_of_ranks_resumes_and_says_what_differs():
    state = training_state(seed=7)
    with safeckpt.Checkpointer(folder / "a_resume_is_bit_identical_on_each_rank" / "broken", state) as ckpt:
        assert ckpt.resume(step=2) == 2
        drawn = [None] * count
        dist.all_gather_object(drawn, torch.rand(()).item())
    assert len(set(drawn)) == count
    assert (state["data"].position, len(list(state["data"]))) == (1, 1)
    assert rank or any("saved by 2 ranks, and this run has 3" in message for message in logged)
    with pytest.raises(safeckpt.MismatchError, match="resume on 2 ranks"):
        resumed(folder / "weights_that_differ_are_saved_by_each_rank")


@case(False, True)
def the_hook_runs_on_rank_0_and_its_failure_is_raised_on_all(root, background):
    told = []

    def hook(saved):
        told.append(
            saved.nbytes - sum(path.stat().st_size for path in root.rglob("checkpoint-1/**/*") if path.is_file())
        )
        raise KeyError("no such project")

    with safeckpt.Checkpointer(root, training_state(), background=background, on_commit=hook) as ckpt:
        failure = pytest.raises(safeckpt.CheckpointError if rank else KeyError, match="no such project")
        with failure:
            ckpt.save(1)
            ckpt.wait()
    assert told == [0] * (rank == 0) and safeckpt.verify(root / "checkpoint-1").ok


@case()
def statistics_that_diverge_on_one_rank_count(root):
    with safeckpt.Checkpointer(root, state := training_state(), keep_last=1) as ckpt:
        ckpt.save(1)
        state["model"].module[1].running_var.fill_(math.inf if rank else 2)
        ckpt.save(2)
        assert ckpt.resume() == 1


@case()
def the_wait_for_a_dead_hosts_lock_may_outlast_the_timeout(root):
    on(0, lambda: (root / ".safeckpt-run.lock").write_text("process 1 on elsewhere\n0123\n"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(lock, "EXPIRY_SECONDS", 4)
        assert resumed(root, timeout=3) == (0, -1)


@case()
def all_ranks_resume_from_the_mirror(root):
    train(root / "unbroken", unbroken := training_state())
    train(root / "first", training_state(), stop=5, mirror=root / "mirror")
    state = training_state(seed=1)
    assert train(root / "second", state, mirror=root / "mirror") == 4
    assert_same(outcome(state), outcome(unbroken))
    assert steps_in(root / "mirror") == [2, 4, 6, 8]


@case(ranks=3)
def a_rank_that_raises_is_named_by_the_others(root):
    error, pattern = (ZeroDivisionError, None) if rank == 1 else (safeckpt.CheckpointError, "Rank 1 did not join")
    with pytest.raises(error, match=pattern), safeckpt.Checkpointer(root, small_state()) as ckpt:
        ckpt.maybe_save(1 // (rank - 1) + 1 if rank == 1 else 1)


@case(ranks=(2, 3))
def the_process_group_may_end_before_the_run():
    with safeckpt.Checkpointer(folder / f"last-{count}", small_state()) as last:
        last.save(1)
        dist.barrier()
        dist.destroy_process_group()
    assert steps_in(folder / f"last-{count}") == [1]


if __name__ == "__main__":
    run_cases()

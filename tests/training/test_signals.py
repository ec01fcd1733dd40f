import json
import signal
import sys
import threading

import pytest

import safeckpt
from tests.support.processes import ROOT, run
from tests.support.runs import save_steps, small_state, steps_in


@pytest.fixture(scope="module")
def stopped(tmp_path_factory):
    return json.loads(run([sys.executable, ROOT / "tests/ranks/stopped_runs.py", tmp_path_factory.mktemp("runs")]))


@pytest.mark.parametrize(
    ("case", "status", "steps"),
    [
        ("with_workers", 143, [3]),
        ("usr1", 128 + signal.SIGUSR1, [3]),
        ("plain_loader", 143, [1]),
        ("spawned_workers", 143, [1]),
        ("own_handlers", 143, [2]),
        ("echoed", 143, [1]),
        ("stuck", -signal.SIGTERM, []),
        ("no_further_step", 143, [1]),
        ("afterwards", -signal.SIGTERM, [6]),
        ("switched_off", -signal.SIGTERM, []),
        ("other_children", 0, []),
    ],
)
def test_how_a_run_ends_and_that_it_leaves_no_process(stopped, case, status, steps):
    assert stopped[case] == [status, steps, True]


def test_a_step_that_is_saved_already_is_not_written_again(tmp_path):
    before = signal.getsignal(signal.SIGUSR1)
    with pytest.raises(SystemExit), safeckpt.Checkpointer(tmp_path, small_state(), background=False) as ckpt:
        ckpt.save(1)
        first = (tmp_path / "checkpoint-1").stat().st_ino
        signal.raise_signal(signal.SIGUSR1)
        ckpt.maybe_save(1)
    assert (tmp_path / "checkpoint-1").stat().st_ino == first
    assert signal.getsignal(signal.SIGUSR1) == before


def test_runs_may_end_in_any_order(tmp_path):
    before = signal.getsignal(signal.SIGUSR1)
    first, second = (safeckpt.Checkpointer(tmp_path / name, small_state()) for name in "ab")
    for step in range(3):
        first.maybe_save(step)
        second.maybe_save(step)
    first.close()
    signal.raise_signal(signal.SIGUSR1)
    with pytest.raises(SystemExit):
        second.maybe_save(3)
    assert signal.getsignal(signal.SIGUSR1) == before


def test_outside_the_main_thread_it_saves_and_says_what_it_cannot_do(tmp_path, caplog):
    thread = threading.Thread(target=save_steps, args=(tmp_path, [1]))
    thread.start()
    thread.join()
    assert steps_in(tmp_path) == [1]
    assert "Only the main thread" in caplog.text

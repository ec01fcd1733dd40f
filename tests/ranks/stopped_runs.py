"""Runs that get signals, each in a forked process group of its own. Prints what became of each."""

import ctypes
import json
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import torch
from torch.utils.data import DataLoader

import safeckpt
from tests.support.compare import assert_same
from tests.support.runs import Noisy, outcome, small_state, steps_in, train, training_state

folder = Path(sys.argv[1])
context = multiprocessing.get_context("fork")
torch.optim.AdamW([torch.zeros(1)])  # which imports the rest of torch
results = {}


def case(body, *signals, name=None, pause=0.0):
    """Send `signals` to the whole group once `body` calls its second argument, which returns after that."""
    name = name or body.__name__
    # Not an Event, whose `set` waits for good if a process was killed while waiting for it.
    ready, sent, alive = context.Semaphore(0), context.Semaphore(0), context.Pipe(duplex=False)

    def await_signals(wait=True):
        ready.release()
        if wait:
            sent.acquire()
            time.sleep(0.2)

    def child():
        os.setsid()
        body(folder / name, await_signals)

    process = context.Process(target=child)
    process.start()
    alive[1].close()
    assert not signals or ready.acquire(timeout=120), name
    for number in signals:
        time.sleep(pause)
        os.killpg(process.pid, number)
    sent.release()
    process.join(60)
    all_gone = alive[0].poll(20)  # every descendant holds the other end
    if not all_gone:  # so the group still exists, and is ours
        os.killpg(process.pid, signal.SIGKILL)
    results[name] = [process.exitcode, steps_in(folder / name), all_gone]


def with_workers(root, pause):
    train(root, training_state(workers=2), every=100, each_step=lambda step: step == 3 and pause())


def reading(make):
    def body(root, pause):
        with safeckpt.Checkpointer(root, small_state()) as ckpt:
            for number, _ in enumerate(make(), 1):
                if number == 2:
                    pause()
                if number % 10 == 0:  # the workers must go on delivering until the step is complete
                    ckpt.maybe_save(number // 10)

    return body


def own_handlers(root, pause):
    calls = []
    signal.signal(signal.SIGTERM, lambda *_: calls.append("before"))
    try:
        with safeckpt.Checkpointer(root, small_state()) as ckpt:
            ours = signal.signal(signal.SIGTERM, lambda *args: (calls.append("within"), ours(*args)))
            ckpt.maybe_save(1)
            pause()
            ckpt.maybe_save(2)
    finally:
        assert calls == ["within", "before"]


def echoed(root, _):
    with safeckpt.Checkpointer(root, small_state()) as ckpt:
        signal.raise_signal(signal.SIGTERM)
        signal.raise_signal(signal.SIGTERM)
        ckpt.maybe_save(1)


def stuck(root, pause):
    with safeckpt.Checkpointer(root, small_state()) as ckpt:
        ckpt.wait()
        pause(wait=False)
        signal.pause()
        lock = ctypes.create_string_buffer(64)
        for _ in range(2):  # the second waits for good, and no signal interrupts it
            ctypes.CDLL(None).pthread_mutex_lock(lock)


def no_further_step(root, pause):
    with safeckpt.Checkpointer(root, small_state()) as ckpt:
        ckpt.save(1)
        pause()


def afterwards(root, pause):
    train(root, training_state(workers=1), epochs=1, every=6)
    pause()


def switched_off(root, pause):
    with safeckpt.Checkpointer(root, small_state(), signals=()) as ckpt:
        pause()
        ckpt.maybe_save(1)


class RunsPrograms(Noisy):
    def __getitem__(self, index):
        with subprocess.Popen(["sleep", "100"]) as program:
            program.terminate()
        return program.returncode


def other_children(root, _):
    with safeckpt.Checkpointer(root, small_state()) as ckpt:
        child = context.Process(target=time.sleep, args=(100,))
        child.start()
        time.sleep(0.5)
        child.terminate()
        child.join()
        assert child.exitcode == -signal.SIGTERM
        global left_open
        left_open = iter(DataLoader(RunsPrograms(), None, num_workers=1))
        assert next(left_open) == -signal.SIGTERM
        ckpt.maybe_save(1)


def spawning():
    return safeckpt.ResumableLoader(DataLoader(Noisy(), num_workers=1, multiprocessing_context="spawn"))


if __name__ == "__main__":
    case(with_workers, signal.SIGTERM)
    case(with_workers, signal.SIGUSR1, name="usr1")
    case(reading(lambda: DataLoader(Noisy(), num_workers=2)), signal.SIGTERM, name="plain_loader")
    case(reading(spawning), signal.SIGTERM, name="spawned_workers")
    case(own_handlers, signal.SIGTERM)
    case(echoed)
    case(stuck, signal.SIGTERM, signal.SIGTERM, pause=1)
    case(no_further_step, signal.SIGTERM)
    case(afterwards, signal.SIGTERM)
    case(switched_off, signal.SIGTERM)
    case(other_children)
    train(folder / "unbroken", unbroken := training_state())
    train(folder / "with_workers", continued := training_state(seed=1))
    assert_same(outcome(continued), outcome(unbroken))
    print(json.dumps(results))

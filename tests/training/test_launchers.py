"""Restarts and signals, through the real torchrun."""

import contextlib
import os
import re
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
from torch.distributed.run import get_args_parser

import safeckpt
from tests.support.processes import ROOT, environment, run
from tests.support.runs import steps_in

SCRIPT = ROOT / "tests/ranks/restarted_runs.py"
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--local-addr", "127.0.0.1", "--rdzv-backend", "c10d"]
# Or the default group, which is torch's own, would meet the keys of the first attempt.
LAZY = {"TORCH_GLOO_LAZY_INIT": "1"}
is_recent = "--shutdown-timeout" in get_args_parser().format_help()
pytestmark = pytest.mark.skipif(not is_recent, reason="needs a newer torchrun")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


def wait_for(condition, *processes):
    deadline = time.monotonic() + 200
    while not condition():
        assert time.monotonic() < deadline and all(process.poll() is None for process in processes)
        time.sleep(0.05)


@contextlib.contextmanager
def started(command, **options):
    with subprocess.Popen(list(map(str, command)), **options) as process:
        try:
            yield process
        finally:
            process.terminate()


@pytest.mark.parametrize("late", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_a_restart_resumes_bit_for_bit_though_a_rank_is_late(tmp_path, late):
    flags = ["--rdzv-endpoint", "127.0.0.1:0", "--nproc-per-node", "2", "--max-restarts", "1"]
    run([*TORCHRUN, *flags, SCRIPT, tmp_path, "die", str(late)], **LAZY)
    assert (tmp_path / "attempts").read_text().splitlines() == ["2 ranks from 0", "2 ranks from 4"]
    assert safeckpt.diff(tmp_path / "run/checkpoint-9", tmp_path / "unbroken/checkpoint-9").equal


@pytest.mark.slow
def test_an_elastic_job_goes_on_with_more_ranks_and_with_fewer(tmp_path):
    flags = [
        "--rdzv-endpoint",
        f"127.0.0.1:{free_port()}",
        "--rdzv-id",
        "job",
        "--nnodes",
        "1:2",
        "--max-restarts",
        "5",
    ]

    variables = environment(TORCH_DISABLE_SHARE_RDZV_TCP_STORE="1")  # or torchrun itself hangs when a node joins

    def node(is_host):
        settings = f"is_host={is_host},last_call_timeout=2,keep_alive_interval=1"
        return started([*TORCHRUN, *flags, "--rdzv-conf", settings, SCRIPT, tmp_path, "elastic"], env=variables)

    def attempts():
        text = (tmp_path / "attempts").read_text() if (tmp_path / "attempts").exists() else ""
        return [tuple(map(int, re.findall(r"\d+", line))) for line in text.splitlines()]

    def has_saved_on(ranks):
        return (
            attempts() and attempts()[-1][0] == ranks and max(steps_in(tmp_path / "run"), default=0) > attempts()[-1][1]
        )

    with node(is_host=1) as first:
        wait_for(lambda: has_saved_on(1), first)
        with node(is_host=0) as second:
            wait_for(lambda: has_saved_on(2), first, second)
        wait_for(lambda: has_saved_on(1), first)
    counts, steps = zip(*attempts(), strict=True)
    assert counts == (1, 2, 1) and steps[0] == 0 < steps[1] < steps[2]


# As Slurm's do, srun starts one task on each node, and scancel signals every process of those but not the batch script.
SLURM = {
    "scontrol": 'if [ "$1" = show ]; then echo 127.0.0.1; else echo "$@" >> requeued; fi',
    "srun": """
        shift
        for node in 0 1; do PET_RDZV_CONF=is_host=$node "$@" & echo $! >> tasks; done
        status=0; for task in $(jobs -p); do wait $task || status=$?; done; exit $status
    """,
    "scancel": """
        for task in $(cat tasks); do kill -s "${1#--signal=}" $(cat /proc/$task/task/*/children) $task; done
    """,
}


@pytest.mark.skipif(not Path("/proc/thread-self/children").exists(), reason="needs Linux's list of children")
def test_the_slurm_guides_script_saves_on_the_warning_and_requeues(tmp_path):
    page = (ROOT / "docs/guides/slurm.md").read_text()
    training, job = (re.search(rf"(?ms)^```{kind}\n(.*?)^```", page)[1] for kind in ("python", "bash"))
    training = training.replace("every=500", "every=10**9").replace(
        "        ckpt.maybe_save(step)", "        open('training', 'a').close()\n        ckpt.maybe_save(step)"
    )
    (tmp_path / "train.py").write_text(training)
    job = job.replace("--nproc-per-node 8", "--nproc-per-node 1").replace("29500", str(free_port()))
    for name, text in SLURM.items():
        (tmp_path / name).write_text(f"#!/bin/bash\n{text}")
        (tmp_path / name).chmod(0o755)
    tools = os.pathsep.join(map(str, (tmp_path, Path(sys.executable).parent, os.environ["PATH"])))
    variables = environment(PATH=tools, SLURM_JOB_ID="7", SLURM_JOB_NUM_NODES="2", PET_LOCAL_ADDR="127.0.0.1")
    with started(["bash", "-c", job], cwd=tmp_path, env=variables) as batch:
        wait_for((tmp_path / "training").exists, batch)
        batch.send_signal(signal.SIGUSR1)
        assert batch.wait(200) == 1
    (step,) = steps_in(tmp_path / "runs/a")
    assert (
        os.listdir(tmp_path / "runs/a") == [f"checkpoint-{step}"]
        and safeckpt.inspect(safeckpt.latest(tmp_path / "runs/a")).ranks == 2
    )
    subprocess.run(
        ["bash", "-c", job.replace("1000000", str(step + 3))], cwd=tmp_path, env=variables, check=True, timeout=200
    )
    assert (tmp_path / "requeued").read_text() == "requeue 7\n"
    last = safeckpt.load(tmp_path / f"runs/a/checkpoint-{step + 3}")
    assert last["optimizer"]["state"][0]["step"] == step + 3 and steps_in(tmp_path / "runs/a") == [step, step + 3]

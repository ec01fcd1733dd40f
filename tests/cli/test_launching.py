import os
import shlex
import signal
import subprocess
import sys

import pytest

import safeckpt
from tests.support.processes import environment, python

RUN = [sys.executable, "-m", "safeckpt", "run"]
SAVE = "import sys, torch; torch.save({'rank': 1}, sys.argv[1])"


def run(*command, **variables):
    return subprocess.run([*RUN, *command], env=environment(**variables), capture_output=True, text=True, timeout=300)


def test_it_becomes_the_command():
    code = "import os, sys, time; print(os.getpid(), sys.argv[1:], flush=True); time.sleep(60)"
    command = [*RUN, *python(code, "--resume", "--help", "a b")]
    with subprocess.Popen(command, env=environment(), stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout.readline() == f"{process.pid} ['--resume', '--help', 'a b']\n"
        process.terminate()
    assert process.returncode == -signal.SIGTERM
    assert run("sh", "-c", "exit 7").returncode == 7
    assert "Broken pipe" not in run("sh", "-c", "yes | head -1").stderr


def test_it_imports_nothing_heavy_and_chains_to_another_sitecustomize(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("THEIRS = True")
    code = "import sys, sitecustomize; print(sitecustomize.THEIRS, {'torch', 'numpy', 'logging'} & set(sys.modules))"
    done = run(*python(code), PYTHONPATH=str(tmp_path))
    assert done.stdout == "True set()\n" and len(done.stderr.splitlines()) == 1


def test_it_reaches_every_rank_and_says_so_once(tmp_path):
    script = tmp_path / "train.py"
    script.write_text(f"import os, torch; torch.save({{'rank': 1}}, {str(tmp_path)!r} + '/' + os.environ['RANK'])")
    loopback = "--nnodes 1 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1 --nproc-per-node 2"
    done = run("--strict", sys.executable, "-m", "torch.distributed.run", *loopback.split(), script)
    assert done.returncode == 0 and done.stderr.count("safeckpt is on (strict)") == 1
    assert [safeckpt.inspect(tmp_path / rank).format for rank in "01"] == ["safeckpt"] * 2
    assert run("true", SLURM_PROCID="1").stderr == ""


def test_a_later_trial_in_one_folder_starts_afresh(tmp_path):
    pytest.importorskip("transformers")
    code = """
        import contextlib, sys
        from tests.support.trainers import on, trained
        for fails_at in (5, 1):
            with contextlib.suppress(ZeroDivisionError):
                callbacks = [on("on_train_begin", print), on("on_step_end", lambda step: 1 / (step - fails_at))]
                trained(sys.argv[1], safe=False, callbacks=callbacks)
    """
    done = run("--resume", *python(code, tmp_path))
    assert done.stdout.split() == ["0", "0"] and done.stderr.count("more than once") == 1


def test_it_outlasts_a_script_that_sets_pythonpath(path):
    assert run("sh", "-c", f"PYTHONPATH=. {shlex.join(python(SAVE, path))}").returncode == 0
    assert safeckpt.inspect(path).format == "safeckpt"


def test_a_python_without_safeckpt_runs_but_does_not_train(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path], check=True)
    done = run(tmp_path / "bin/python", "-c", "print('helper', flush=True); import torch", PYTHONPATH="")
    assert done.stdout == "helper\n" and "cannot import safeckpt. Install safeckpt there" in done.stderr


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (["train.py"], "safeckpt run python train.py"),
        ([os.path.basename(sys.executable), "-uS", "a.py"], "Leave -S out"),
        (["--mirror", "nowhere://a", "true"], "nowhere"),
        ([], "Missing argument"),
    ],
)
def test_mistakes(cli, command, message, monkeypatch):
    monkeypatch.setenv("PATH", f"{os.path.dirname(sys.executable)}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setattr(os, "execvpe", pytest.fail)
    done = cli("run", *command)
    assert done.status == 2 and message in done.err

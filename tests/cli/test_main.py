import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import safeckpt
from safeckpt.cli.commands import commands
from tests.support.commands import in_terminal
from tests.support.files import flip
from tests.support.processes import environment, python, run
from tests.support.runs import save_steps

NASTY = "[bold red]a[/]:smile:\x1b]0;title\x07\x1b[2J\x9b31m\r\nb\u202e"
SHOWN = r"[bold red]a[/]:smile:\x1b]0;title\x07\x1b[2J\x9b31m\r\nb\u202e"


@pytest.mark.parametrize("name", commands.commands)
def test_each_command_has_json_and_an_example(cli, name):
    status, out, _ = cli(name, "--help")
    assert status == 0 and ("--json" in out) == (name != "run") and f"safeckpt {name} " in out.partition("Examples:")[2]
    assert max(map(len, out.splitlines())) <= 80


@pytest.mark.parametrize(
    ("arguments", "told"),
    [
        ("inspect absent", "absent: No such file"),
        ("inspect .", "Pass the path of one"),
        ("inspect a.pt --entry wieght", "Did you mean 'weight'"),
        ("inspect", "Missing argument"),
        ("inspect a.pt --al", "--all"),
        ("inspekt", "No such command"),
        ("inspect nonsense://a/b", "nonsense"),
        ("verify absent", "absent: No such file"),
        ("doctor absent", "absent: No such file"),
        ("doctor a.pt", "Not a directory"),
        ("doctor .", "no training checkpoint"),
        ("latest absent", "absent: No such file"),
        ("diff a.pt absent", "absent: No such file"),
        ("convert a.pt new --dtype int8", "Pass one of float16"),
        ("convert a.pt new --max-shard-size much", "'5GB'"),
        ("convert a.pt absent/new", "Create the folder first"),
        ("convert a.pt b.pt", "--overwrite"),
        ("convert a.pt a.pt --overwrite", "would replace the source"),
        ("convert a.pt new --strip-prefix module.", "no key starts with 'module.'"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*CVE-2026-24747")  # a line of its own, on older torch
def test_a_mistake_gets_one_line_and_status_2(cli, tmp_path, monkeypatch, arguments, told):
    monkeypatch.chdir(tmp_path)
    for name in ("a.pt", "b.pt"):
        torch.save({"weight": torch.ones(1)}, name)
    status, out, err = cli(*arguments.split())
    assert (status, out, err.count("\n")) == (2, "", 1) and told in err
    outcome = cli(*arguments.split(), "--json")
    assert outcome.status == 2 and told in outcome.json.get("results", [outcome.json])[0]["error"]
    assert sorted(os.listdir()) == ["a.pt", "b.pt"]


def test_a_failure_of_our_own_does_not_pass_for_damage(cli, monkeypatch):
    monkeypatch.setattr(safeckpt, "inspect", lambda *_, **__: 1 / 0)
    status, _, err = cli("inspect", "file")
    assert status == 2 and "Traceback" in err and "report it" in err


@pytest.fixture
def nasty(tmp_path):
    path = tmp_path / "state"
    safeckpt.save({NASTY: torch.ones(2), "text": NASTY}, path, metadata={NASTY: NASTY})
    return path


def test_nothing_in_a_file_takes_effect(cli, nasty, tmp_path):
    safeckpt.save({}, tmp_path / "empty")
    os.rename(nasty, named := tmp_path / NASTY.replace("/", ""))
    calls = [("inspect", named), ("inspect", named, "--all"), ("diff", named, tmp_path / "empty")]
    outcomes = [cli(*call) for call in calls]
    assert NASTY in cli("inspect", named, "--json").json["tensors"]
    flip(named, -1)
    outcomes += [cli("verify", named), cli("convert", named, tmp_path / "new"), cli("verify", named, "--json")]
    for _, out, err in outcomes:
        assert (out + err).replace("\n", "").isprintable() and "[bold red]a[/]:smile:" in out + err
    assert SHOWN in outcomes[0].out


def test_a_terminal_gets_colours_and_nothing_else_and_lines_that_fit(nasty):
    status, sent = in_terminal("inspect", nasty)
    plain = re.sub(r"\x1b\[[0-9;]*m", "", sent).replace("\r\n", "\n")
    assert status == 0 and plain != sent.replace("\r\n", "\n") and plain.replace("\n", "").isprintable()
    assert max(map(len, plain.partition("\n\n")[2].splitlines())) <= 80


def test_a_closed_pipe_and_a_plain_locale_change_nothing(tmp_path):
    safeckpt.save({f"\u00e9{'x' * n}": torch.ones(1) for n in range(800)}, tmp_path / "a")
    safeckpt.save({}, tmp_path / "b")
    for option in ("--all", "--json"):
        command = [sys.executable, "-m", "safeckpt", "diff", tmp_path / "a", tmp_path / "b", option]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        with subprocess.Popen(command, **pipes, env=environment(PYTHONIOENCODING="ascii")) as process:
            process.stdout.read(200)
            process.stdout.close()
            assert (process.stderr.read(), process.wait()) == (b"", 1)


def test_looking_at_our_own_files_needs_no_torch(tmp_path):
    save_steps(tmp_path, [1, 2])
    code = """
        import sys
        from safeckpt.cli.main import run
        for command, inner in [("inspect", "checkpoint-2"), ("verify", "checkpoint-1"), ("latest", ""), ("doctor", "")]:
            assert run([command, f"{sys.argv[1]}/{inner}"]) == 0
        assert not {"torch", "numpy"} & set(sys.modules)
    """
    assert "step 2" in run(python(code, tmp_path))


def test_the_installed_command():
    assert run([Path(sys.executable).with_name("safeckpt"), "--version"]) == f"safeckpt {safeckpt.__version__}\n"

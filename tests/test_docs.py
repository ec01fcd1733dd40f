"""The manual's code, run as a reader would: each page in an empty folder, with nothing taken for given.

A `python` block that starts with `# name.py` is written to that file. The others run in order, in one namespace. An
`sh` block runs too. A `bash` block needs a cluster, and does not. Of a block of `torchrun` commands, only
`make test-all` runs more than the first.
"""

import ast
import contextlib
import functools
import http.server
import inspect
import os
import pkgutil
import re
import shlex
import shutil
import subprocess
import sys
import threading
import types
from pathlib import Path

import fsspec
import pytest

import safeckpt
from tests.fixtures.contents import STOCK
from tests.integrations.conftest import fresh_accelerate  # noqa: F401
from tests.support.depth import THOROUGH
from tests.support.processes import ROOT, environment
from tests.support.versions import is_older

for name in ("transformers", "accelerate", "lightning"):
    pytest.importorskip(name)

pytestmark = pytest.mark.filterwarnings("ignore")
PAGES = {
    path.relative_to(ROOT).as_posix(): path.read_text()
    for path in (ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md")))
}
BLOCK = re.compile(r"^```(python|sh)\n(.*?)^```", re.MULTILINE | re.DOTALL)


@contextlib.contextmanager
def servers_for(text, request, monkeypatch):
    """What to put in place of each address that the page names."""
    addresses = {}
    if "s3://bucket/" in text:
        bucket = request.getfixturevalue("bucket")
        monkeypatch.setitem(fsspec.config.conf, "s3", bucket.options)
        addresses["s3://bucket/"] = bucket / ""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), http.server.SimpleHTTPRequestHandler) as web:
        threading.Thread(target=web.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield addresses | {"https://example.org": f"http://127.0.0.1:{web.server_port}"}
        finally:
            web.shutdown()


def run_commands(text, cli):
    lines = text.replace("\\\n", " ").splitlines()
    # Each launch takes seconds.
    for line in lines[:1] if not THOROUGH and all(each.startswith("torchrun") for each in lines) else lines:
        program, *arguments = shlex.split(line, comments=True) or ["#"]
        if program == "safeckpt" and arguments[0] != "run":  # which replaces its process
            expected = re.search(r"# exits with (\d)", line)
            assert cli(*arguments).status == int(expected[1] if expected else 0), line
        elif "make" in (program, *arguments):
            target = arguments[arguments.index("make") + 1 if "make" in arguments else 0]
            assert f"\n{target}:" in (ROOT / "Makefile").read_text()
        elif program == "pip":  # which `make wheel-check` runs
            extras = re.fullmatch(r"install \.(?:\[(.*)\])?", " ".join(arguments))[1]
            assert all(f"\n{x} = [" in (ROOT / "pyproject.toml").read_text() for x in re.findall(r"\w+", extras or ""))
        elif program != "#":
            tools = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
            variables = environment(PATH=tools, PET_LOCAL_ADDR="127.0.0.1")
            done = subprocess.run(["bash", "-ec", line], env=variables, capture_output=True, text=True, timeout=300)
            assert done.returncode == 0, f"{line}\n{done.stdout[-3000:]}{done.stderr[-3000:]}"


def code_of(page):
    return "".join(text for _, text in BLOCK.findall(PAGES[page]))


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, marks=[pytest.mark.s3] * ("s3://" in code) + [pytest.mark.hub] * ("hf://" in code))
        for page in PAGES
        if (code := code_of(page))
    ],
)
def test_its_code_runs(page, tmp_path, request, monkeypatch, cli):
    if "fully_shard" in code_of(page) and is_older("torch", "2.7"):
        pytest.skip("this torch cannot step FSDP2 on a CPU")
    monkeypatch.chdir(tmp_path)
    if "runs/zero" in code_of(page):  # which takes DeepSpeed and several ranks to write
        shutil.copytree(STOCK / "zero3", "runs/zero")
    monkeypatch.setenv("ACCELERATE_USE_CPU", "true")
    monkeypatch.setitem(sys.modules, "example", module := types.ModuleType("example"))
    with servers_for(code_of(page), request, monkeypatch) as addresses:
        for language, text in BLOCK.findall(PAGES[page]):
            text = functools.reduce(lambda text, pair: text.replace(*pair), addresses.items(), text)
            if language == "sh":
                run_commands(text, cli)
            elif script := re.match(r"# (\w+\.py)\n", text):
                Path(script[1]).write_text(text)
                assert script[1] in code_of(page).replace(script[0], ""), "no command runs this script"
            else:
                exec(compile(text, page, "exec"), vars(module))


@pytest.mark.parametrize("page", [page for page in PAGES if page.startswith("docs/guides/")])
def test_a_guide_opens_with_code(page):
    assert re.search(r"^```python", re.split(r"^## ", PAGES[page], maxsplit=1, flags=re.MULTILINE)[0], re.MULTILINE)


def test_the_api_page_has_every_public_name_with_its_arguments():
    page = PAGES["docs/reference/api.md"]
    rows = dict(re.findall(r"^\| \[`([\w.]+)`\]\(.*?\)`\((.*?)\)`", page, re.MULTILINE))
    assert [name for name in safeckpt.__all__ if name not in rows and f"`{name}`" not in page] == []
    for name, listed in rows.items():
        parameters = inspect.signature(pkgutil.resolve_name(f"safeckpt.{name}")).parameters
        own = [each for each in parameters if not each.startswith(("pickle_", "_", "weights_only"))]
        assert re.findall(r"\w+", listed) == own


@pytest.mark.parametrize("page", PAGES)
def test_its_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", PAGES[page]):
        path = (ROOT / page).parent / target if target else ROOT / page
        headings = re.findall(r"^#+ (.*)", re.sub(r"(?ms)^```.*?^```", "", path.read_text()), re.MULTILINE)
        assert anchor in ("", *(re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings))


def test_the_errors_page_quotes_real_messages():
    sources = (ast.parse(path.read_text()) for path in (ROOT / "src").rglob("*.py"))
    texts = [node.value for tree in sources for node in ast.walk(tree) if isinstance(node, ast.Constant)]
    ours = PAGES["docs/reference/errors.md"].split("\n## ", 2)[2]  # the first table has other libraries'
    quoted = [
        each for cell in re.findall(r"^\| (`.*?`) \|", ours, re.MULTILINE) for each in re.findall("`(.*?)`", cell)
    ]
    assert quoted and [each for each in quoted if not any(each in str(text) for text in texts)] == []


def test_the_architecture_page_names_real_files():
    named = re.findall(r"`([\w/]+\.py)`", PAGES["docs/architecture.md"])
    assert named and [name for name in named if not any((ROOT / "src/safeckpt").rglob(name))] == []

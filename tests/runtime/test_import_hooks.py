import importlib.machinery
import importlib.util
import sys

import pytest

from safeckpt.runtime.import_hooks import when_imported


@pytest.fixture
def name(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "late_comer.py").write_text("import os\nvalue = 1 // int(os.environ.get('DIVISOR', 1))")
    yield "late_comer"
    sys.modules.pop("late_comer", None)


def test_it_runs_once_after_the_import_and_leaves_no_trace(name):
    seen = []
    when_imported(name, lambda module: seen.append(module.value))
    assert importlib.util.find_spec(name).origin.endswith(".py") and not seen
    module = importlib.import_module(name)
    assert type(module.__loader__) is type(module.__spec__.loader) is importlib.machinery.SourceFileLoader
    importlib.reload(module)
    when_imported(name, seen.append)
    assert seen == [1, module]


def test_it_outlasts_a_failed_import(name, monkeypatch):
    seen = []
    when_imported(name, seen.append)
    monkeypatch.setenv("DIVISOR", "0")
    with pytest.raises(ZeroDivisionError):
        importlib.import_module(name)
    monkeypatch.delenv("DIVISOR")
    assert [importlib.import_module(name)] == seen


def test_it_works_beside_wrapt(name):
    seen = []
    when_imported(name, seen.append)
    pytest.importorskip("wrapt").register_post_import_hook(seen.append, name)
    assert [importlib.import_module(name)] * 2 == seen

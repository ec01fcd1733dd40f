import threading

import safeckpt
from tests.support.processes import python, run
from tests.support.runs import save_steps


def test_a_root_with_no_checkpoint(tmp_path):
    (tmp_path / "checkpoint-best").mkdir()
    assert safeckpt.latest(tmp_path) is None
    assert safeckpt.latest(tmp_path / "absent") is None


def test_steps_are_numbers_and_torch_is_not_needed(tmp_path):
    save_steps(tmp_path, [9, 10])
    code = "import sys, safeckpt; print(safeckpt.latest(sys.argv[1])); assert 'torch' not in sys.modules"
    assert run(python(code, tmp_path)).strip() == str(tmp_path / "checkpoint-10")


def test_it_keeps_up_with_a_live_run(tmp_path, caplog):
    save_steps(tmp_path, [0])
    options = {"keep_last": 1, "signals": ()}
    writer = threading.Thread(target=save_steps, args=(tmp_path, range(1, 100)), kwargs=options)
    writer.start()
    seen = []
    while writer.is_alive():
        seen.append(int(safeckpt.latest(tmp_path).rpartition("-")[2]))
    assert seen == sorted(seen)
    assert len(set(seen)) > 1
    assert not caplog.records

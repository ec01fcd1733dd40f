import os

import pytest

from safeckpt.runs.named_dir import NamedDir
from tests.support.processes import python, run


@pytest.mark.parametrize("next_name", ["step_1", "step_2"])
def test_what_a_killed_save_or_conversion_left_goes_with_the_next_of_any_name(tmp_path, next_name):
    code = """
        import os, sys
        from safeckpt.runs.named_dir import NamedDir
        with (folder := NamedDir(sys.argv[1], work_beside=True)).locked():
            os.mkdir(os.path.join(folder.committer.begin(0), "half written"))
            os._exit(0)
    """
    with (live := NamedDir(str(tmp_path / "live"))).locked():
        staged = live.committer.begin(0)
        run(python(code, tmp_path / "step_1"))
        assert len(os.listdir(tmp_path)) == 2
        with NamedDir(str(tmp_path / next_name)).locked():
            pass
        assert os.listdir(tmp_path) == [".safeckpt-live"] and os.path.isdir(staged)

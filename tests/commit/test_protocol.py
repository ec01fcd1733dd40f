"""What holds for every committer."""

import uuid

import pytest

import safeckpt
from safeckpt.storage import fs
from safeckpt.training import writing
from tests.support.runs import resumed, save_steps, small_state


@pytest.fixture(params=["disk", "store"])
def root(request, tmp_path):
    return str(tmp_path) if request.param == "disk" else f"memory://{uuid.uuid4()}"


@pytest.mark.parametrize("step", [1, 2])
def test_a_save_that_loses_a_file_before_its_commit_is_not_published(root, monkeypatch, step):
    def lose_a_file(committer, staged, real=writing.commit):
        fs.remove(fs.join(staged.folder, "model.safetensors"))
        real(committer, staged)

    save_steps(root, [1])
    monkeypatch.setattr(writing, "commit", lose_a_file)
    with pytest.raises(safeckpt.CorruptCheckpointError, match=r"model\.safetensors"):
        save_steps(root, [step], keep_last=1)
    assert resumed(root) == (1, 1)


def test_another_tools_folder_in_the_way_is_quarantined_whole(root):
    with safeckpt.Checkpointer(root, small_state(1)) as ckpt:
        ckpt.resume()
        safeckpt.save({"other": 7}, f"{root}/checkpoint-1/")
        ckpt.save(1)
    assert resumed(root) == (1, 1)
    assert safeckpt.load(f"{root}/set-aside/checkpoint-1") == {"other": 7}

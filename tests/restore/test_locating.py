from types import SimpleNamespace

import pytest
import torch

import safeckpt
from tests.support.compare import assert_same
from tests.support.models import Tied, snapshot


@pytest.mark.parametrize("key", ["model", "state_dict", "module", "model_state_dict", "anything"])
def test_weights_beside_other_entries(path, key):
    saved, target = Tied(), Tied()
    optimizer = torch.optim.AdamW(saved.parameters())
    torch.save({"epoch": 3, "optimizer": optimizer.state_dict(), "run": {key: saved.state_dict()}}, path)
    safeckpt.load_into(target, path)
    assert_same(snapshot(target), snapshot(saved))


def test_where_two_fit_the_error_names_both_and_entry_chooses(path):
    model, ema, target = Tied(), Tied(), Tied()
    without_tie = {name: value for name, value in model.state_dict().items() if name != "head.weight"}
    safeckpt.save({"model": without_tie, "ema": ema}, path)
    with pytest.raises(safeckpt.MismatchError, match=r"'model', 'ema' all fit.*entry='model'"):
        safeckpt.load_into(target, path)
    safeckpt.load_into(target, path, entry="ema")
    assert_same(snapshot(target), snapshot(ema))
    with pytest.raises(safeckpt.MismatchError, match=r"no entry 'emma'.*Did you mean 'ema'"):
        safeckpt.load_into(target, path, entry="emma")


def test_shapes_tell_a_student_from_its_teacher(path):
    student, target = Tied(2), Tied(2)
    safeckpt.save({"teacher": Tied(8), "student": student}, path)
    safeckpt.load_into(target, path)
    assert_same(snapshot(target), snapshot(student))


def test_an_average_is_not_taken_just_because_the_weights_have_a_prefix(path):
    safeckpt.save({"state_dict": torch.nn.ModuleDict({"model": Tied()}), "ema": Tied()}, path)
    with pytest.raises(safeckpt.MismatchError, match=r"'ema', 'state_dict.model' all fit"):
        safeckpt.load_into(Tied(), path)


def save_run(root, **state):
    with safeckpt.Checkpointer(root, state | {"step": 1}) as ckpt:
        ckpt.save(1)
    return root / "checkpoint-1"


def test_a_runs_folder_gives_the_entry_that_fits(tmp_path, caplog):
    model, critic, probe = Tied(), Tied(6), torch.nn.Linear(2, 2)
    folder = save_run(tmp_path, model=model, critic=critic, nets=SimpleNamespace(probe=probe))
    for saved, target in ((model, Tied()), (critic, Tied(6)), (probe, torch.nn.Linear(2, 2))):
        safeckpt.load_into(target, folder)
        assert_same(snapshot(target), snapshot(saved))
    assert not caplog.text
    safeckpt.load_into(target, folder, entry="nets.probe")


def test_of_two_that_fit_a_runs_folder_gives_the_model_and_names_the_other(tmp_path, caplog):
    folder = save_run(tmp_path, model=(model := Tied()), ema=Tied())
    safeckpt.load_into(target := Tied(), folder)
    assert_same(snapshot(target), snapshot(model))
    assert "entry='ema'" in caplog.text
    (folder / "state/ema.safetensors").unlink()
    safeckpt.load_into(target := Tied(), folder)
    assert_same(snapshot(target), snapshot(model))

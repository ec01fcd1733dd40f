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

import dataclasses
import os
import pickle

import pytest
import torch

import safeckpt
from tests.support.compare import assert_same
from tests.support.files import flip
from tests.support.models import Tied
from tests.support.processes import python, run


@dataclasses.dataclass(slots=True)
class Config:
    width: int = 3
    activation: object = torch.nn.ReLU


class Marks:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_only_that_one_option_runs_a_pickles_code(path, tmp_path, cli):
    torch.save({"w": torch.ones(1), "code": Marks(tmp_path / "ran")}, path)
    assert "<unreadable>" in cli("inspect", path).out
    for call in (("diff", path, path), ("convert", path, tmp_path / "new")):
        status, _, err = cli(*call)
        assert status == 2 and "--trust-pickle" in err
    status, out, _ = cli("verify", path)
    assert status == 0 and "Only its CRCs" in out and os.listdir(tmp_path) == [path.name]
    assert cli("convert", path, tmp_path / "new", "--trust-pickle").status == 0 and (tmp_path / "ran").exists()


def plain_pickle(state, path):
    path.write_bytes(pickle.dumps(state))


@pytest.mark.parametrize(
    "write",
    [
        torch.save,
        plain_pickle,
        lambda *both: torch.save(*both, pickle_protocol=5),
        lambda *both: torch.save(*both, _use_new_zipfile_serialization=False),
    ],
)
def test_modules_become_their_state_and_other_objects_their_attributes(path, tmp_path, write, caplog):
    write({"model": (model := Tied()), "config": Config()}, path)
    safeckpt.convert(path, tmp_path / "new", trust_pickle=True)
    config = {"width": 3, "activation": "torch.nn.modules.activation.ReLU"}
    assert_same(safeckpt.load(tmp_path / "new"), {"model": model.state_dict(), "config": config})
    assert "'config'" in caplog.text


def test_the_classes_of_a_script_that_is_gone(path, tmp_path, caplog):
    code = """
        import sys, torch
        class Net(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.layer = torch.nn.Linear(2, 2)
        class Settings(dict):
            pass
        torch.save({"net": (net := Net()), "settings": Settings(rate=0.5), "expected": net.state_dict()}, sys.argv[1])
    """
    run(python(code, path))
    safeckpt.convert(path, tmp_path / "new", trust_pickle=True)
    loaded = safeckpt.load(tmp_path / "new")
    assert_same([loaded["net"], loaded["settings"]], [loaded["expected"], {"rate": 0.5}])
    assert "'__main__.Net', '__main__.Settings' cannot be imported" in caplog.text


def test_what_cannot_be_saved_can_be_left_out(path, tmp_path):
    config = Config()
    config.width = [config]
    torch.save({"model": (weights := Tied().state_dict()), "config": config}, path)
    with pytest.raises(safeckpt.UnsupportedValueError, match="choose an entry"):
        safeckpt.convert(path, tmp_path / "new", trust_pickle=True)
    safeckpt.convert(path, tmp_path / "new", trust_pickle=True, entry="model")
    assert_same(safeckpt.load(tmp_path / "new"), weights)
    flip(path, 200)
    with pytest.raises(safeckpt.CorruptCheckpointError):
        safeckpt.convert(path, tmp_path / "other", trust_pickle=True, entry="model")


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torchscript(path, tmp_path):
    torch.jit.trace(model := torch.nn.Linear(2, 2), torch.ones(2)).save(str(path))
    safeckpt.convert(path, tmp_path / "new", trust_pickle=True)
    assert_same(dict(safeckpt.load(tmp_path / "new")), dict(model.state_dict()))

import inspect
import logging
import os
import pickle

import pytest
import torch

import safeckpt
from safeckpt.api import saving
from tests.support.compare import assert_same
from tests.support.files import flip
from tests.support.processes import python, run


@pytest.mark.parametrize(("ours", "theirs"), [(safeckpt.save, torch.save), (safeckpt.load, torch.load)])
def test_torchs_arguments_are_accepted_in_their_places(ours, theirs):
    def positional(function):
        return [p.name for p in inspect.signature(function).parameters.values() if p.kind is p.POSITIONAL_OR_KEYWORD]

    assert positional(ours) == positional(theirs)
    assert set(inspect.signature(theirs).parameters) <= set(inspect.signature(ours).parameters)


def test_torchs_arguments_change_nothing(path):
    safeckpt.save(torch.ones(1), path)
    plain = path.read_bytes()
    safeckpt.save(torch.ones(1), path, pickle, 4, _use_new_zipfile_serialization=False)
    assert path.read_bytes() == plain
    assert_same(safeckpt.load(path, "cpu", pickle, weights_only=False, mmap=True, encoding="latin1"), torch.ones(1))
    with pytest.raises(TypeError, match="map_locaton"):
        safeckpt.load(path, map_locaton="cpu")


def test_a_torch_extension_works_and_is_mentioned_once(tmp_path, caplog):
    saving._mention_torch_load.cache_clear()
    with caplog.at_level(logging.WARNING, "safeckpt"):
        for name in ("a.pt", "b.pth", "c.bin"):
            safeckpt.save(name, tmp_path / name)
            assert safeckpt.load(tmp_path / name) == name
    assert caplog.text.count("torch.load will not read") == 1


def test_paths_in_every_form(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    safeckpt.save(1, "~/模型 é")
    assert safeckpt.load("模型 é") == safeckpt.load(os.fsencode(tmp_path / "模型 é")) == 1
    with pytest.raises(FileNotFoundError, match="absent"):
        safeckpt.load("absent")


def test_errors_cross_process_boundaries(path):
    safeckpt.save(torch.ones(1), path)
    flip(path, -1)
    with pytest.raises(safeckpt.CheckpointError) as caught:
        safeckpt.load(path)
    assert repr(pickle.loads(pickle.dumps(caught.value))) == repr(caught.value)


def test_every_public_name_exists_and_none_imports_a_framework():
    code = """
        import sys, safeckpt
        assert "torch" not in sys.modules
        assert all(hasattr(safeckpt, name) for name in safeckpt.__all__) and not hasattr(safeckpt, "sav")
        print(sorted({"transformers", "accelerate", "lightning", "deepspeed", "omegaconf"} & set(sys.modules)))
    """
    assert run(python(code)).strip() == "[]"

import sys

import pytest
from omegaconf import OmegaConf

import safeckpt


@pytest.fixture
def config():
    return OmegaConf.create({"lr": 0.1, "data": "???", "model": {"rate": "${lr}", "sizes": [1, 2]}})


def test_interpolations_missing_values_and_flags_survive(round_trip, config):
    OmegaConf.set_struct(config, True)
    loaded = round_trip({"cfg": config})["cfg"]
    assert type(loaded) is type(config)
    assert OmegaConf.is_struct(loaded) and OmegaConf.is_missing(loaded, "data")
    loaded.lr = 0.5
    assert loaded.model.rate == 0.5


def test_part_of_a_config_keeps_the_values_it_refers_to(round_trip, config):
    assert round_trip(config.model).rate == 0.1
    assert round_trip(config.model.sizes) == OmegaConf.create([1, 2])


def test_nothing_is_resolved_and_nested_flags_survive(round_trip, path, monkeypatch):
    monkeypatch.setenv("SECRET", "hunter2")
    config = OmegaConf.create({"data": {"name": "Y", "prompt": r"Hello \${name}", "token": "${oc.env:SECRET}"}})
    OmegaConf.set_struct(config, True)
    OmegaConf.set_struct(config.data, False)
    loaded = round_trip(config.data)
    assert (loaded.prompt, loaded.token, OmegaConf.is_struct(loaded)) == ("Hello ${name}", "hunter2", False)
    assert b"hunter2" not in path.read_bytes()


def test_without_omegaconf_the_error_says_what_to_install(path, config, monkeypatch):
    safeckpt.save({"cfg": config}, path)
    monkeypatch.setitem(sys.modules, "omegaconf", None)
    with pytest.raises(safeckpt.UnsupportedValueError, match=r"'cfg'.*pip install omegaconf"):
        safeckpt.load(path)

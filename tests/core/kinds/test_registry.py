import datetime

import pytest
import torch

import safeckpt
from safeckpt.core.kinds import registry


class Meter:
    def __init__(self, total):
        self.total = total


class Moved(Meter):
    pass


@pytest.fixture(autouse=True)
def empty_registry(monkeypatch):
    def clear():
        monkeypatch.setattr(registry, "_by_type", {})
        monkeypatch.setattr(registry, "_by_name", {})

    clear()
    return clear


def test_refusal_shows_the_call_that_mends_it(path, round_trip):
    state = {"meters": [Meter(torch.ones(2))]}
    with pytest.raises(safeckpt.UnsupportedValueError, match=r"'meters.0'.*safeckpt.register\(Meter, to_state="):
        safeckpt.save(state, path)
    safeckpt.register(Meter, to_state=lambda meter: meter.total, from_state=Meter)
    (meter,) = round_trip(state)["meters"]
    assert type(meter) is Meter and meter.total.tolist() == [1, 1]


def test_a_name_outlives_a_move(path, empty_registry):
    safeckpt.register(Meter, vars, lambda state: Meter(**state), name="meter")
    safeckpt.save({"m": Meter(3)}, path)
    empty_registry()
    with pytest.raises(safeckpt.UnsupportedValueError, match=r"'m'.*name='meter'"):
        safeckpt.load(path)
    safeckpt.register(Moved, vars, lambda state: Moved(**state), name="meter")
    assert type(safeckpt.load(path)["m"]) is Moved


def test_a_subclass_is_not_saved_as_its_base(path):
    safeckpt.register(Meter, vars, lambda state: Meter(**state))
    with pytest.raises(safeckpt.UnsupportedValueError, match="Moved"):
        safeckpt.save(Moved(1), path)


def test_a_failing_from_state_is_not_blamed_on_the_file(path):
    safeckpt.register(Meter, vars, lambda state: state["absent"])
    safeckpt.save({"m": Meter(1)}, path)
    with pytest.raises(safeckpt.UnsupportedValueError, match=r"'m'.*from_state.*absent") as caught:
        safeckpt.load(path)
    assert isinstance(caught.value.__cause__, KeyError)


def test_to_state_that_returns_its_argument_is_a_cycle(path):
    safeckpt.register(Meter, lambda meter: meter, Meter)
    with pytest.raises(safeckpt.UnsupportedValueError, match="cycle"):
        safeckpt.save(Meter(1), path)


def test_a_registered_object_may_be_a_part_of_several_values(round_trip):
    class Zone(datetime.tzinfo):
        pass

    safeckpt.register(Zone, lambda _: None, lambda _: Zone())
    zone = Zone()
    start, end = round_trip([datetime.datetime(2024, 1, day, tzinfo=zone) for day in (1, 2)])
    assert type(start.tzinfo) is Zone and start.tzinfo is end.tzinfo


def test_a_failing_to_state_is_named_by_path(path):
    safeckpt.register(Meter, lambda meter: meter.absent, Meter)
    with pytest.raises(safeckpt.UnsupportedValueError, match=r"'m'.*to_state.*absent"):
        safeckpt.save({"m": Meter(1)}, path)


def test_bad_registrations():
    safeckpt.register(Meter, vars, Meter, name="taken")
    with pytest.raises(ValueError, match="already registered"):
        safeckpt.register(Moved, vars, Moved, name="taken")
    with pytest.raises(ValueError, match="built into"):
        safeckpt.register(dict, list, dict)
    with pytest.raises(TypeError, match="a class and two functions"):
        safeckpt.register(Meter(1), vars, Meter)

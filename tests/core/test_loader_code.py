"""What a look at an object's loader shows."""

import copy

import pytest

from safeckpt.core import loader_code

SEEN = []


class Reads:
    def state_dict(self):
        return {"step": 1, "written_only": 2}

    def load_state_dict(self, state):
        self._take(copy.deepcopy(state))

    def _take(self, state):
        self.step = state["step"]


class Extends(Reads):
    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.more = [state[key] for key in ("a", "b")]


class Overrides(Reads):
    def load_state_dict(self, state):
        self.other = state["other"]


class WritesAGlobal(Reads):
    def _take(self, state):
        SEEN.append(state)


class WritesAFile(Reads):
    def _take(self, state):
        with open(self.path, "w") as file:
            file.write(state["step"])


@pytest.mark.parametrize(("cls", "keys"), [(Reads, {"step"}), (Extends, {"step", "a", "b"}), (Overrides, {"other"})])
def test_keys_are_those_of_the_code_that_would_run(cls, keys):
    assert loader_code.keys_read_by([cls()]) == keys


@pytest.mark.parametrize(
    ("cls", "expected"), [(Reads, True), (Extends, True), (WritesAGlobal, False), (WritesAFile, False)]
)
def test_a_loader_that_reaches_outside_its_object_is_told_apart(cls, expected):
    assert loader_code.is_self_contained([cls()]) is expected

import pytest

import safeckpt
from tests.support.accelerators import SafeCheckpointPlugin, accelerate, automatic
from tests.support.compare import assert_same
from tests.support.incremental import UNCHANGED, copies_in, mostly_frozen, step_once, weights_of


def prepared(seed, **settings):
    accelerator = accelerate.Accelerator(cpu=True, **settings)
    plugin, state = SafeCheckpointPlugin(incremental=True, background=True).attach(accelerator), mostly_frozen(seed)
    return accelerator, plugin, dict(zip(state, accelerator.prepare(*state.values()), strict=True))


@pytest.mark.parametrize("is_automatic", [False, True])
def test_folders_share_with_those_of_the_same_kind_of_name_also_after_a_restart(tmp_path, is_automatic):
    def folder(number):
        return None if is_automatic else tmp_path / "checkpoints" / f"step_{number}"

    settings, weights = lambda: automatic(tmp_path) if is_automatic else {}, None
    for numbers in (range(9), range(9, 12)):
        accelerator, plugin, state = prepared(numbers[0], **settings())
        if weights is not None:
            accelerator.load_state(folder(8))
            assert_same(weights_of(state), weights)
        for number in numbers:
            step_once(state)
            accelerator.save_state(folder(number))
        plugin.detach()
        weights = weights_of(state)
    assert copies_in(tmp_path / "checkpoints") == [[0, 2, 4, 6, 8, 10], [1, 3, 5, 7, 9, 11]]


def test_a_folder_that_is_saved_again_shares_with_itself_and_not_with_another(tmp_path):
    accelerator, plugin, state = prepared(0)
    inodes = {"last": set(), "best": set()}
    for name in ["last", "best"] * 3:
        step_once(state)
        accelerator.save_state(tmp_path / name)
        accelerator.save_model(state["model"], tmp_path / name)
        plugin.wait()
        inodes[name].add((tmp_path / name / UNCHANGED).stat().st_ino)
        assert safeckpt.verify(tmp_path / name).ok
    assert len(inodes["last"]) == len(inodes["best"]) == 1 and inodes["last"] != inodes["best"]
    assert_same(dict(safeckpt.load(tmp_path / "best")["model"]), weights_of(state))


def test_names_that_go_round_never_share_with_the_save_before(tmp_path):
    accelerator, plugin, state = prepared(0)
    inodes = []
    for number in range(8):
        step_once(state)
        path = accelerator.save_state(tmp_path / f"slot_{number % 3}")
        plugin.wait()
        inodes.append((path / UNCHANGED).stat().st_ino)
    assert inodes == inodes[:2] * 4 and inodes[0] != inodes[1]

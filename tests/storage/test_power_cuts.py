"""Old or new at every moment, and new once the save has returned."""

import itertools
import os
import shutil
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

import safeckpt
from safeckpt.distributed.rank_groups import DEFAULT_TIMEOUT
from safeckpt.runs.named_dir import NamedDir
from safeckpt.runs.retention import Retention
from safeckpt.runs.run_dir import RunDir
from safeckpt.storage.common import syscalls
from safeckpt.training.request import SaveRequest
from safeckpt.training.run import Run, RunOptions
from tests.support.power_cuts import Recording, failing, intercepted, lay_out
from tests.support.runs import resumed, save_steps, set_value, small_state, steps_in

OLD, NEW = 1, 2


class Scenario(NamedTuple):
    prepare: object
    save: object
    read: object
    before: object = OLD


def weights(value):
    return {name: torch.full((8,), value) for name in "ab"}


def read_weights(path):
    try:
        (value,) = {number for tensor in safeckpt.load(path).values() for number in tensor.tolist()}
    except FileNotFoundError:
        return None
    except safeckpt.CorruptCheckpointError as error:
        if "shards but no index" not in str(error):  # which is all that a first save can leave
            raise
        return None
    return value


def overwrite(name, old, new):
    return Scenario(
        lambda top: old is None or safeckpt.save(weights(OLD), f"{top}/{name}", **old),
        lambda top: safeckpt.save(weights(NEW), f"{top}/{name}", **new),
        lambda top: read_weights(top / name),
        None if old is None else OLD,
    )


def read_run(top):
    root = top / "run"
    for step in steps_in(root) if root.exists() else ():
        assert safeckpt.verify(root / f"checkpoint-{step}").ok
    newest = safeckpt.latest(root)
    seen = newest and safeckpt.load(newest)["model"]["bias"][0].item()
    _, value = resumed(root)
    assert value == (seen or -1)
    assert not [path for path in root.iterdir() if not path.name.startswith("checkpoint-")]
    return seen


def save_step_again(top):
    state = small_state()
    with safeckpt.Checkpointer(top / "run", state) as ckpt:
        set_value(state, NEW)
        ckpt.save(OLD)


def save_step_again_without_exchange(top):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(syscalls, "exchange", lambda *_: False)
        save_step_again(top)


def begin_run(top):
    save_steps(top / "run", [OLD])


def save_as_adapters_do(folder, value):
    """With a file of a hook's beside the entries."""
    with Run(RunOptions(False, DEFAULT_TIMEOUT, None)) as run:
        run.open(folder)
        with run.saving(value) as staged:
            Path(staged, "note").write_text(str(value))
            run.commit(SaveRequest({"model": weights(value)}), Retention(keep_last=1))


def save_named(top, value):
    save_as_adapters_do(NamedDir(top / "last"), value)


def save_in_framework(top, value):
    save_as_adapters_do(RunDir(str(top), framework_folder=str(top)), value)


def read_framework(top):
    assert all(safeckpt.verify(path).ok for path in top.glob("checkpoint-*"))
    return safeckpt.load(safeckpt.latest(top))["model"]["a"][0].item()


def read_named(top):
    if not (top / "last").exists():
        return None
    assert safeckpt.verify(top / "last").ok
    value = safeckpt.load(top / "last")["model"]["a"][0].item()
    with NamedDir(top / "last").locked():  # which finishes what was begun
        pass
    assert safeckpt.verify(top / "last").ok and (top / "last/note").read_text() == str(value)
    return value


def save_incrementally(top, steps, keep_last):
    """The last step's value is NEW, and that of the others OLD."""
    state = small_state()
    state["model"].register_buffer("table", torch.arange(17_000.0))
    with safeckpt.Checkpointer(top / "run", state, incremental=True, keep_last=keep_last) as ckpt:
        ckpt.resume()
        for step in steps:
            set_value(state, NEW if step == 3 else OLD)
            ckpt.save(step)


def incrementally(keep_last):
    def read(top):
        assert all(safeckpt.verify(path).ok for path in top.glob("run/checkpoint-*"))
        save_incrementally(top, [], keep_last)
        assert not [path for path in (top / "run").iterdir() if not path.name.startswith("checkpoint-")]
        weights = safeckpt.load(safeckpt.latest(top / "run"))["model"]
        assert torch.equal(weights["table"], torch.arange(17_000.0))
        return weights["bias"][0].item()

    def prepare(top):
        save_incrementally(top, [1, 2], keep_last)

    return Scenario(prepare, lambda top: save_incrementally(top, [3], keep_last), read)


SHARDS = {"max_shard_size": 64}
SCENARIOS = {
    "new file": overwrite("file", None, {}),
    "file": overwrite("file", {}, {}),
    "new folder": overwrite("folder/", None, SHARDS),
    "single over single": overwrite("folder/", {}, {}),
    "single over shards": overwrite("folder/", SHARDS, {}),
    "shards over single": overwrite("folder/", {}, SHARDS),
    "shards over shards": overwrite("folder/", SHARDS, SHARDS),
    "first checkpoint": Scenario(lambda top: None, lambda top: save_steps(top / "run", [NEW]), read_run, None),
    "rotation": Scenario(begin_run, lambda top: save_steps(top / "run", [NEW], keep_last=1), read_run),
    "same step": Scenario(begin_run, save_step_again, read_run),
    "same step, in two renames": Scenario(begin_run, save_step_again_without_exchange, read_run),
}
# These also sync the name of their work folder, which only what is quarantined depends on.
OF_ADAPTERS = {
    "new named folder": Scenario(lambda top: None, lambda top: save_named(top, NEW), read_named, None),
    "named folder": Scenario(lambda top: save_named(top, OLD), lambda top: save_named(top, NEW), read_named),
    "a framework's rotation": Scenario(
        lambda top: save_in_framework(top, OLD), lambda top: save_in_framework(top, NEW), read_framework
    ),
}
# These also sync the linked file, for its count of links, which this disk does not keep.
INCREMENTAL = {f"incremental, keeping {count}": incrementally(count) for count in (1, 2)}
ALL = SCENARIOS | OF_ADAPTERS | INCREMENTAL


def prepared(scenario, top):
    top.mkdir()
    scenario.prepare(top)
    return top


def check_images(scenario, images, scratch):
    found = set()
    for image, returned in images:
        shutil.rmtree(scratch, ignore_errors=True)
        value = scenario.read(lay_out(image, scratch))
        assert value == NEW or (value == scenario.before and not returned)
        found.add(value)
    return found


@pytest.fixture(autouse=True)
def no_real_syncs(monkeypatch):
    """The disk is simulated, and the calls are still recorded."""
    monkeypatch.setattr(os, "fsync", lambda fd: None)


@pytest.mark.parametrize("name", ALL)
def test_a_power_cut_leaves_old_or_new_and_each_sync_is_needed(name, tmp_path):
    scenario = ALL[name]
    top = prepared(scenario, tmp_path / "top")
    recording = Recording(top, lambda: scenario.save(top))
    safe = list(recording.images())
    assert check_images(scenario, safe, tmp_path / "image") == {scenario.before, NEW}
    assert recording.syncs
    for sync in recording.syncs if name in SCENARIOS else ():
        with pytest.raises((AssertionError, FileNotFoundError, safeckpt.CorruptCheckpointError)):
            check_images(scenario, (new for new in recording.images(sync) if new not in safe), tmp_path / "image")


@pytest.mark.parametrize("scenario", ALL.values(), ids=ALL)
def test_a_failure_of_any_call_leaves_old_or_new(scenario, tmp_path):
    outcomes = set()
    for number in itertools.count():
        top = prepared(scenario, tmp_path / str(number))
        with failing(number) as failed:
            try:
                scenario.save(top)
                raised = False
            except OSError:
                raised = True
        value = scenario.read(top)
        assert value == NEW or (value == scenario.before and raised), failed
        if not failed:
            break
        outcomes.add(value)
        scenario.save(top)
        assert scenario.read(top) == NEW
    assert outcomes == {scenario.before, NEW}


@pytest.mark.parametrize("name", INCREMENTAL)
def test_the_incremental_scenarios_do_link_a_file(name, tmp_path):
    top, calls = prepared(ALL[name], tmp_path / "top"), []
    with intercepted(lambda name, _, call: calls.append(name) or call()):
        ALL[name].save(top)
    assert calls.count("link") == 1

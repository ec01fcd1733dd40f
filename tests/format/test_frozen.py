"""Checkpoints that format 1 wrote. Every release must open them, so a failure here is never mended in the fixture."""

import json
import shutil

import pytest
import torch
import xxhash

import safeckpt
from safeckpt.core import kinds
from tests.fixtures import contents
from tests.fixtures.contents import FORMAT_1
from tests.support.compare import assert_same, shares_memory
from tests.support.files import forge, forge_manifest, split, stock_tensors

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
RUNS = pytest.mark.parametrize("name", ["run", "two-ranks"])


def test_the_fixtures_are_as_they_were_written():
    files = sorted(path for path in FORMAT_1.rglob("*") if path.is_file())
    assert xxhash.xxh3_64_hexdigest(b"".join(path.read_bytes() for path in files)) == "a0365d964510de42"


def test_every_kind_of_value():
    with contents.allowing_classes():
        found, expected = safeckpt.load(FORMAT_1 / "values.safetensors"), contents.every_kind()
    assert list(found) == list(expected)
    base, tie, view = found["sharing"].values()
    assert base is tie and shares_memory(base, view) and found["shared"][0] is found["shared"][1]
    assert [each.stride() for each in found["layouts"]] == [each.stride() for each in expected["layouts"]]
    expected["training"] = {name: each.state_dict() for name, each in expected["training"].items()}
    for state in (found, expected):
        python, legacy, numpy, ours = state["generators"]
        state["generators"] = python.random(), legacy.rand(), numpy.random(), torch.rand(1, generator=ours)
        state["wrapping"] = type(state["wrapping"]).__name__, state["wrapping"].inner
        state["jagged"] = state["jagged"].values(), state["jagged"].offsets()
        state["config"] = repr(state["config"]), state["config"].b
        state["training"]["optimizer"] = state["training"]["optimizer"]["param_groups"][0]["lr"]
    assert_same(found, expected)


def test_the_kinds_that_came_later():
    found = safeckpt.load(path := contents.RECORDS / "values.safetensors")
    assert found["settings"].activation is torch.nn.functional.gelu and found["options"].width == 3
    assert found["settings"].optimizer([torch.ones(1)]).defaults["lr"] == 0.5
    target = contents.records()["training"]
    scale, after = target["optimizer"].param_groups[0]["params"][1], target["scheduler"].after
    scale.data.zero_()
    after.gamma = 0.0
    safeckpt.load_into(target, path, entry="training")
    assert torch.equal(scale, contents.ramp(3)) and target["scheduler"].after is after and after.gamma == 0.5


def test_no_kind_is_without_a_fixture():
    files = FORMAT_1.parent.glob("*/values.safetensors")
    tree = "".join(split(file)[0]["__metadata__"]["safeckpt.tree"] for file in files)
    tags = (*kinds.BY_TAG, "optimizer", "view", "ref", "blob", "stateful", "unnamed")
    assert [tag for tag in tags if f'["{tag}"' not in tree] == []


def test_shards():
    expected = contents.network().state_dict()
    assert_same(found := safeckpt.load(FORMAT_1 / "shards"), expected)
    assert found["3.weight"] is found["0.weight"]
    shards = [stock_tensors(path) for path in (FORMAT_1 / "shards").glob("*.safetensors")]
    assert len(shards) > 1 and {name for shard in shards for name in shard} == set(expected)


def test_an_incremental_checkpoint():
    path = safeckpt.latest(contents.INCREMENTAL)
    assert safeckpt.verify(path).ok and len(safeckpt.inspect(path).files) == 2
    assert_same(found := safeckpt.load(path)["model"], contents.with_a_table().state_dict())
    assert found["3.weight"] is found["0.weight"]


@RUNS
def test_a_run_resumes(tmp_path, name):
    shutil.copytree(FORMAT_1 / name, root := tmp_path / name)
    assert safeckpt.verify(path := safeckpt.latest(root)).ok and safeckpt.inspect(path).metrics == {"loss": 0.5}
    state, expected = contents.run_state(contents.network()), contents.trained(contents.run_state(contents.network()))
    with safeckpt.Checkpointer(root, state) as ckpt:
        assert ckpt.resume() == contents.STEP
        assert torch.initial_seed() == 5 and state["best"] == 0.25
    assert_same(state["model"].state_dict(), expected["model"].state_dict())
    assert_same(state["optimizer"].state_dict()["state"], expected["optimizer"].state_dict()["state"])
    assert state["scheduler"].get_last_lr() == [0.125] == [state["optimizer"].param_groups[0]["lr"]]
    assert [batch.tolist() for batch in state["data"]] == ([[4, 5], [6, 7]] if name == "run" else [])


@pytest.mark.parametrize("read", [safeckpt.load, safeckpt.inspect, safeckpt.verify])
def test_a_newer_file_is_refused_and_not_called_damaged(path, read):
    def from_the_future(header):
        header["__metadata__"] |= {"safeckpt.version": "2", "safeckpt.records": "another form"}
        header["new"] = {"dtype": "F2"}

    shutil.copy(FORMAT_1 / "values.safetensors", path)
    forge(path, from_the_future)
    with pytest.raises(safeckpt.CheckpointError, match=r"format version '2'.*Upgrade safeckpt") as raised:
        read(path)
    assert type(raised.value) is safeckpt.CheckpointError


@RUNS
def test_a_newer_checkpoint_is_neither_passed_over_nor_moved(tmp_path, name):
    for step in (2, 3):
        shutil.copytree(FORMAT_1 / name / "checkpoint-2", tmp_path / f"checkpoint-{step}")
    manifest = json.loads((tmp_path / "checkpoint-3" / "safeckpt_manifest.json").read_text())
    forge_manifest(tmp_path / "checkpoint-3", manifest | {"version": 2, "step": 3, "files": "another form"})
    with safeckpt.Checkpointer(tmp_path, contents.run_state(contents.network()), keep_last=1) as ckpt:
        for read in (ckpt.resume, lambda: safeckpt.latest(tmp_path), lambda: safeckpt.load(tmp_path / "checkpoint-3")):
            with pytest.raises(safeckpt.CheckpointError, match=r"format version 2.*Upgrade safeckpt"):
                read()
        ckpt.save(4)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["checkpoint-3", "checkpoint-4"]

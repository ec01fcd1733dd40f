import json
import shutil

import pytest
import safetensors.torch as stock
import torch

import safeckpt
from tests.support.compare import assert_same
from tests.support.files import flip

INDEX = "model.safetensors.index.json"
SECOND = "model-00002-of-00003.safetensors"


@pytest.fixture
def state(tmp_path):
    state = {name: torch.rand(4) for name in "abc"}
    safeckpt.save(state, tmp_path, max_shard_size=16)
    return state


def edit_index(folder, change):
    index = json.loads((folder / INDEX).read_text())
    change(index)
    (folder / INDEX).write_text(json.dumps(index))


def test_every_damaged_byte_of_the_index_is_found_or_harmless(tmp_path, state):
    for position in range((tmp_path / INDEX).stat().st_size):
        flip(tmp_path / INDEX, position, mask := 1 << position % 7)
        try:
            assert_same(safeckpt.load(tmp_path), state)
        except safeckpt.CorruptCheckpointError as error:
            assert INDEX in str(error)
        flip(tmp_path / INDEX, position, mask)


def test_a_shard_from_another_save(tmp_path, state):
    safeckpt.save({name: torch.rand(4) for name in "abc"}, tmp_path / "other", max_shard_size=16)
    shutil.copy(tmp_path / "other" / SECOND, tmp_path)
    with pytest.raises(safeckpt.CorruptCheckpointError, match=f"'{SECOND}' is not the one that was saved"):
        safeckpt.load(tmp_path)


def test_a_missing_shard(tmp_path, state):
    (tmp_path / SECOND).unlink()
    assert f"1 of its 3 shards are missing: '{SECOND}'" in safeckpt.verify(tmp_path).problems[0]
    (tmp_path / INDEX).unlink()
    with pytest.raises(safeckpt.CorruptCheckpointError, match="shards but no index"):
        safeckpt.load(tmp_path)


@pytest.mark.parametrize(
    "change",
    [
        lambda index: index.pop("safeckpt"),
        lambda index: index["weight_map"].pop("b"),
        lambda index: (index["safeckpt"]["shards"].pop(), index["weight_map"].pop("c")),
        lambda index: index["safeckpt"]["shards"].reverse(),
    ],
)
def test_an_index_that_no_longer_describes_our_shards(tmp_path, state, change):
    edit_index(tmp_path, change)
    with pytest.raises(safeckpt.CorruptCheckpointError, match="verify=False"):
        safeckpt.load(tmp_path)
    assert_same(safeckpt.load(tmp_path, verify=False)["a"], state["a"])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_index_that_an_editor_saved_again(tmp_path, state, encoding):
    text = json.dumps(json.loads((tmp_path / INDEX).read_text()), indent="\t", sort_keys=True)
    (tmp_path / INDEX).write_bytes(("\n" + text + "\n\n").replace("\n", "\r\n").encode(encoding))
    assert_same(safeckpt.load(tmp_path), state)


@pytest.mark.parametrize("shard", ["../outside", "inner/../../outside", "{root}/outside", "..\\outside", "C:x", "", 3])
def test_a_shard_name_never_leads_outside_the_folder(tmp_path, shard):
    stock.save_file({"w": torch.ones(1)}, tmp_path / "outside")
    (tmp_path / "model" / "inner").mkdir(parents=True)
    shard = shard.format(root=tmp_path) if isinstance(shard, str) else shard
    (tmp_path / "model" / INDEX).write_text(json.dumps({"weight_map": {"w": shard}}))
    with pytest.raises(safeckpt.CorruptCheckpointError, match="not a file within its folder"):
        safeckpt.load(tmp_path / "model")


@pytest.mark.parametrize(("write", "name"), [(stock.save_file, "model.safetensors"), (torch.save, "pytorch_model.bin")])
def test_foreign_shards(tmp_path, write, name):
    state = {key: torch.rand(3) for key in "abc"}
    write({"a": state["a"], "c": state["c"]}, tmp_path / "one")
    write({"b": state["b"], "a": torch.zeros(3)}, tmp_path / "two")
    index = tmp_path / f"{name}.index.json"
    index.write_text(json.dumps({"metadata": {}, "weight_map": {"a": "one", "b": "two", "c": "one"}}))
    assert_same(safeckpt.load(tmp_path), state)
    index.write_text(json.dumps({"weight_map": {"a": "one", "c": "two"}}))
    with pytest.raises(safeckpt.CorruptCheckpointError, match="'c' cannot be found where the index says"):
        safeckpt.load(tmp_path)

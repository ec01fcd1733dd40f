import errno
import itertools
import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import safeckpt
from tests.support.compare import assert_same, shares_memory
from tests.support.files import stock_tensors
from tests.support.models import Tied
from tests.support.platforms import as_windows
from tests.support.processes import python, run

INDEX = "model.safetensors.index.json"
SHARD_SIZES = {1: "1GB", 2: 800, 4: 400}


def weights(value):
    return {f"w{n}": torch.full((100,), float(value)) for n in range(4)}


def as_others_read_it(folder):
    """The rule of from_pretrained: the single file if there is one, or else the index."""
    if (folder / "model.safetensors").exists():
        return stock_tensors(folder / "model.safetensors")
    shards = json.loads((folder / INDEX).read_text())["weight_map"]
    return {name: stock_tensors(folder / shard)[name] for name, shard in shards.items()}


def test_the_layout(tmp_path):
    folder, model = tmp_path / "new" / "weights", Tied()
    safeckpt.save(model, folder, max_shard_size=200)
    index = json.loads((folder / INDEX).read_text())
    assert sorted(os.listdir(folder)) == [*(f"model-{n:05}-of-00003.safetensors" for n in (1, 2, 3)), INDEX]
    assert index["metadata"]["total_size"] == sum(tensor.nbytes for tensor in model.state_dict().values())
    assert_same(as_others_read_it(folder), dict(model.state_dict()))
    for place in (folder, folder / INDEX):
        loaded = safeckpt.load(place)
        assert_same(loaded, model.state_dict())
        assert shares_memory(loaded["head.weight"], loaded["embed.weight"])
    assert list(safeckpt.load(folder / "model-00001-of-00003.safetensors")) == ["embed.weight"]
    safeckpt.save(model, folder, dedupe=True)
    assert "head.weight" not in as_others_read_it(folder)


def test_what_makes_a_folder(tmp_path):
    safeckpt.save(weights(1), f"{tmp_path}/slash/")
    safeckpt.save(weights(1), tmp_path / "sized", max_shard_size="500MiB")
    safeckpt.save(weights(2), tmp_path / "sized")
    assert os.listdir(tmp_path / "slash") == os.listdir(tmp_path / "sized") == ["model.safetensors"]
    safeckpt.save(1, tmp_path / "file")
    with pytest.raises(NotADirectoryError, match="this is a file"):
        safeckpt.save(2, tmp_path / "file", max_shard_size=1)


def test_any_state_can_be_sharded(tmp_path, large_state):
    state = large_state | {"names": [f"file-{n}.jpg" for n in range(100_000)], "again": large_state["odd"][5:]}
    safeckpt.save(state, tmp_path, max_shard_size="10MB")
    assert_same(safeckpt.load(tmp_path), state)
    assert safeckpt.verify(tmp_path).ok


class Killed(BaseException):
    pass


@pytest.mark.parametrize(("before", "after"), list(itertools.product(SHARD_SIZES, repeat=2)))
@pytest.mark.parametrize("disk_is_full", [False, True])
def test_old_or_new_at_every_step_between_any_two_layouts(tmp_path, monkeypatch, before, after, disk_is_full):
    """For a kill, the folder is copied as it stands at that step, so no clean-up can help."""
    outcomes = []
    for stop_at in itertools.count():
        folder, calls = tmp_path / f"run-{stop_at}", itertools.count()
        safeckpt.save(weights(1), folder, max_shard_size=SHARD_SIZES[before], durable=False)
        (folder / "notes.txt").write_text("mine")
        left = folder if disk_is_full else tmp_path / f"left-{stop_at}"

        def stopping(real, folder=folder, left=left, calls=calls, stop_at=stop_at):
            def call(*arguments):
                if next(calls) != stop_at:
                    return real(*arguments)
                if disk_is_full:
                    raise OSError(errno.ENOSPC, "No space left on device")
                shutil.copytree(folder, left)
                raise Killed

            return call

        with monkeypatch.context() as patch:
            for name in ("pwrite", "fsync", "replace", "unlink"):
                patch.setattr(os, name, stopping(getattr(os, name)))
            try:
                safeckpt.save(weights(2), folder, max_shard_size=SHARD_SIZES[after])
                if next(calls) <= stop_at:  # or else it has outlived the failure of a trial
                    break
                continue
            except (Killed, OSError):
                pass
        outcomes.append(safeckpt.load(left)["w0"][0].item())
        assert_same(safeckpt.load(left), weights(outcomes[-1]))
        assert_same(as_others_read_it(left), weights(outcomes[-1]))
        safeckpt.save(weights(3), left, max_shard_size=SHARD_SIZES[after], durable=False)
        assert len(os.listdir(left)) == 1 + after + (after > 1) and (left / "notes.txt").read_text() == "mine"
    assert outcomes == sorted(outcomes) and set(outcomes) == {1, 2}
    assert_same(as_others_read_it(folder), weights(2))


def test_a_real_kill_frees_the_lock(tmp_path):
    safeckpt.save(weights(1), tmp_path, max_shard_size=400)
    code = """
        import os, sys, torch, safeckpt
        replace = os.replace
        os.replace = lambda old, new: os._exit(0) if new.endswith(".json") else replace(old, new)
        safeckpt.save([torch.ones(9), torch.ones(9)], sys.argv[1], max_shard_size=1)
    """
    run(python(code, tmp_path))
    assert_same(safeckpt.load(tmp_path), weights(1))
    safeckpt.save(weights(2), tmp_path)
    assert os.listdir(tmp_path) == ["model.safetensors"]


def test_without_locks(tmp_path, monkeypatch):
    as_windows(monkeypatch)
    for value, size in enumerate((400, 400, 800, "1GB")):
        safeckpt.save(weights(value), tmp_path, max_shard_size=size)
        assert_same(safeckpt.load(tmp_path), weights(value))
    assert os.listdir(tmp_path) == ["model.safetensors"]


def test_writers_and_readers_racing_on_one_folder(tmp_path):
    def save_and_load(number):
        safeckpt.save(weights(number), tmp_path, max_shard_size=(400, 400, 800, "1GB")[number % 4], durable=False)
        return len(torch.cat(list(safeckpt.load(tmp_path).values())).unique())

    with ThreadPoolExecutor(3) as pool:
        assert set(pool.map(save_and_load, range(150))) == {1}


def test_a_linked_file_is_not_written_through(tmp_path):
    safeckpt.save(weights(1), tmp_path / "blob")
    (tmp_path / "snapshot").mkdir()
    (tmp_path / "snapshot" / "model.safetensors").symlink_to("../blob")
    safeckpt.save(weights(2), tmp_path / "snapshot")
    assert_same([safeckpt.load(tmp_path / name) for name in ("blob", "snapshot")], [weights(1), weights(2)])

import pytest
import safetensors.torch as stock
import torch

import safeckpt
from tests.support.compare import assert_same, shares_memory
from tests.support.files import count_bytes_read, flip, offset_of
from tests.support.models import Tied

STATE = {
    "model": Tied().state_dict(),
    "optimizer": {"state": {0: {"m": torch.rand(2)}, 1: {"m": torch.rand(2)}}},
    "history": [1.0, {"loss": 2.0}],
    "odd[key]": 5,
    "step": 7,
}
MODEL = STATE["model"]


def paths(value, path=""):
    if not isinstance(value, dict):
        return [path]
    return [inner for key, item in value.items() for inner in paths(item, f"{path}.{key}".lstrip("."))]


@pytest.mark.parametrize("write", [safeckpt.save, torch.save])
@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ("step", ["step"]),
        (["step", "model.head.weight"], ["model.head.weight", "step"]),
        ("model.body.0", ["model.body.0.weight", "model.body.0.bias"]),
        ("optimizer.state.1", ["optimizer.state.1.m"]),
        ("*.bias", ["model.body.0.bias", "model.body.1.bias"]),
        ("model.[eh]*", ["model.embed.weight", "model.head.weight"]),
        ("opt*.[0]", ["optimizer.state.0.m"]),
        ("history.1.loss", ["history.1.loss"]),
        ("odd[key]", ["odd[key]"]),
        ([], []),
    ],
)
def test_keys_take_names_subtrees_and_patterns(path, write, keys, expected):
    write(STATE, path)
    assert paths(safeckpt.load(path, keys=keys)) == expected


def test_a_subtree_comes_back_as_it_was(path):
    safeckpt.save(STATE, path)
    assert_same(safeckpt.load(path, keys=["model", "history"]), {"model": MODEL, "history": STATE["history"]})
    assert_same(safeckpt.load(path, keys="model.head")["model"]["head.weight"], MODEL["head.weight"])


@pytest.mark.parametrize("key", ["modle", "model.bod", "*.nothing"])
def test_a_key_that_matches_nothing_is_an_error(path, key):
    safeckpt.save(STATE, path)
    with pytest.raises(safeckpt.MismatchError, match=r"no key that matches.*It holds 'model'"):
        safeckpt.load(path, keys=["step", key])


def test_only_those_bytes_are_read_and_checked(path, large_state, monkeypatch):
    safeckpt.save(large_state, path)
    flip(path, offset_of(path, "small.8"))
    counts = count_bytes_read(monkeypatch)
    loaded = safeckpt.load(path, keys=["small.7", "small.9"])
    assert_same(loaded, {"small": {n: large_state["small"][n] for n in (7, 9)}})
    assert sum(counts) < offset_of(path, "gaps") + 200
    with pytest.raises(safeckpt.CorruptCheckpointError, match=r"'small.8'"):
        safeckpt.load(path, keys="small")


@pytest.mark.parametrize("write", [safeckpt.save, stock.save_file, torch.save])
def test_mmap_leaves_tensors_in_the_file_and_keeps_writes_private(path, write):
    write({"w": torch.full((100_000,), 7, dtype=torch.uint8)}, path)
    content = path.read_bytes()
    loaded = safeckpt.load(path, mmap=True)["w"]
    flip(path, content.index(b"\7" * 100) + 50_000)
    assert loaded[50_000] == 6
    loaded.zero_()
    assert path.read_bytes().count(b"\7") > 99_000


def test_mmap_keeps_every_promise_about_values_and_checks_unless_told_not_to(path, large_state, monkeypatch):
    state = large_state | {"view": large_state["odd"][3:9], "data": bytes(5000)}
    safeckpt.save(state, path)
    loaded = safeckpt.load(path, mmap=True)
    safeckpt.save({"odd": large_state["odd"]}, path)  # a replacement does not disturb the mapping
    assert_same(loaded, state)
    assert loaded["transposed"].stride() == state["transposed"].stride() and shares_memory(
        loaded["view"], loaded["odd"]
    )
    flip(path, -1)
    with pytest.raises(safeckpt.CorruptCheckpointError):
        safeckpt.load(path, mmap=True)
    counts = count_bytes_read(monkeypatch)
    safeckpt.load(path, mmap=True, verify=False)
    assert sum(counts) < 5000


def test_the_tie_records_of_stock_save_model(path):
    stock.save_model(model := Tied(), path, metadata={"note": "mine"})
    loaded = safeckpt.load(path)
    assert set(loaded) == set(model.state_dict()) and loaded["head.weight"] is loaded["embed.weight"]
    assert safeckpt.load_file(path).keys() == stock.load_file(path).keys()


@pytest.mark.parametrize("lead", [1, 2])
def test_a_mapped_view_is_aligned_for_its_own_dtype(path, lead):
    base = torch.rand(20, dtype=torch.float64)
    safeckpt.save([torch.ones(lead, dtype=torch.float64), base, base[2:].view(torch.complex128)], path)
    view = safeckpt.load(path, mmap=True)[2]
    assert view.data_ptr() % 16 == 0 and torch.equal(view.clone(), base[2:].view(torch.complex128))

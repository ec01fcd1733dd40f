"""Real ranks under FSDP, tensor parallelism and DeepSpeed, and what one process makes of their checkpoints."""

import json
import os
import shutil
import signal
import subprocess
import sys

import pytest
import torch

import safeckpt
from safeckpt.format.manifest import MANIFEST
from tests.ranks import sharded_faults, sharded_runs, sharded_zero_options
from tests.support.cases import Launch, deepspeed_is_missing, each_case_of
from tests.support.compare import assert_same
from tests.support.files import flip, stock_tensors
from tests.support.processes import ROOT, environment, python, run
from tests.support.sharded import ZEROS, Net, assert_carried_over, resume_run, state_under, take_steps, whole

with_deepspeed = pytest.mark.skipif(bool(deepspeed_is_missing()), reason="needs DeepSpeed")
KINDS = ["fsdp2", "tp", "fsdp1", "fsdp1-flat", *(pytest.param(kind, marks=with_deepspeed) for kind in ZEROS)]


@pytest.fixture(scope="module")
def two(tmp_path_factory):
    return Launch(sharded_runs, tmp_path_factory.mktemp("ranks"))


@each_case_of(sharded_runs)
def test_on_two_ranks(two, name):
    two.check(name)


@pytest.fixture(scope="module")
def runs(two):
    return two.folder


@pytest.fixture
def checkpoint(runs, tmp_path):
    return shutil.copytree(runs / "fsdp2/checkpoint-2", tmp_path / "checkpoint-2")


def plain_state_like(kind):
    state = state_under("plain", seed=5)
    if kind == "fsdp1-flat":  # whose optimizer cannot put biases in a group of their own
        state["optimizer"] = torch.optim.AdamW(state["model"].parameters())
        state["scheduler"] = torch.optim.lr_scheduler.ExponentialLR(state["optimizer"], 0.9)
    return state


@pytest.fixture(scope="module")
def three(runs):
    return Launch(sharded_runs, runs, ranks=3)


@each_case_of(sharded_runs, ranks=3)
def test_resharding_to_three_ranks(three, name):
    three.check(name)


@pytest.fixture(scope="module")
def four(runs):
    return Launch(sharded_runs, runs, ranks=4)


@each_case_of(sharded_runs, ranks=4)
def test_meshes_of_two_dimensions(four, name):
    four.check(name)


@pytest.mark.parametrize("kind", KINDS)
def test_one_process_resumes(runs, kind, caplog):
    state = plain_state_like(kind)
    assert resume_run(runs / kind, state) == 2
    assert_carried_over(whole(state), torch.load(runs / f"{kind}.expected"))
    assert "saved by 2 ranks, and this run has 1, so random numbers and batches will differ" in caplog.text
    assert whole(take_steps(state, 1))["steps"] == [3]


@pytest.mark.parametrize("kind", KINDS)
def test_one_process_loads_and_converts(runs, kind, tmp_path):
    expected, path = torch.load(runs / f"{kind}.expected"), runs / kind / "checkpoint-2"
    loaded = safeckpt.load(path)
    assert loaded["model"]["head.weight"] is loaded["model"]["embed.weight"]
    assert_same(dict(sorted(loaded["model"].items())), expected["weights"])
    Net().load_state_dict(loaded["model"])
    safeckpt.convert(path, f"{tmp_path}/weights/")
    assert_same(dict(sorted(safeckpt.load(tmp_path / "weights").items())), expected["weights"])
    safeckpt.convert(path, f"{tmp_path}/fp32/", dtype=torch.float32)
    exact = stock_tensors(tmp_path / "fp32/model.safetensors")
    assert_same({name: exact[name] for name in expected["masters"]}, expected["masters"])
    assert_same(exact["head.weight"], exact["embed.weight"])


@pytest.mark.parametrize("kind", ["fsdp1", "fsdp1-flat"])
def test_the_older_fsdps_optimizer_state_is_in_the_plain_models_order(runs, kind):
    state, loaded = plain_state_like(kind), safeckpt.load(runs / kind / "checkpoint-2")
    trained = torch.load(runs / f"{kind}.expected")["moments"]
    state["optimizer"].load_state_dict(loaded["optimizer"])
    assert_same(whole(state)["moments"], trained)


@pytest.mark.parametrize("kind", KINDS)
def test_every_file_is_safetensors_or_json(runs, kind):
    files = [path for path in (runs / kind / "checkpoint-2").rglob("*") if path.is_file()]
    assert {path.suffix for path in files} == {".safetensors", ".json"}
    for path in files:
        assert json.loads(path.read_text()) if path.suffix == ".json" else stock_tensors(path) is not None
    assert {"optimizer.pieces-0.safetensors", "optimizer.pieces-1.safetensors"} <= {path.name for path in files}
    assert ("model.safetensors" in {path.name for path in files}) == kind.startswith(("zero1", "zero2"))


def test_looking_at_pieces(checkpoint):
    summary = safeckpt.inspect(checkpoint)
    assert summary.tensors["model.mlp.0.weight"].shape == (12, 7)
    assert summary.tensors["model.head.weight"].tied_to == "model.embed.weight"
    assert str(checkpoint / "state/model.pieces-1.safetensors") in summary.files
    assert list(safeckpt.load(checkpoint, keys="model.gate", mmap=True)["model"]) == ["gate.weight", "gate.bias"]
    assert "model.mlp.0.weight[6:12,0:7]" in stock_tensors(checkpoint / "state/model.pieces-1.safetensors")
    with pytest.raises(safeckpt.CheckpointError, match=r"only the skeleton.*Pass the checkpoint's folder"):
        safeckpt.load(checkpoint / "state/model.outline.safetensors")
    code = "import sys, safeckpt; assert safeckpt.verify(sys.argv[1]).ok and 'torch' not in sys.modules"
    run(python(code, checkpoint))


def test_damage_to_any_file_is_found(checkpoint):
    names = json.loads((checkpoint / MANIFEST).read_text())["files"]
    for path in (checkpoint / name for name in names if "model" in name and "rank" not in name):
        content = path.read_bytes()
        other = (checkpoint / "state/optimizer.pieces-0.safetensors").read_bytes()[: len(content)]
        for damage in (lambda p: flip(p, -1), lambda p: flip(p, 100), os.unlink, lambda p, o=other: p.write_bytes(o)):
            damage(path)
            assert path.name in safeckpt.verify(checkpoint).problems[0]
            with pytest.raises(safeckpt.CorruptCheckpointError, match=path.name):
                safeckpt.load(checkpoint)
            path.write_bytes(content)


@pytest.fixture(scope="module")
def options_on_two(tmp_path_factory):
    return Launch(sharded_zero_options, tmp_path_factory.mktemp("ranks"))


@each_case_of(sharded_zero_options)
def test_optimizers_on_two_ranks(options_on_two, name):
    options_on_two.check(name)


@pytest.fixture(scope="module")
def options_on_three(tmp_path_factory):
    return Launch(sharded_zero_options, tmp_path_factory.mktemp("ranks"), ranks=3)


@pytest.mark.slow
@each_case_of(sharded_zero_options, ranks=3)
def test_optimizers_on_three_ranks(options_on_three, name):
    options_on_three.check(name)


@pytest.fixture(scope="module")
def failures(tmp_path_factory):
    return Launch(sharded_faults, tmp_path_factory.mktemp("ranks"))


@each_case_of(sharded_faults)
def test_failures_and_refusals(failures, name):
    failures.check(name)


def test_a_rank_that_dies_while_it_writes_is_named_and_nothing_is_committed(tmp_path):
    command = [sys.executable, str(ROOT / "tests/ranks/dying_rank.py"), str(tmp_path)]
    ranks = [subprocess.Popen([*command, str(n)], env=environment(), stdout=subprocess.PIPE, text=True) for n in (0, 1)]
    try:
        assert [rank.communicate(timeout=200)[0] for rank in ranks] == ["rank 0 has raised\n", ""]
    finally:
        for rank in ranks:
            rank.kill()
    assert ranks[1].returncode == -signal.SIGKILL
    assert os.listdir(tmp_path / "run") == ["checkpoint-1"] and safeckpt.verify(tmp_path / "run/checkpoint-1").ok

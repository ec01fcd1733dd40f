import shutil

import pytest

import safeckpt
from tests.ranks import ddp_runs
from tests.support.cases import Launch, each_case_of
from tests.support.files import flip
from tests.support.runs import training_state


@pytest.fixture(scope="module")
def two(tmp_path_factory):
    return Launch(ddp_runs, tmp_path_factory.mktemp("ranks"), torchrun=True)


@pytest.fixture(scope="module")
def three(two):
    return Launch(ddp_runs, two.folder, ranks=3)


@each_case_of(ddp_runs)
def test_on_two_ranks(two, name):
    two.check(name)


@each_case_of(ddp_runs, ranks=3)
def test_on_three_ranks(three, name):
    three.check(name)


def test_damage_to_an_absent_ranks_file_counts_for_a_resume_as_for_latest(two, tmp_path):
    root = shutil.copytree(two.folder / "all_ranks_resume_from_the_mirror/unbroken", tmp_path / "run")
    flip(root / "checkpoint-8/state/safeckpt_rng.rank-1.safetensors", -1)
    assert safeckpt.latest(root).endswith("-6")
    with safeckpt.Checkpointer(root, training_state()) as ckpt:
        assert ckpt.resume() == 6


def test_one_process_resumes(two, caplog):
    state = training_state()
    with safeckpt.Checkpointer(two.folder / "a_resume_is_bit_identical_on_each_rank" / "broken", state) as ckpt:
        assert ckpt.resume(step=2) == 2
    assert state["data"].position == 4
    assert "saved by 2 ranks, and this run has 1" in caplog.text

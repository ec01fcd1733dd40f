"""Real ranks under torch's pipeline schedules and with experts, and what one process makes of their checkpoints."""

import pytest
import torch

import safeckpt
from safeckpt.distributed.pipeline.comparing import checksum
from safeckpt.format.boxes import Box, whole
from tests.ranks import pipeline_runs, pipeline_states
from tests.support.cases import Launch, each_case_of
from tests.support.compare import assert_same
from tests.support.depth import THOROUGH
from tests.support.files import stock_tensors
from tests.support.pipelines import NO_SCHEDULES, Job, Model, without_replicas
from tests.support.sharded import adamw, resume_run

RUNS = [f"{layout}-on-2" for layout in pipeline_runs.ON_TWO + pipeline_runs.MORE_ON_TWO * THOROUGH]
RUNS += [f"{layout}-on-4" for layout in pipeline_runs.ON_FOUR + pipeline_runs.MORE_ON_FOUR * THOROUGH]


@pytest.fixture(scope="module")
def two(tmp_path_factory):
    if NO_SCHEDULES:
        pytest.skip(NO_SCHEDULES)
    return Launch(pipeline_runs, tmp_path_factory.mktemp("ranks"))


@pytest.fixture(scope="module")
def four(two):
    return Launch(pipeline_runs, two.folder, ranks=4)


@pytest.fixture(scope="module")
def three(four):
    return Launch(pipeline_runs, four.folder, ranks=3)


@pytest.fixture(scope="module")
def states(tmp_path_factory):
    return Launch(pipeline_states, tmp_path_factory.mktemp("ranks"))


@each_case_of(pipeline_runs)
def test_on_two_ranks(two, name):
    two.check(name)


@each_case_of(pipeline_runs, ranks=4)
def test_on_four_ranks(four, name):
    four.check(name)


@each_case_of(pipeline_runs, ranks=3)
def test_on_three_ranks(three, name):
    three.check(name)


@pytest.fixture(scope="module")
def six(two):
    return Launch(pipeline_runs, two.folder, ranks=6)


@each_case_of(pipeline_runs, ranks=6)
def test_on_six_ranks(six, name):
    six.check(name)


@each_case_of(pipeline_states)
def test_other_states_and_refusals(states, name):
    states.check(name)


@pytest.mark.parametrize("run", RUNS)
def test_one_process_resumes(four, run):
    job = Job("plain", seed=5)
    assert resume_run(four.folder / run, job.state) == 2
    assert_same(without_replicas(job.whole()), torch.load(four.folder / f"{run}.expected"))


@pytest.mark.parametrize("run", RUNS)
def test_torchs_own_loaders_take_it_as_the_unsplit_models(four, run):
    loaded, job = safeckpt.load(four.folder / run / "checkpoint-2"), Job("plain", seed=5)
    assert_same(loaded, safeckpt.load(four.folder / f"{run}.safetensors"))
    assert list(loaded["model"]) == list(Model().state_dict())
    assert [len(each["params"]) for each in loaded["optimizer"]["param_groups"]] == [
        len(each["params"]) for each in adamw(Model()).param_groups
    ]
    for key, each in job.state.items():
        each.load_state_dict(loaded[key])
    assert_same(without_replicas(job.whole()), torch.load(four.folder / f"{run}.expected"))


@pytest.mark.parametrize("run", RUNS)
def test_the_tied_weight_is_stored_once_and_whole_weights_have_both_names(four, run, tmp_path):
    path, expected = four.folder / run / "checkpoint-2", torch.load(four.folder / f"{run}.expected")
    assert safeckpt.inspect(path).tensors["model.head.weight"].tied_to == "model.embed.weight"
    assert not [
        name for file in path.glob("state/model.*.safetensors") for name in stock_tensors(file) if "head" in name
    ]
    assert {file.name.partition(".")[0] for file in path.glob("state/*.rank-*")} == {"safeckpt_rng"}
    safeckpt.convert(path, f"{tmp_path}/converted/")
    for folder in (four.folder / f"{run}.weights", tmp_path / "converted"):
        weights = dict(sorted(stock_tensors(folder / "model.safetensors").items()))
        assert_same(weights, {name: expected[name]["weight"] for name in sorted(expected)})


@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16, torch.float32, torch.float64, torch.complex64])
def test_a_checksum_follows_the_values_and_their_places_and_not_the_cut(dtype):
    values = torch.randn(700, 500, generator=torch.Generator().manual_seed(0)).relu().to(dtype)
    values[0, :2], values[1, :2] = torch.tensor([0, 1]), torch.tensor([1, 0])
    total = checksum(values, whole(values.shape))
    for boxes in ([Box((0, 0), (3, 500)), Box((3, 0), (697, 500))], [Box((0, 0), (700, 1)), Box((0, 1), (700, 499))]):
        assert sum(checksum(values[box.slices], box) for box in boxes) % 2**64 == total
    swapped = values.clone()
    swapped[:2, :2] = values[:2, :2].flip(0)
    others = [swapped, values.roll(1, 0), values.roll(1, 1)]
    others += [] if dtype is torch.bool else [-values]
    assert total not in [checksum(each, whole(values.shape)) for each in others]

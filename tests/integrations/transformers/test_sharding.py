import pytest
import torch

import safeckpt
from tests.ranks import sharded_trainers
from tests.support.cases import Launch, each_case_of
from tests.support.compare import assert_same
from tests.support.trainers import gpt2, on, trained, trainer, weights

pytestmark = pytest.mark.engines


@pytest.fixture(scope="module")
def two(tmp_path_factory):
    return Launch(sharded_trainers, tmp_path_factory.mktemp("ranks"))


@each_case_of(sharded_trainers)
def test_on_two_ranks(two, name):
    two.check(name)


@pytest.fixture(scope="module")
def runs(two):
    pytest.importorskip("deepspeed")
    return two.folder


@pytest.fixture(scope="module")
def three(runs):
    return Launch(sharded_trainers, runs, ranks=3)


@pytest.mark.slow
@each_case_of(sharded_trainers, ranks=3)
def test_on_three_ranks(three, name):
    three.check(name)


@pytest.mark.parametrize("kind", ["zero3-bf16", "fsdp1"])
def test_one_process_goes_on_from_the_full_precision_weights(runs, kind, tmp_path):
    source, seen = runs / kind / "checkpoint-3", []
    made = trainer(
        tmp_path, gpt2, seed=1, max_steps=4, callbacks=[on("on_train_begin", lambda _: seen.append(weights(made)))]
    )
    made.train(resume_from_checkpoint=source)
    safeckpt.convert(source, tmp_path / "fp32", entry="model", dtype=torch.float32)
    assert_same(dict(sorted(seen[0].items())), dict(sorted(safeckpt.load(tmp_path / "fp32").items())))
    assert {int(state["step"]) for state in made.optimizer.state.values()} == {4}


def test_the_stock_layout_leads_to_a_trainer_without_safeckpt(runs, tmp_path):
    safeckpt.convert(runs / "fsdp2/checkpoint-3", tmp_path / "stock", layout="stock")
    assert not list((tmp_path / "stock").rglob("*pieces*"))
    ours, stock = (
        trained(tmp_path / str(safe), gpt2, safe=safe, resume=source, seed=1, max_steps=4)
        for safe, source in ((True, runs / "fsdp2/checkpoint-3"), (False, tmp_path / "stock"))
    )
    assert {int(state["step"]) for state in stock.optimizer.state.values()} == {4}
    for name, value in weights(ours).items():  # one step, on other batches
        assert (value - weights(stock)[name]).abs().max() < 0.05


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ([], "lacks the .*optimizer"),
        (["mp_rank_00_model_states.pt", "layer_01-model_states.pt"], "pipeline parallelism"),
    ],
)
def test_an_engines_folder_that_gives_no_optimizer_is_refused(tmp_path, files, words):
    trained(tmp_path, gpt2, safe=False, max_steps=4)
    (engines := tmp_path / "checkpoint-4/global_step4").mkdir()
    (tmp_path / "checkpoint-4/optimizer.pt").unlink()
    for name in files:
        (engines / name).touch()
    with pytest.raises(safeckpt.CheckpointError, match=words):
        trained(tmp_path, gpt2, resume=str(engines.parent))

from itertools import islice

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

import safeckpt
from tests.fixtures import contents
from tests.support.accelerators import Job, Progress, SafeCheckpointPlugin, accelerate
from tests.support.compare import assert_same
from tests.support.processes import ROOT
from tests.support.runs import Noisy, StatefulStream


class Stream(IterableDataset):
    def __iter__(self):
        return (Noisy()[index] for index in range(22))


def configured(**settings):
    if settings.get("use_stateful_dataloader"):
        pytest.importorskip("torchdata")
    return {"dataloader_config": accelerate.DataLoaderConfiguration(**settings)}


SETTINGS = {
    "usual": dict,
    "seedable": lambda: configured(use_seedable_sampler=True),
    "stateful": lambda: configured(use_stateful_dataloader=True),
    "dispatched": lambda: configured(dispatch_batches=True),
    "own generator": lambda: {"loader": {"shuffle": True, "generator": torch.Generator().manual_seed(1)}},
    "workers": lambda: {"loader": {"shuffle": True, "num_workers": 2}},
    "persistent workers": lambda: {"loader": {"shuffle": True, "num_workers": 1, "persistent_workers": True}},
    "stream": lambda: {"data": Stream(), "loader": {}},
    "stateful stream": lambda: (
        {"data": StatefulStream(22), "loader": {}} | configured(use_stateful_dataloader=True, dispatch_batches=False)
    ),
    "accumulation": lambda: {"gradient_accumulation_steps": 4},
    "background": lambda: {"plugin": {"background": True}},
}


@pytest.mark.parametrize("name", SETTINGS)
def test_a_resume_from_any_step_equals_a_run_without_the_plugin(tmp_path, name, caplog):
    stock = Job(safe=False, **SETTINGS[name]()).train(epochs=3).outcome()
    assert_same(Job(**SETTINGS[name]()).train(tmp_path, 3).outcome(), stock)
    for step in (4, 6, 10) if name == "accumulation" else (1, 2, 5, 6, 7, 10):
        assert_same(Job(1, **SETTINGS[name]()).resumed(tmp_path / f"step_{step}").train(epochs=3).outcome(), stock)
    assert not [record.message for record in caplog.records if record.name == "safeckpt"]


@pytest.mark.parametrize("name", ["usual", "stateful", "persistent workers"])
def test_a_save_between_epochs(tmp_path, name):
    first = Job(**SETTINGS[name]()).train(epochs=1)
    first.accelerator.save_state(tmp_path)
    unbroken = first.train().outcome()
    assert_same(Job(1, **SETTINGS[name]()).resumed(tmp_path).train().outcome(), unbroken)


def stock_recipe(job, skip):
    first, skipped = divmod(job.progress.step, len(job.loader))
    for epoch in range(first, 2):
        active = skip(job.loader, skipped) if epoch == first else job.loader
        assert len(active) == 6 - skipped * (epoch == first)
        for batch in active:
            job.step(batch)
            yield job.progress.step


@pytest.mark.parametrize("step", [3, 6, 8])
@pytest.mark.parametrize("after_break", [False, True])
def test_the_stock_recipe_becomes_exact(tmp_path, step, after_break, caplog):
    job = Job()
    for _ in stock_recipe(job, lambda loader, _: loader):
        pass
    unbroken, job = job.outcome(), Job()
    steps = stock_recipe(job, lambda loader, _: loader)
    while next(steps) < step:
        pass
    if after_break:
        steps.close()
    job.accelerator.save_state(tmp_path)
    steps.close()
    job = Job(1).resumed(tmp_path)
    list(stock_recipe(job, job.accelerator.skip_first_batches))
    assert_same(job.outcome(), unbroken)
    assert not caplog.text


def test_skipping_more_than_was_saved_is_mentioned(tmp_path, caplog):
    Job().train(tmp_path)
    job = Job().resumed(tmp_path / "step_2")
    job.step(next(islice(job.loader, 4, None)))
    assert "they are being lost" in caplog.text


def test_a_look_at_one_batch_keeps_the_place(tmp_path):
    Job().train(tmp_path)
    job = Job().resumed(tmp_path / "step_2")
    next(iter(job.loader))
    assert job.train().progress.step == 12
    assert isinstance(job.accelerator.skip_first_batches(job.loader, 1), DataLoader)


def test_another_scripts_loaders_start_at_their_beginning(tmp_path, caplog):
    Job().train(tmp_path)
    accelerator = accelerate.Accelerator(cpu=True)
    SafeCheckpointPlugin().attach(accelerator)
    accelerator.register_for_checkpointing(Progress())
    with pytest.raises(safeckpt.MismatchError, match=r"Call prepare\(\) first"):
        accelerator.load_state(tmp_path / "step_2")
    *_, loader = accelerator.prepare(*Job(safe=False).models, DataLoader(Noisy(), 4))
    accelerator.load_state(tmp_path / "step_2")
    assert len(list(loader)) == 6 and "'optimizer'" in caplog.text
    assert len(list(Job(data=Noisy(40)).resumed(tmp_path / "step_2").loader)) == 10
    assert "it had 22 rows, and has 40" in caplog.text


def test_the_position_that_the_first_release_stored():
    accelerator, _, loader = contents.accelerate_job(seed=1)
    accelerator.load_state(ROOT / "tests/fixtures/format-1-accelerate")
    assert [batch.tolist() for batch in loader] == [[1, 2], [4, 9], [7, 8]]

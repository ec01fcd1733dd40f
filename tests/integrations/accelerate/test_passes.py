"""Each way in which scripts find their place again. The oracle is the same script, unbroken and without the plugin."""

import gc
import weakref
from itertools import cycle, islice

import pytest
import torch

from tests.integrations.accelerate.test_loaders import SETTINGS
from tests.support.accelerators import Job, accelerate
from tests.support.compare import assert_same
from tests.support.depth import THOROUGH

EPOCHS, LENGTH = 3, 6


def evaluate(job):
    for batch in job.checks:
        job.models[0].eval()(batch)
    job.models[0].train()


def by_continue(job, step):
    first, skipped = divmod(job.progress.step, LENGTH)
    for epoch in range(first, EPOCHS):
        for number, batch in enumerate(job.loader):
            if epoch == first and number < skipped:
                batch.zero_(), torch.rand(1)
                continue
            step(batch)
        evaluate(job)


def by_continue_from_the_start(job, step):
    done, seen = job.progress.step, 0
    for epoch in range(EPOCHS):  # noqa: B007
        for batch in job.loader:
            seen += 1
            if seen > done:
                step(batch)
        evaluate(job)


def by_an_endless_iterator(job, step):
    def endless():
        while True:
            yield from job.loader

    for batch in islice(endless(), job.progress.step, EPOCHS * LENGTH):
        step(batch)


def skipping_with(skip):
    def script(job, step):
        first, skipped = divmod(job.progress.step, LENGTH)
        for epoch in range(first, EPOCHS):
            for batch in skip(job)(job.loader, skipped) if epoch == first and job.progress.step else job.loader:
                step(batch)
            evaluate(job)

    return script


def by_arithmetic(job, step):
    for _ in range(job.progress.step // LENGTH, EPOCHS):
        for batch in job.loader:
            step(batch)
        evaluate(job)


def by_what_is_left(job, step):
    for epoch in range(EPOCHS - job.progress.step // LENGTH):  # noqa: B007
        for batch in job.loader:
            step(batch)
        evaluate(job)


def by_its_own_counter(job, step):
    for epoch in range(max(0, job.progress.step - 1) // LENGTH, EPOCHS):  # noqa: B007
        for batch in job.loader:
            step(batch)
        evaluate(job)


def not_at_all(job, step):
    for epoch in range(100):  # noqa: B007
        for batch in job.loader:
            step(batch)
            if job.progress.step == EPOCHS * LENGTH:
                return
        evaluate(job)


def in_pairs(skips):
    def script(job, step):
        first, skipped = divmod(job.progress.step, LENGTH)
        for epoch in range(first, EPOCHS):
            batches = islice(job.loader, skipped * (skips and epoch == first), None)
            while pair := list(islice(batches, 2)):
                job.progress.step += 1
                step(torch.cat(pair))
            evaluate(job)

    return script


SCRIPTS = {
    "continue": by_continue,
    "continue from the start": by_continue_from_the_start,
    "endless": by_an_endless_iterator,
    "method": skipping_with(lambda job: job.accelerator.skip_first_batches),
    "function": skipping_with(lambda _, function=accelerate.skip_first_batches: function),
    "arithmetic": by_arithmetic,
    "what is left": by_what_is_left,
    "own counter": by_its_own_counter,
    "not at all": not_at_all,
    "reading ahead": in_pairs(skips=False),
    "reading ahead and skipping": in_pairs(skips=True),
}


def ran(job, script, root=None):
    def step(batch):
        job.step(batch)
        if root is not None:
            job.accelerator.save_state(root / f"step_{job.progress.step}")

    SCRIPTS[script](job, step)
    return job.outcome()


@pytest.mark.parametrize(
    "name", ["usual", *["stream", "seedable", "dispatched", "own generator", "workers"] * THOROUGH]
)
@pytest.mark.parametrize("script", SCRIPTS)
def test_it_resumes_exactly(tmp_path, script, name, caplog):
    stock = ran(Job(safe=False, **SETTINGS[name]()), script)
    assert_same(ran(Job(**SETTINGS[name]()), script, tmp_path), stock)
    steps = range(1, 17) if THOROUGH else (1, 4, 6, 10, 12)
    for path in (path for step in steps if (path := tmp_path / f"step_{step}").exists()):
        if (script, path.name) == ("own counter", "step_6"):  # a loop that starts at epoch 0 is taken to move on
            continue
        resumed = ran(Job(1, **SETTINGS[name]()).resumed(path), script)
        assert_same({path.name: resumed}, {path.name: stock})
    said = [record.message for record in caplog.records if record.name == "safeckpt"]
    assert ["this pass is empty" in each for each in said] == [True] * (script == "own counter")


def test_a_resumed_run_resumes_again(tmp_path):
    unbroken = ran(Job(), "continue", tmp_path / "a")
    ran(Job(1).resumed(tmp_path / "a/step_3"), "continue", tmp_path / "b")
    for step in (4, 6):
        assert_same(ran(Job(2).resumed(tmp_path / f"b/step_{step}"), "continue"), unbroken)


def test_a_wrong_guess_at_what_follows_the_first_epoch_is_mentioned(tmp_path, caplog):
    ran(Job(), "arithmetic", tmp_path)
    job = Job(1).resumed(tmp_path / "step_6")
    for epoch in range(1, EPOCHS):
        for batch in job.loader:
            job.step(batch)
        if epoch == 100:
            evaluate(job)
    assert job.progress.step == EPOCHS * LENGTH and "than was assumed" in caplog.text


def in_order(seed=0, **settings):
    return Job(seed, loader={}, **settings)


def numbers(batches):
    return [int(batch[0, 0]) // 4 for batch in batches]


@pytest.mark.parametrize("step", [4, 5, 6, 10])
def test_an_evaluation_on_the_training_data_sees_all_of_it_and_leaves_the_place(tmp_path, step):
    ran(in_order(), "arithmetic", tmp_path)
    job = in_order().resumed(tmp_path / f"step_{step}")
    for _ in range(2):
        assert sorted(numbers(batch for batch in job.loader if job.models[0](batch) is not None)) == list(range(LENGTH))
    assert numbers(batch for batch in job.loader if not job.step(batch)) == list(range(step % LENGTH, LENGTH))


@pytest.mark.parametrize("step", [4, 6, 10])
def test_a_pass_that_only_reads_is_right_or_is_mentioned(tmp_path, step, caplog):
    unbroken = ran(in_order(), "arithmetic", tmp_path)
    job = in_order(1).resumed(tmp_path / f"step_{step}")
    assert numbers(job.loader) == [step % LENGTH, *range(1, LENGTH)]
    assert_same(ran(job, "arithmetic"), unbroken)
    assert ("in the place of the first" in caplog.text) == (step != 6)


def test_batches_that_are_skipped_and_kept_are_mentioned(tmp_path, caplog):
    ran(in_order(), "arithmetic", tmp_path)
    job = in_order().resumed(tmp_path / "step_4")
    assert numbers(batch for batch in islice(cycle(job.loader), 4, 6) if not job.step(batch)) == [4, 5]
    assert "as itertools.cycle does" in caplog.text


def test_epochs_of_a_few_batches_each(tmp_path):
    def train(job, root=None):
        for _ in range(job.progress.step // 2, 5):
            batches = iter(job.loader)
            job.step(next(batches)), job.step(next(batches))
            if root:
                job.accelerator.save_state(root / str(job.progress.step))
        return job.outcome()

    unbroken = train(Job(), tmp_path)
    assert_same(train(Job(1).resumed(tmp_path / "4")), unbroken)


def test_zipped_loaders_that_are_saved_after_their_loop(tmp_path):
    def train(job, root=None):
        for _ in range(job.progress.step // 2, 4):
            for _, first, second in zip(range(2), job.checks, job.loader, strict=False):
                job.step(torch.cat([first, second]))
            if root:
                job.accelerator.save_state(root / str(job.progress.step))
        return job.outcome()

    unbroken = train(Job(), tmp_path)
    assert_same(train(Job(1).resumed(tmp_path / "4")), unbroken)


def test_the_look_at_the_epoch_keeps_no_tensor_alive():
    job, outputs = Job(), torch.ones(1)
    alive = weakref.ref(outputs)
    for epoch in range(1):  # noqa: B007
        for _ in job.loader:
            outputs = None
            gc.collect()
            assert alive() is None

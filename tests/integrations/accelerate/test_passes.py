"""Each way in which scripts find their place again. The oracle is the same script, unbroken and without the plugin."""

import gc
import weakref
from itertools import islice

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
    "name", ["usual", "stream", *["seedable", "dispatched", "own generator", "workers"] * THOROUGH]
)
@pytest.mark.parametrize("script", SCRIPTS)
def test_it_resumes_exactly(tmp_path, script, name, caplog):
    stock = ran(Job(safe=False, **SETTINGS[name]()), script)
    assert_same(ran(Job(**SETTINGS[name]()), script, tmp_path), stock)
    steps = range(1, 17) if THOROUGH else (1, 4, 6, 10, 12)
    for path in (path for step in steps if (path := tmp_path / f"step_{step}").exists()):
        resumed = ran(Job(1, **SETTINGS[name]()).resumed(path), script)
        assert_same({path.name: resumed}, {path.name: stock})
    assert not [record.message for record in caplog.records if record.name == "safeckpt"]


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


def test_the_look_at_the_epoch_keeps_no_tensor_alive():
    job, outputs = Job(), torch.ones(1)
    alive = weakref.ref(outputs)
    for epoch in range(1):  # noqa: B007
        for _ in job.loader:
            outputs = None
            gc.collect()
            assert alive() is None

"""Two launches of one job compete for its folder, under random SIGKILL, SIGSTOP and SIGCONT.

Arguments: a folder, the kind of storage, a seed, the number of faults, and for S3 the URL and the storage options. The
job is run to its end as often as the faults take. Each launch is forked, which spares it the import of torch.
"""

import collections
import itertools
import json
import logging
import multiprocessing
import os
import random
import signal
import sys
import time
from pathlib import Path

import pytest
import torch

import safeckpt
from tests.support.compare import assert_same
from tests.support.nodes import as_node, hurry
from tests.support.runs import outcome, train, training_state

folder, kind, seed, faults = Path(sys.argv[1]), sys.argv[2], int(sys.argv[3]), int(sys.argv[4])
top, options = (sys.argv[5], json.loads(sys.argv[6])) if kind == "s3" else (folder, None)
RULE = {"every": 1, "keep_last": 1, "keep_every": 2, "storage_options": options}
EPOCHS, PACE = (3, 0.8) if kind == "s3" else (12, 0.25)
REFUSED, FENCED = 70, 71
context, chance, counts = multiprocessing.get_context("fork"), random.Random(seed), collections.Counter()
torch.optim.AdamW([torch.zeros(1)])  # which imports the rest of torch
logging.getLogger("safeckpt").setLevel(logging.CRITICAL)
if kind == "s3":
    import s3fs  # noqa: F401


def committed(job):
    return [int(path.name) for path in (folder / f"ledger-{job}").iterdir()]


def launch(job, number):
    patch = pytest.MonkeyPatch()
    hurry(patch) if kind == "disk" else as_node(patch, f"node-{number}", beat=0.1, expiry=0.6)
    known = max(committed(job), default=0)
    # Unless it is the first, it starts with other weights, so that only a true resume gives the right ones.
    state = training_state(number if known else 0, width=256)

    def check_not_behind(step):
        assert step > known, f"step {known} was committed, and step {step} is trained again"

    try:
        train(
            f"{top}/run-{job}",
            state,
            epochs=EPOCHS,
            each_step=check_not_behind,
            background=bool(number % 2),
            on_commit=lambda saved: (folder / f"ledger-{job}" / str(saved.step)).touch(),
            **RULE,
        )
    except safeckpt.CheckpointError as error:
        for words, status in (("another run is using it", REFUSED), ("another run has taken it over", FENCED)):
            if words in str(error):
                sys.exit(status)
        raise
    safeckpt.save(outcome(state), folder / f"outcome-{job}")


def check(job):
    assert_same(safeckpt.load(folder / f"outcome-{job}"), outcome(unbroken))
    root = f"{top}/run-{job}"
    held = {info.step: info.path for info in safeckpt.checkpoints(root, storage_options=options)}
    assert held.keys() >= {info.step for info in safeckpt.checkpoints(folder / "unbroken")}, held
    for step, path in held.items():
        assert safeckpt.verify(path, storage_options=options).ok, path
        if step % 2 == 0:
            assert safeckpt.diff(path, folder / f"unbroken/checkpoint-{step}", storage_options=options).equal, path
    assert safeckpt.checkpoints(f"{root}/set-aside", storage_options=options) == []


def compete(job, numbers):
    (folder / f"ledger-{job}").mkdir()
    running, stopped = [], set()
    try:
        while running or not (folder / f"outcome-{job}").exists():
            is_over = (folder / f"outcome-{job}").exists()
            while len(running) < 2 and not is_over:
                running.append(context.Process(target=launch, args=(job, next(numbers))))
                running[-1].start()
            time.sleep(chance.uniform(0, PACE))
            for process in [each for each in running if not each.is_alive()]:
                assert process.exitcode in (0, REFUSED, FENCED, -signal.SIGKILL), process.exitcode
                counts[{REFUSED: "refused", FENCED: "fenced"}.get(process.exitcode, "ended")] += 1
                running.remove(process)
                stopped.discard(process)
            is_calm = is_over or counts["faults"] >= faults
            for process in list(stopped) if is_calm else chance.sample(running, min(1, len(running))):
                if process in stopped and not is_calm and chance.random() < 0.6:
                    continue  # long enough for the other to take over, now and then
                usual = signal.SIGCONT if process in stopped else signal.SIGSTOP
                os.kill(process.pid, fault := usual if is_calm or chance.random() < 0.75 else signal.SIGKILL)
                stopped.add(process) if fault == signal.SIGSTOP else stopped.discard(process)
                counts["faults"] += not is_calm
    finally:
        for process in running:
            process.kill()


train(folder / "unbroken", unbroken := training_state(width=256), epochs=EPOCHS, **RULE)
numbers = itertools.count()
while counts["faults"] < faults:
    compete(counts["jobs"], numbers)
    (checking := context.Process(target=check, args=(counts["jobs"],))).start()  # a store's client must not be forked
    checking.join()
    assert checking.exitcode == 0
    counts["jobs"] += 1
print(json.dumps(counts))

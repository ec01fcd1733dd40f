"""`latest`, `doctor`, `resume()` and the adapters choose the same checkpoint, in any folder."""

import contextlib
import functools
import math
import os
import random
import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp

import safeckpt
from tests.api.test_latest import save_as_a_trainer
from tests.integrations.conftest import fresh_accelerate  # noqa: F401
from tests.support.depth import THOROUGH
from tests.support.files import flip
from tests.support.runs import save_steps, small_state

MANIFEST = "safeckpt_manifest.json"
NAMES = ["checkpoint-{}"] * 8 + [
    "checkpoint-{:04}",
    "checkpoint_{}",
    "checkpoints/checkpoint_{}",
    "step_{}",
    "epoch_{}",
]
NAMES += [
    "checkpoint-{}.bak",
    "checkpoint-{} copy",
    "Checkpoint-{}",
    "checkpoint-best{}",
    ".safeckpt-new-{}-" + "0" * 16,
]
NAMES += [".safeckpt-replaced-{}-" + "0" * 16, "set-aside/checkpoint-{}"]
STEPS = range(1, 8)


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    """Each kind of folder for each step."""
    top = tmp_path_factory.mktemp("originals")
    save_steps(top / "ours", STEPS)
    (top / "stock").mkdir()
    for step in STEPS:
        with safeckpt.Checkpointer(top / "nan", small_state(math.nan)) as ckpt:
            ckpt.save(step)
        save_as_a_trainer(top / f"stock/checkpoint-{step}", step, small_state(step))
        safeckpt.save(small_state(step), f"{top}/state/checkpoint-{step}/")
        safeckpt.save(small_state(step)["model"], f"{top}/weights/checkpoint-{step}/")
        with pytest.warns(UserWarning, match="single process"):
            dcp.save(small_state(step), checkpoint_id=top / f"dcp/checkpoint-{step}")
        (top / f"orbax/checkpoint-{step}").mkdir(parents=True)
        (top / f"orbax/checkpoint-{step}/_CHECKPOINT_METADATA").write_text("{}")
    return top


def spoil(folder, chance):
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    file, harm = chance.choice(files), chance.choice(["flip", "cut", "lose", "unfinished", "emptied", "empty", "file"])
    if harm == "flip" and file.suffix == ".safetensors":
        flip(file, -1)
    elif harm in ("flip", "cut"):
        os.truncate(file, file.stat().st_size // 2)
    elif harm == "lose":
        file.unlink()
    elif harm == "unfinished":
        (folder / MANIFEST).unlink(missing_ok=True)
        (folder / ".safeckpt-unfinished").write_text("[]")
    else:
        shutil.rmtree(folder)
        folder.write_text("x") if harm == "file" else folder.mkdir()
        (folder / "eval.json").write_text("{}") if harm == "emptied" else None


def random_root(root, originals, chance):
    root.mkdir(parents=True)
    for step in chance.choices(STEPS, k=chance.randrange(6)):
        kind = chance.choice(["ours"] * 5 + ["stock"] * 3 + ["nan", "state", "weights", "dcp", "orbax"])
        number = chance.choice(STEPS) if chance.random() < 0.1 else step
        if not (folder := root / chance.choice(NAMES).format(number)).exists():
            shutil.copytree(originals / f"{kind}/checkpoint-{step}", folder)
            spoil(folder, chance) if chance.random() < 0.35 else None
    if chance.random() < 0.2:
        torch.save({}, root / "ckpt.pt")
    return root


class Chosen(BaseException):
    """Ends a framework's resume once it has been told what to load."""


def by_latest(root, _):
    return safeckpt.latest(root)


def by_resume(root, patch):
    from safeckpt.training.loading import Load

    loaded, real = [], Load.ready_for_training
    patch.setattr(Load, "ready_for_training", lambda load: (loaded.append(load.path), real(load)))
    with safeckpt.Checkpointer(root, small_state(-1)) as ckpt:
        assert bool(ckpt.resume()) == bool(loaded)
    return loaded[0] if loaded else None


def by_adapter(resume, nothing, patch):
    from safeckpt.training import resuming

    def choose(path, real=resuming.loadable):
        if (layout := real(path)).has_manifest:
            return layout
        raise Chosen(path)

    patch.setattr(resuming, "loadable", choose)
    try:
        with pytest.raises(nothing, match=r"No valid checkpoint found|holds no checkpoint"):
            resume()
    except Chosen as chosen:
        return chosen.args[0]
    return None


def by_trainer(root, patch):
    from tests.support.trainers import trainer  # isort: skip
    from safeckpt.integrations.transformers.choosing import FallBack
    from safeckpt.integrations.transformers.layer import Layer

    def load(made, path):
        """The Trainer leaves the checksums to its load. These checkpoints hold another state than its own."""
        choice = made._safeckpt.choice
        while True:
            with contextlib.suppress(FallBack), choice.loading(path):
                made._safeckpt._run.restore(path, small_state(-1), verify_all=True)
                raise Chosen(path)
            path = choice.fall_back()

    patch.setattr(Layer, "_load_from_checkpoint", load)
    resume = functools.partial(trainer(root).train, resume_from_checkpoint=True)
    return by_adapter(resume, ValueError, patch)


def by_accelerate(root, patch):
    from tests.support.accelerators import Job, automatic  # isort: skip
    from safeckpt.integrations.accelerate.states import States

    def load(states, step, checkpoint, strict):
        """As for the Trainer."""
        states._run.restore(checkpoint.folder, small_state(-1), verify_all=True)
        raise Chosen(checkpoint.folder)

    patch.setattr(States, "_load_chosen", load)
    resume = Job(**automatic(root.parent)).accelerator.load_state
    return by_adapter(resume, FileNotFoundError, patch)


def answer(choose, root):
    with pytest.MonkeyPatch.context() as patch:
        try:
            return (path := choose(root, patch)) and os.path.relpath(path, root)
        except safeckpt.CheckpointError as error:
            return type(error)


@pytest.mark.parametrize("choose", [by_resume, by_trainer, by_accelerate])
def test_in_random_folders(tmp_path, originals, cli, choose):
    answers = set()
    for seed in range(600 if THOROUGH else 110):
        root = random_root(tmp_path / str(seed) / "checkpoints", originals, random.Random(seed))
        expected, report = answer(by_latest, root), cli("doctor", root, "--json").json
        by_doctor = report.get("resume_from") and os.path.relpath(report["resume_from"], root)
        assert by_doctor == (expected if isinstance(expected, str) else None), seed
        # Opening a run gives a checkpoint that was being replaced its name back.
        if choose is by_resume and str(expected).startswith(".safeckpt-replaced-"):
            expected = f"checkpoint-{expected.split('-')[2]}"
        assert answer(choose, root) == expected, seed
        answers.add(expected)
        shutil.rmtree(root.parent)
    assert len(answers) > 15 and {None, safeckpt.CorruptCheckpointError} < answers

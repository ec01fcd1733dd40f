"""A restart reads each byte of its checkpoint once, in each way of resuming."""

import contextlib
import os
from pathlib import Path

import pytest
import torch
from torch import nn

import safeckpt
from safeckpt.storage.common import syscalls
from tests.support.files import count_bytes_read, flip
from tests.support.incremental import mostly_frozen, save_each, step_once


@contextlib.contextmanager
def read_once(path):
    size = sum(each.stat().st_size for each in [Path(path), *Path(path).rglob("*")] if each.is_file())
    with pytest.MonkeyPatch.context() as patch:
        counts = count_bytes_read(patch)
        yield
    assert 0.95 < sum(counts) / size < 1.05


class Average:
    def __init__(self):
        self.shadow = [torch.rand(1 << 20)]

    def state_dict(self):
        return {"shadow": self.shadow}

    def load_state_dict(self, state):
        self.shadow = [each.clone() for each in state["shadow"]]


class OwnLoader(torch.optim.AdamW):
    def load_state_dict(self, state):
        super().load_state_dict(state)


def hooked():
    (model := nn.Linear(1024, 1024)).register_load_state_dict_pre_hook(lambda *_: None)
    return {"model": model}


def with_own_loader():
    optimizer = OwnLoader((model := nn.Linear(1024, 1024)).parameters())
    model(torch.rand(1024)).sum().backward()
    optimizer.step()
    return {"model": model, "optimizer": optimizer}


def trained():
    step_once(state := mostly_frozen(width=512))
    return state


STATES = {
    "plain": trained,
    "a load hook": hooked,
    "an optimizer's own loader": with_own_loader,
    "a stateful object": lambda: {"average": Average()},
    "values": lambda: {
        "tensor": torch.rand(1 << 20),
        "array": torch.rand(1 << 20).numpy(),
        "data": os.urandom(1 << 20),
    },
}


@pytest.mark.parametrize("name", STATES)
def test_a_checkpointer(tmp_path, name):
    with safeckpt.Checkpointer(tmp_path, STATES[name]()) as ckpt:
        ckpt.save(1)
    with read_once(tmp_path / "checkpoint-1"), safeckpt.Checkpointer(tmp_path, STATES[name]()) as ckpt:
        assert ckpt.resume() == 1
    with read_once(tmp_path / "checkpoint-1"):
        safeckpt.load_into(STATES[name](), tmp_path / "checkpoint-1")


@pytest.mark.parametrize("step", [None, 3])
def test_with_a_mirror_which_still_repairs_damage(tmp_path, step):
    _, weights = save_each(tmp_path / "run", mostly_frozen(width=512), [1, 2, 3], mirror=tmp_path / "mirror")
    for checking in (read_once(path := tmp_path / "run" / "checkpoint-3"), contextlib.nullcontext()):
        state = mostly_frozen(1, width=512)
        with checking, safeckpt.Checkpointer(tmp_path / "run", state, mirror=tmp_path / "mirror") as ckpt:
            assert ckpt.resume(step) == 3
        assert torch.equal(state["model"][5].weight, weights[3]["5.weight"]) and safeckpt.verify(path).ok
        flip(path / "model-00001-of-00002.safetensors", -100_000)


def test_latest_leaves_what_it_checks_in_the_page_cache_for_the_load(tmp_path):
    save_each(tmp_path, mostly_frozen(width=600), [1], incremental=False)
    syscalls.evict(path := tmp_path / "checkpoint-1" / "model.safetensors")
    safeckpt.latest(tmp_path)
    with open(path, "rb") as file:
        cached = syscalls.cached_pages(file.fileno(), list(range(0, path.stat().st_size, 1 << 20)))
    assert cached is None or all(cached)


@pytest.mark.parametrize("way", ["resume", "True", "path"])
def test_the_trainer(tmp_path, way):
    from tests.support import trainers

    def wide():
        (model := trainers.Plain()).ballast = nn.Parameter(torch.rand(1 << 20))
        model.register_forward_hook(lambda _, __, output: output | {"loss": output["loss"] + model.ballast.mean()})
        return model

    trainers.trained(tmp_path, wide, max_steps=8)
    how = {"resume": {"resumes": True}, "True": {"resume": True}, "path": {"resume": tmp_path / "checkpoint-8"}}[way]
    with read_once(tmp_path / "checkpoint-8"):
        trainers.trained(tmp_path, wide, max_steps=8, **how)


@pytest.mark.parametrize("damaged", ["trainer_state.json", "model.safetensors"])
@pytest.mark.parametrize("asks_latest", [False, True])
def test_a_trainers_mirror_repairs_damage_before_anyone_chooses(tmp_path, damaged, asks_latest):
    from tests.support import trainers

    settings, began = {"max_steps": 8, "resumes": True, "mirror": str(tmp_path / "mirror")}, []
    trainers.trained(root := tmp_path / "run", **settings)
    flip(root / "checkpoint-8" / damaged, -1)
    made = trainers.trainer(root, callbacks=[trainers.on("on_train_begin", began.append)], **settings)
    made.train(safeckpt.latest(root) if asks_latest else None)
    assert began == [8]


def test_accelerates_hooks_see_only_checked_files(tmp_path):
    from tests.support.accelerators import Job, automatic

    accelerator, seen = Job(**automatic(tmp_path)).accelerator, []
    paths = [accelerator.save_state() for _ in range(2)]
    flip(paths[1] / "model.safetensors", 3)
    accelerator.register_load_state_pre_hook(lambda _, folder: seen.append(Path(folder)))
    accelerator.load_state()
    assert seen == paths[:1]


@pytest.mark.parametrize("is_automatic", [False, True])
def test_accelerate(tmp_path, is_automatic, caplog):
    from tests.support.accelerators import SafeCheckpointPlugin, accelerate, automatic

    def prepared():
        accelerator = accelerate.Accelerator(cpu=True, **automatic(tmp_path) if is_automatic else {})
        SafeCheckpointPlugin(mirror=None if is_automatic else str(tmp_path / "mirror")).attach(accelerator)
        return accelerator, accelerator.prepare(*trained().values())[0]

    (accelerator, model), name = prepared(), None if is_automatic else tmp_path / "last"
    for value in (1, 2):
        model[0].bias.data.fill_(value)
        path = accelerator.save_state(name)
    accelerator.save_state.__self__.undo()
    accelerator, model = prepared()
    with read_once(path):
        accelerator.load_state(name)
    flip(path / "state" / "optimizer.safetensors", -1)
    accelerator.load_state(name)
    assert model[0].bias[0] == (1 if is_automatic else 2)
    assert ("is the newest valid checkpoint" if is_automatic else "Fetching") in caplog.text


@pytest.mark.parametrize("way", ["resume", "path"])
def test_lightning(tmp_path, way):
    from tests.support import lightnings

    def wide():
        (model := lightnings.Net()).register_buffer("ballast", torch.rand(1 << 21))
        return model

    settings = {"model": wide, "max_epochs": 1, "saving": {}}
    lightnings.fit(tmp_path, **settings)
    with read_once(path := tmp_path / "step=5.ckpt"):
        lightnings.fit(tmp_path, resume=path if way == "path" else True, **settings)

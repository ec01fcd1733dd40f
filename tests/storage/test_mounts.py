import errno
import itertools
import os
import shutil
from pathlib import Path

import pytest
import torch

import safeckpt
from safeckpt.storage.common import syscalls
from safeckpt.storage.local import copy_replace
from tests.storage.test_power_cuts import NEW, OLD, overwrite, read_named, save_named, save_step_again
from tests.support.compare import assert_same
from tests.support.mounts import as_bucket_mount, refusing
from tests.support.runs import resumed, save_steps


@pytest.mark.parametrize("overwrites", [True, False])
def test_saving_works(tmp_path, large_state, monkeypatch, overwrites):
    safeckpt.save(large_state, tmp_path / "usual")
    as_bucket_mount(monkeypatch, overwrites=overwrites)
    for state in ("old", large_state):
        safeckpt.save(state, tmp_path / "file")
        safeckpt.save(state, tmp_path / "folder", max_shard_size="15MB")
    assert (tmp_path / "file").read_bytes() == (tmp_path / "usual").read_bytes()
    assert_same(safeckpt.load(tmp_path / "folder"), large_state)
    save_steps(tmp_path / "run", [1, 2, 2, 3], keep_last=2)
    assert resumed(tmp_path / "run") == (3, 3) and sorted(os.listdir(tmp_path / "run")) == [
        "checkpoint-2",
        "checkpoint-3",
    ]
    assert not list(tmp_path.rglob(".safeckpt*"))


@pytest.mark.parametrize("lacking", ["rename", "chmod", "pwrite"])
def test_each_lack_on_its_own(tmp_path, large_state, monkeypatch, lacking):
    for name in {lacking, lacking.replace("rename", "replace")}:
        monkeypatch.setattr(os, name, refusing(errno.ENOTSUP))
    if lacking == "pwrite":  # so that the smallest files are covered too
        monkeypatch.setattr(
            os,
            "pwrite",
            lambda fd, data, at: os.write(fd, data) if at == os.lseek(fd, 0, 1) else refusing(errno.ESPIPE)(),
        )
    for state in ("old", large_state):
        safeckpt.save(state, tmp_path / "file")
    assert_same(safeckpt.load(tmp_path / "file"), large_state)
    save_steps(tmp_path / "run", [1, 2], keep_last=1)
    assert resumed(tmp_path / "run") == (2, 2)


def read_run(top):
    newest = safeckpt.latest(top / "run")
    seen = newest and safeckpt.load(newest)["model"]["bias"][0].item()
    assert resumed(top / "run")[1] == (seen or -1) and not list(top.rglob(".safeckpt*"))
    return seen


SHARDS = {"max_shard_size": 64}
SCENARIOS = {
    "file": overwrite("file", {}, {})[:3],
    "shards over shards": overwrite("folder/", SHARDS, SHARDS)[:3],
    "shards over one": overwrite("folder/", {}, SHARDS)[:3],
    "one over shards": overwrite("folder/", SHARDS, {})[:3],
    "rotation": (
        lambda top: save_steps(top / "run", [OLD]),
        lambda top: save_steps(top / "run", [NEW], keep_last=1),
        read_run,
    ),
    "a step again": (lambda top: save_steps(top / "run", [OLD]), save_step_again, read_run),
    "a named folder": (lambda top: save_named(top, OLD), lambda top: save_named(top, NEW), read_named),
}


def content_of(top):
    return {path.relative_to(top): path.is_file() and path.read_bytes() for path in top.rglob("*")}


@pytest.mark.parametrize("name", SCENARIOS)
def test_a_kill_at_any_moment_leaves_old_or_new(tmp_path, monkeypatch, name):
    """What a killed writer has written stays, as a short file."""
    (prepare, save, read), top, images = SCENARIOS[name], tmp_path / "live", []
    as_bucket_mount(monkeypatch, overwrites=False)
    top.mkdir()
    prepare(top)

    def photographing(real):
        def call(*arguments, **options):
            if (image := content_of(top)) not in images[-1:]:
                grown = [key for key, data in image.items() if data and images and images[-1].get(key) != data]
                images.extend([image | {key: image[key][: len(image[key]) // 2]} for key in grown] + [image])
            return real(*arguments, **options)

        return call

    with monkeypatch.context() as patch:
        for module, call in (
            (os, "unlink"),
            (os, "rmdir"),
            (os, "mkdir"),
            (syscalls, "sync_file"),
            (copy_replace, "opened_anew"),
        ):
            patch.setattr(module, call, photographing(getattr(module, call)))
        patch.setattr(copy_replace.io, "FileIO", photographing(copy_replace.io.FileIO))
        save(top)
    seen = []
    for image in [*images, content_of(top)]:
        shutil.rmtree(copy := tmp_path / "copy", ignore_errors=True)
        copy.mkdir()
        for path, data in sorted(image.items()):
            Path(copy, path).mkdir() if data is False else Path(copy, path).write_bytes(data)
        seen.append(read(copy))
        save(copy)
        assert read(copy) == NEW
    assert [value for value, _ in itertools.groupby(seen)] == [OLD, NEW] and len(images) > 4


@pytest.mark.parametrize(
    ("call", "nth"), [("preadv", 1), ("preadv", 9), ("pwrite", 3), ("fsync", 0), ("stat", 2), ("listdir", 1)]
)
def test_a_stale_handle_is_outlived(tmp_path, monkeypatch, no_waiting, call, nth):
    real, calls = getattr(os, call), itertools.count()
    state, other = {"a": torch.rand(3_000_000)}, {"a": torch.zeros(3_000_000)}
    for attempt in (
        lambda: safeckpt.save(state, tmp_path / "file"),
        lambda: safeckpt.load_into(other, tmp_path / "file"),
    ):
        calls = itertools.count()
        stale = refusing(errno.ESTALE)
        with monkeypatch.context() as patch:
            patch.setattr(
                os,
                call,
                lambda *a, calls=calls, stale=stale, **k: (stale if next(calls) in (nth, nth + 1) else real)(*a, **k),
            )
            attempt()
    assert_same(other, state)


def test_a_handle_that_stays_stale_is_no_empty_run(tmp_path, monkeypatch, no_waiting):
    save_steps(tmp_path, [1])
    monkeypatch.setattr(os, "listdir", refusing(errno.ESTALE))
    with pytest.raises(OSError, match="Gave up after 6 attempts"):
        safeckpt.latest(tmp_path)


def test_a_note_does_not_hide_a_file_that_was_restored_by_hand(tmp_path, monkeypatch):
    safeckpt.save("restored", tmp_path / "copy")
    as_bucket_mount(monkeypatch)
    monkeypatch.setattr(copy_replace, "_copy", refusing(errno.EIO))
    with pytest.raises(OSError, match="Input/output"):
        safeckpt.save(torch.ones(9000), tmp_path / "file")
    assert len(safeckpt.load(tmp_path / "file")) == 9000
    (tmp_path / "file").write_bytes((tmp_path / "copy").read_bytes())
    assert safeckpt.load(tmp_path / "file") == "restored"

"""fsspec's other file systems, and URLs in general."""

import gc
import sys
import threading
import uuid
from pathlib import Path

import fsspec
import pytest
import torch
from fsspec.implementations.memory import MemoryFileSystem
from fsspec.spec import AbstractBufferedFile

import safeckpt
from safeckpt.storage.remote.secrets import without_credentials
from tests.support.compare import assert_same
from tests.support.runs import resumed, save_steps


class Upload(AbstractBufferedFile):
    """As most of fsspec's files, it commits whatever it has when it is closed."""

    def _upload_chunk(self, final=False):
        if final:
            self.fs.store[self.path] = fsspec.implementations.memory.MemoryFile(
                self.fs, self.path, self.buffer.getvalue()
            )
        return final


class Flaky(MemoryFileSystem):
    protocol = "flaky"
    faults = ()

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("flaky://"))

    def _open(self, path, mode="rb", **options):
        return Upload(self, path, mode) if mode == "wb" else super()._open(path, mode, **options)

    def cat_file(self, *arguments, **options):
        if self.faults:
            raise self.faults.pop()
        return super().cat_file(*arguments, **options)


fsspec.register_implementation("flaky", Flaky, clobber=True)


@pytest.fixture(params=["memory", "flaky"])
def top(request):
    return f"{request.param}://{uuid.uuid4().hex}"


def test_files_folders_and_runs(top, large_state):
    safeckpt.save(large_state, f"{top}/file")
    safeckpt.convert(f"{top}/file", f"{top}/folder", max_shard_size="15MB")
    assert_same(safeckpt.load(f"{top}/folder"), large_state)
    save_steps(f"{top}/run", [1, 2, 3, 3], keep_last=2)
    assert resumed(f"{top}/run") == (3, 3) and len(fsspec.filesystem("memory").ls(top.split(":/")[1] + "/run")) == 2


def test_a_failed_save_is_not_committed_by_closing_its_file(top, monkeypatch):
    from safeckpt.tensorio.write import flat_file

    def write_half(sink, *_):
        sink.write(memoryview(b"half"), 0)
        raise KeyboardInterrupt

    safeckpt.save("old", f"{top}/file")
    monkeypatch.setattr(flat_file, "write_file", write_half)
    with pytest.raises(KeyboardInterrupt):
        safeckpt.save("new", f"{top}/file")
    gc.collect()
    assert safeckpt.load(f"{top}/file") == "old" and len(fsspec.filesystem("memory").ls(top.split(":/")[1])) == 1


def test_passing_errors_are_retried_and_lasting_ones_are_not(monkeypatch, no_waiting):
    safeckpt.save(1, "flaky://state")
    monkeypatch.setattr(Flaky, "faults", [TimeoutError(), ConnectionResetError()])
    assert safeckpt.load("flaky://state") == 1
    monkeypatch.setattr(Flaky, "faults", [TimeoutError(), PermissionError("hunter2 is wrong")])
    with pytest.raises(PermissionError, match=r"\*\*\* is wrong.*flaky://state") as caught:
        safeckpt.load("flaky://state", storage_options={"password": "hunter2"})
    assert len(Flaky.faults) == 1 and caught.value.__context__ is None


@pytest.mark.parametrize(
    ("given", "shown"),
    [
        ("s3://key:se/cr+et@bucket/a:b@c", "s3://bucket/a:b@c"),
        ("s3://key:42/secret@bucket/a", "s3://bucket/a"),
        ("s3://key@bucket/a", "s3://bucket/a"),
        ("s3://bucket/a:b@c?d", "s3://bucket/a:b@c?d"),
        ("https://me:p@ss@host:8080/a@b?X-Amz-Signature=1", "https://host:8080/a@b"),
        ("https://token@host/a", "https://host/a"),
        ("az://box/a?sv=1&sig=2", "az://box/a"),
    ],
)
def test_what_is_shown_of_a_url(given, shown):
    assert without_credentials(f"at '{given}' it failed") == f"at '{shown}' it failed"


def test_urls_that_cannot_serve(tmp_path, monkeypatch):
    safeckpt.save(torch.ones(1), f"file://{tmp_path}/state")
    assert (tmp_path / "state").is_file()
    for url, told in (
        ("s4://a/b", "knows no s4"),
        ("simplecache::s3://a/b", "chained"),
        (Path("s3://a/b"), "as a string"),
        (f"{tmp_path}/s3:/a", "as a string"),
    ):
        with pytest.raises(ValueError, match=told):
            safeckpt.save(1, url)
    monkeypatch.setitem(sys.modules, "gcsfs", None)
    with pytest.raises(ImportError, match=r"gs://bucket/state.*pip install 'safeckpt\[gcs\]'"):
        safeckpt.save(1, "gs://bucket/state")


class SlowCopies(MemoryFileSystem):
    """A move returns while the server is still copying, and the target is empty meanwhile."""

    protocol = "slowcopies"

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.replace("slowcopies://", "/"))

    def mv(self, source, target):
        content = self.cat_file(source)
        self.pipe_file(target, b"")
        self.rm_file(source)
        threading.Timer(0.2, self.pipe_file, (target, content)).start()


def test_a_move_that_ends_after_it_has_returned_is_awaited():
    fsspec.register_implementation("slowcopies", SlowCopies, clobber=True)
    for value in (1, 2):
        safeckpt.save(value, url := "slowcopies://awaited/file")
        assert safeckpt.load(url) == value


def test_azure_gets_no_move(monkeypatch):
    """Its client removes the source of a copy that is still pending, and its uploads are atomic anyway."""
    monkeypatch.setattr(fsspec.core, "url_to_fs", lambda url: (MemoryFileSystem(), url.replace("az://", "/")))
    monkeypatch.setattr(MemoryFileSystem, "mv", pytest.fail)
    save_steps(root := f"az://{uuid.uuid4().hex}/run", [1, 2], keep_last=1)
    assert resumed(root) == (2, 2)

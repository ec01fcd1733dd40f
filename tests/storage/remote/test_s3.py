import errno
import io
import json
import logging
import signal
import subprocess
import time
import traceback
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import safeckpt
from safeckpt.storage import fs
from safeckpt.storage.common import interface
from safeckpt.storage.locations import resolve
from safeckpt.storage.remote import s3
from tests.support.compare import assert_same
from tests.support.models import Tied, snapshot, tiny
from tests.support.processes import environment, python, run
from tests.support.proxy import first
from tests.support.stores import KEY, SECRET


def test_an_object_has_the_bytes_of_a_local_file(bucket, large_state, path):
    for state in (large_state, {"small": torch.ones(2)}):
        safeckpt.save(state, bucket / "a b/é+?.safetensors", storage_options=bucket.options)
        safeckpt.save(state, path)
        assert bucket.get("a b/é+?.safetensors") == path.read_bytes()
        assert_same(safeckpt.load(bucket / "a b/é+?.safetensors", mmap=True, storage_options=bucket.options), state)
    assert len(bucket.keys()) == 1 and not bucket.uploads()


def test_the_other_calls(bucket, tmp_path, cli):
    model, other, given = Tied(), Tied(), {"storage_options": bucket.options}
    safeckpt.save_async(model, bucket / "one", **given)
    safeckpt.load_into(other, bucket / "one", **given)
    assert_same(snapshot(other), snapshot(model))
    torch.save(model.state_dict(), pickled := io.BytesIO())
    bucket.put("old.pt", pickled.getvalue())
    safeckpt.convert(bucket / "old.pt", bucket / "shards", max_shard_size=100, storage_options={"s3": bucket.options})
    safeckpt.convert(bucket / "shards", tmp_path / "local", **given)
    assert safeckpt.diff(tmp_path / "local", bucket / "one", **given).equal
    with pytest.raises(safeckpt.CheckpointError, match="would replace the source"):
        safeckpt.convert(bucket / "shards/", bucket / "shards", **given)
    options = [part for item in bucket.options.items() for part in ("-o", "=".join(item))]
    assert "embed.weight" in cli("inspect", bucket / "shards", *options).out
    bucket.flip("one")
    assert (
        cli("verify", bucket / "shards", *options).status == 0 and cli("verify", bucket / "one", *options).status == 1
    )


@pytest.mark.slow
def test_a_folder_over_any_other_layout(bucket, tmp_path):
    bucket.put("model/README.md", b"mine")
    for size, files in (("8KB", None), ("9KB", None), (None, 1), ("8KB", None)):
        model = tiny("GPT2LMHeadModel")
        safeckpt.save(model, bucket / "model", max_shard_size=size, storage_options=bucket.options)
        safeckpt.load_into(other := tiny("GPT2LMHeadModel"), bucket / "model", storage_options=bucket.options)
        assert_same(snapshot(other), snapshot(model))
        listed = (
            files or len(set(json.loads(bucket.get("model/model.safetensors.index.json"))["weight_map"].values())) + 1
        )
        assert len(bucket.keys()) == listed + len(["README.md", "config.json", "generation_config.json"])
    for key in bucket.keys("model/"):
        (tmp_path / key).write_bytes(bucket.get(f"model/{key}"))
    assert_same(snapshot(type(model).from_pretrained(tmp_path)), snapshot(model))


def test_writers_to_one_folder_take_turns(bucket):
    def save(value):
        state = {name: torch.full((8,), value) for name in "abc"}
        safeckpt.save(state, bucket / "shards", max_shard_size=64, storage_options=bucket.options)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(save, range(3)))
    assert (
        torch.cat(list(safeckpt.load(bucket / "shards", storage_options=bucket.options).values())).unique().numel() == 1
    )
    assert len(bucket.keys()) == 4


def test_a_partial_load_fetches_only_its_ranges(bucket, proxy, large_state):
    safeckpt.save(large_state, bucket / "state", storage_options=bucket.options)
    loaded = safeckpt.load(bucket / "state", keys="gaps", storage_options=proxy.options)
    assert_same(loaded["gaps"], large_state["gaps"])
    assert 0 < proxy.downloaded - loaded["gaps"].nbytes < 100_000 and len(proxy.requests) < 8


@pytest.mark.slow
def test_listings_are_paged_and_never_stale(bucket):
    folder = resolve(bucket / "many", bucket.options)
    bucket.put("many/empty/", b"")
    bucket.put("many-more", b"")
    assert fs.files_in(folder) == [] and not fs.exists(fs.join(folder, "absent"))
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: bucket.put(f"many/{n:04}", b""), range(1010)))
    assert fs.files_in(folder) == sorted(set(fs.listdir(folder)) - {"empty"}) == [f"{n:04}" for n in range(1010)]
    assert fs.read(fs.join(folder, "0000")) == b""
    with pytest.raises(FileNotFoundError, match="absent"):
        safeckpt.load(bucket / "absent/", storage_options=bucket.options)


@pytest.mark.parametrize(
    ("words", "fault"),
    [
        ("PUT partNumber=2", ("up", 100_000)),
        ("PUT partNumber=3", 503),
        ("POST uploadId", ("down", 0)),
        ("GET state", ("down", 3000)),
        ("GET state", ("down", 1_000_000)),
        ("GET state", 500),
        ("GET state", 408),
    ],
    ids=str,
)
def test_a_passing_fault_is_outlived(bucket, proxy, large_state, no_waiting, words, fault):
    proxy.fault = first(3 if fault == ("down", 1_000_000) else 1, words, fault)
    safeckpt.save(large_state, bucket / "state", storage_options=proxy.options)
    assert_same(safeckpt.load(bucket / "state", storage_options=proxy.options), large_state)
    assert proxy.fault.hits and not bucket.uploads()


def test_retries_are_bounded(bucket, proxy, no_waiting):
    safeckpt.save(torch.ones(10_000), bucket / "state", storage_options=bucket.options)
    proxy.fault = first(99, "GET state", ("down", 2000))
    with pytest.raises(OSError, match=r"connection was lost.*Gave up after 6 attempts.*s3://"):
        safeckpt.load(bucket / "state", storage_options=proxy.options)
    assert len(proxy.fault.hits) == 6


@pytest.mark.parametrize("words", ["PUT partNumber=3", "PUT partNumber=1", "POST uploadId"])
def test_a_failed_upload_is_aborted_at_once(bucket, proxy, large_state, words):
    safeckpt.save("old", bucket / "state", storage_options=bucket.options)
    proxy.fault = first(99, words, 403)
    with pytest.raises(PermissionError, match=r"Check the credentials.*s3://test-.*/state"):
        safeckpt.save(large_state, bucket / "state", storage_options=proxy.options)
    assert len(proxy.fault.hits) == 1 and not bucket.uploads()
    assert safeckpt.load(bucket / "state", storage_options=bucket.options) == "old"


def test_an_interrupted_upload_never_appears(bucket, large_state, monkeypatch):
    from safeckpt.core.tensors import transfer

    def gather(value, start, out, real=transfer.gather, **options):
        if value is large_state["bytes"]:
            raise KeyboardInterrupt
        real(value, start, out, **options)

    monkeypatch.setattr(transfer, "gather", gather)
    with pytest.raises(KeyboardInterrupt):
        safeckpt.save(large_state, bucket / "state", storage_options=bucket.options)
    assert bucket.keys() == bucket.uploads() == []


def test_a_writer_that_is_killed_in_mid_upload(bucket, proxy, large_state, monkeypatch):
    safeckpt.save("old", bucket / "state", storage_options=bucket.options)
    code = """
        import json, sys, torch, safeckpt
        safeckpt.save(torch.ones(10**7), sys.argv[1], storage_options=json.loads(sys.argv[2]))
    """
    with subprocess.Popen(python(code, bucket / "state", json.dumps(proxy.options)), env=environment()) as writer:

        def kill_before_the_end(request):
            return (writer.kill() or ("up", 0)) if "POST" in request and "uploadId" in request else None

        proxy.fault = kill_before_the_end
    assert writer.returncode == -signal.SIGKILL and len(bucket.uploads()) == 1
    assert safeckpt.load(bucket / "state", storage_options=bucket.options) == "old"
    safeckpt.save(large_state, bucket / "state", storage_options=bucket.options)
    assert len(bucket.uploads()) == 1  # for all that shows, its writer is alive
    monkeypatch.setattr(interface, "ABANDONED_AFTER_SECONDS", 0.001)
    time.sleep(1)
    safeckpt.save(large_state, bucket / "state", storage_options=bucket.options)
    assert not bucket.uploads()


def test_a_background_save_outlasts_the_script(bucket):
    code = """
        import json, sys, time, torch, safeckpt
        from safeckpt.tensorio.write import flat_file
        flat_file.draft_of = lambda *given, real=flat_file.draft_of: time.sleep(1) or real(*given)
        safeckpt.save_async(torch.ones(5_000_000), sys.argv[1], storage_options=json.loads(sys.argv[2]))
    """
    by_name = bucket.options | {"endpoint_url": bucket.options["endpoint_url"].replace("127.0.0.1", "localhost")}
    run(python(code, bucket / "state", json.dumps(by_name)))
    assert safeckpt.verify(bucket / "state", storage_options=bucket.options).ok


def test_an_object_that_is_replaced_under_a_reader_is_read_again(bucket, monkeypatch, no_waiting):
    from safetensors.torch import save

    old, new = (save({"w": torch.full((100_000,), value)}) for value in (1.0, 2.0))
    bucket.put("foreign", old)
    read_into, changes = s3.S3Store.read_into, [new]

    def racing(store, url, info, out, offset):
        if offset and changes:
            bucket.put("foreign", changes.pop())
        read_into(store, url, info, out, offset)

    monkeypatch.setattr(s3.S3Store, "read_into", racing)
    assert safeckpt.load(bucket / "foreign", storage_options=bucket.options)["w"].unique().tolist() == [2.0]


def test_lasting_faults_name_the_url_and_the_fix(bucket, proxy):
    url = "s3://no-such-bucket/run"
    calls = [safeckpt.load, safeckpt.latest, safeckpt.verify, lambda *a, **k: safeckpt.save(1, *a, **k)]
    calls.append(lambda *a, **k: safeckpt.Checkpointer(*a, {"a": 1}, **k).resume())
    for call in calls:
        proxy.requests.clear()
        with pytest.raises(FileNotFoundError, match=f"no such bucket. Create it.*{url}"):
            call(url, storage_options=proxy.options)
        assert len(proxy.requests) < 4
    with pytest.raises(ValueError, match="version cannot be named"):
        safeckpt.load(bucket / "state?versionId=1", storage_options=proxy.options)
    with pytest.raises(PermissionError, match="Unable to locate credentials"):
        safeckpt.load(bucket / "state", storage_options={"endpoint_url": proxy.address})


def test_credentials_reach_no_message_log_or_file(bucket, proxy, caplog, cli, capfd):
    caplog.set_level(logging.DEBUG, "safeckpt")
    root, given = f"s3://{KEY}:{SECRET}@{bucket.name}/run", {"storage_options": {"endpoint_url": proxy.address}}
    with safeckpt.Checkpointer(root, {"model": Tied()}, progress=True, background=False, **given) as ckpt:
        ckpt.save(1)
    seen = [
        capfd.readouterr().err,
        safeckpt.latest(root, **given),
        repr(safeckpt.inspect(f"{root}/checkpoint-1", **given)),
    ]
    for command in ("doctor", "latest", "inspect", "verify", "diff", "nonsense"):
        seen += cli(command, root, "-o", f"endpoint_url={proxy.address}", "--json")[1:]
    seen += cli("latest", root, root)[1:]
    proxy.fault = lambda _: 403
    for options in (
        given["storage_options"],
        {"endpoint_url": proxy.address, "config_kwargs": {"signature_version": SECRET}},
    ):
        with pytest.raises(OSError) as caught:
            safeckpt.load(root, storage_options=options)
        seen.append("".join(traceback.format_exception(caught.value)))
    everything = "".join([*seen, caplog.text, *(bucket.get(key).decode("latin1") for key in bucket.keys(""))])
    assert bucket / "run/checkpoint-1" in everything and SECRET not in everything and KEY not in everything
    assert caught.value.errno == errno.EIO

import errno
import itertools
import math
import os
import shutil

import pytest
import torch
from torch import nn

import safeckpt
from tests.ranks import incremental_runs
from tests.support.cases import Launch, each_case_of
from tests.support.compare import assert_same, shares_memory
from tests.support.files import flip, stock_tensors
from tests.support.incremental import (
    UNCHANGED,
    copies_in,
    first_release,
    mostly_frozen,
    network,
    room_of,
    save_each,
    sharing,
    step_once,
    weights_of,
)
from tests.support.processes import python, run
from tests.support.proxy import first

INDEX = "model.safetensors.index.json"


def assert_whole(root, weights, **options):
    found = safeckpt.checkpoints(root, **options)
    assert found
    for info in found:
        assert safeckpt.verify(info.path, **options).ok
        assert_same(dict(safeckpt.load(info.path, **options)["model"]), weights[info.step])


@pytest.mark.parametrize("background", [False, True])
def test_from_the_third_save_on_it_writes_little_more_than_what_has_changed(tmp_path, monkeypatch, background):
    counts, pwrite, state = [], os.pwrite, mostly_frozen(width=512)
    monkeypatch.setattr(os, "pwrite", lambda *given: counts.append(pwrite(*given)) or counts[-1])
    changed = 3 * sum(p.nbytes for p in state["model"].parameters() if p.requires_grad)  # with AdamW's moments
    weights, records = {}, []
    with safeckpt.Checkpointer(
        tmp_path, state, incremental=True, background=background, on_commit=records.append
    ) as ckpt:
        for step in range(1, 11):
            step_once(state)
            counts.clear()
            weights[step] = weights_of(state)
            ckpt.save(step)
            ckpt.wait()
            assert records[-1].bytes_written == pytest.approx(sum(counts), abs=1000)
            assert (changed < sum(counts) < 1.2 * changed) == (step >= 3)
    assert copies_in(tmp_path) == [[1, 3, 5, 7, 9], [2, 4, 6, 8, 10]]
    assert_whole(tmp_path, weights)


def test_each_checkpoint_stands_alone_and_is_plain_safetensors(tmp_path):
    _, weights = save_each(root := tmp_path / "run", state := mostly_frozen(), [1, 2, 3])
    shutil.copytree(root / "checkpoint-3", copy := tmp_path / "copy" / "checkpoint-3")
    shutil.rmtree(root / "checkpoint-1")
    for folder in (root / "checkpoint-3", copy):
        found = {name: each for file in folder.glob("*.safetensors") for name, each in stock_tensors(file).items()}
        assert_same(dict(sorted(found.items())), dict(sorted(weights[3].items())))
        with safeckpt.Checkpointer(folder.parent, other := mostly_frozen(1)) as ckpt:
            assert ckpt.resume() == 3
        assert_same(other["optimizer"].state_dict(), state["optimizer"].state_dict())
        assert_same(weights_of(other), weights[3])
    assert set(safeckpt.load(copy / UNCHANGED)) == set(stock_tensors(copy / UNCHANGED))


def test_any_structure_survives_being_divided(tmp_path):
    backbone, head = network()[:2], nn.Linear(256, 256)
    shared = [1, b"x" * 5000]
    odd = {"modules": nn.ModuleList([backbone[0], head, backbone[1]]), "a": shared, "b": shared, "count": 0}
    odd |= {"view": backbone[0].weight.detach()[3:, ::2], "tie": backbone[1].weight, "empty": torch.ones(0)}
    with safeckpt.Checkpointer(tmp_path / "run", {"odd": odd}, incremental=True) as ckpt:
        for odd["count"] in range(4):
            head.weight.data += 1
            ckpt.save(odd["count"])
    assert copies_in(tmp_path / "run", "state/odd-00002-of-00002.safetensors") == [[0, 2], [1, 3]]
    safeckpt.save(odd, tmp_path / "whole")
    assert_same(found := safeckpt.load(tmp_path / "run" / "checkpoint-3")["odd"], safeckpt.load(tmp_path / "whole"))
    assert found["a"] is found["b"] and shares_memory(found["view"], found["modules"]["0.weight"])


@pytest.mark.parametrize("keep_last", [None, 1, 2])
def test_a_frozen_weight_that_changes_behind_torchs_back_is_saved(tmp_path, keep_last):
    steps = itertools.count(1)

    def change(state):
        step_once(state)
        if (step := next(steps)) > 3:
            state["model"][9].weight.data.numpy()[200, 7] = step

    state = mostly_frozen()
    written, weights = save_each(tmp_path, state, range(1, 5), change, keep_last=keep_last)
    assert_whole(tmp_path, weights)
    assert 3 in sharing(written) and 4 not in sharing(written)
    if keep_last != 1:  # and then it leaves the shared file
        written, more = save_each(tmp_path, state, range(5, 9), change, keep_last=keep_last)
        assert sharing(written) == [7, 8]
        assert_whole(tmp_path, weights | more)


def test_it_finds_by_content_what_nothing_says_is_frozen(tmp_path):
    def change(state):
        state["model"][5].weight.data += 1

    written, weights = save_each(tmp_path, {"model": network().requires_grad_()}, range(1, 7), change)
    assert sharing(written) == [5, 6]
    assert_whole(tmp_path, weights)


def test_a_parameter_that_no_optimizer_steps_counts_as_frozen(tmp_path):
    (state := mostly_frozen())["model"].requires_grad_()
    assert sharing(save_each(tmp_path, state, range(1, 4))[0]) == [3]


def test_with_nothing_frozen_the_files_are_the_usual_ones_and_none_is_read(tmp_path, monkeypatch):
    for name in ("usual", "incremental"):
        model = network().requires_grad_()
        state = {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}
        monkeypatch.setattr(os, "link", lambda *_: pytest.fail("linked"))
        save_each(tmp_path / name, state, range(1, 5), incremental=name == "incremental", keep_last=1)
    names = [path.relative_to(tmp_path / "usual") for path in (tmp_path / "usual").rglob("*.safetensors")]
    assert all((tmp_path / "usual" / n).read_bytes() == (tmp_path / "incremental" / n).read_bytes() for n in names[:2])
    assert len(names) == 3


def test_a_wholly_frozen_entry_stays_one_file(tmp_path):
    save_each(tmp_path, mostly_frozen() | {"teacher": network(1)[:4]}, range(1, 5))
    assert copies_in(tmp_path, "state/teacher.safetensors") == [[1, 3], [2, 4]]


def test_a_save_with_no_step_before_it_does_not_upset_the_layout(tmp_path):
    idle = iter([False, False, True, False, False, False])
    (state := mostly_frozen())["model"][:12].requires_grad_()
    state["optimizer"] = torch.optim.SGD(
        [p for p in state["model"].parameters() if p.requires_grad], lr=0.5, weight_decay=0.01
    )
    save_each(tmp_path, state, range(1, 7), lambda state: next(idle) or step_once(state))
    assert copies_in(tmp_path) == [[1, 3, 5], [2, 4, 6]]


@pytest.mark.parametrize("keep_last", [None, 1, 2])
@pytest.mark.parametrize("is_hinted", [True, False])
def test_it_goes_on_after_each_restart(tmp_path, keep_last, is_hinted):
    def change(state):
        state["model"][5].weight.data += 1

    def state_of(seed):
        return {"model": network(seed) if is_hinted else network(seed).requires_grad_()}

    save_each(tmp_path, state_of(0), range(1, 5), change, keep_last=keep_last)
    for step in (5, 6, 7):
        written, weights = save_each(tmp_path, state_of(step), [step], change, keep_last=keep_last)
        assert sharing(written) == [step]
        assert_same(dict(safeckpt.load(tmp_path / f"checkpoint-{step}")["model"]), weights[step])


@pytest.mark.parametrize(
    ("options", "first_shared"),
    [
        ({"keep_last": 1}, 2),
        ({"keep_last": 2}, 3),
        ({"keep_last": 1, "keep_every": 3}, 2),
        ({"keep_last": 1, "keep_best": 1, "metric": "loss"}, 3),
        ({"keep_last": 2, "keep_best": 2, "metric": "loss", "keep_every": 5}, 3),
    ],
    ids=str,
)
def test_the_newest_checkpoint_has_nothing_in_common_with_its_fallback(tmp_path, options, first_shared):
    state = mostly_frozen(width=64)
    for step, loss in enumerate([5, 6, 4, 7, 7, 3, 2, 8, 8, 8], 1):
        written, _ = save_each(tmp_path, state, [step], metrics=lambda _, loss=loss: {"loss": loss}, **options)
        last_two = {info.step for info in safeckpt.checkpoints(tmp_path)[-2:]}
        assert len(last_two) == 1 or not any(last_two <= set(steps) for steps in copies_in(tmp_path))
        assert written[step] < 0.5 or step != first_shared


def test_a_damaged_file_is_not_passed_on(tmp_path, caplog):
    save_each(tmp_path, state := mostly_frozen(), [1, 2])
    flip(tmp_path / "checkpoint-1" / UNCHANGED, -5000)
    written, _ = save_each(tmp_path, state, [3, 4, 5])
    assert sharing(written) == [4, 5] and copies_in(tmp_path) == [[1], [2, 4], [3, 5]]
    assert f"checkpoint-1{os.sep}{UNCHANGED}" in caplog.text and "fails its checksum" in caplog.text
    assert safeckpt.verify(tmp_path / "checkpoint-5").ok


@pytest.mark.parametrize("name", [UNCHANGED, "model-00001-of-00002.safetensors", INDEX])
@pytest.mark.parametrize("harm", [os.unlink, lambda path: flip(path, -30), lambda path: flip(path, 20, 3)])
def test_damage_to_any_file_is_found_and_leaves_the_fallback(tmp_path, name, harm):
    _, weights = save_each(tmp_path, mostly_frozen(width=64), [1, 2, 3, 4])
    harm(tmp_path / "checkpoint-4" / name)
    assert not safeckpt.verify(tmp_path / "checkpoint-4").ok
    assert safeckpt.latest(tmp_path).endswith("checkpoint-3")
    with safeckpt.Checkpointer(tmp_path, state := mostly_frozen(1, width=64)) as ckpt:
        assert ckpt.resume() == 3
    assert_same(weights_of(state), weights[3])


def test_weights_of_another_step_are_refused(tmp_path):
    save_each(tmp_path, mostly_frozen(width=64), [1, 2])
    for file in (tmp_path / "checkpoint-1").glob("model*"):
        shutil.copy(file, tmp_path / "checkpoint-2")
    with pytest.raises(safeckpt.CorruptCheckpointError, match="not the file that was saved with the manifest"):
        safeckpt.load(tmp_path / "checkpoint-2")


def test_nan_in_a_shared_file_is_still_seen(tmp_path):
    (state := mostly_frozen())["model"][0].weight.data[0, 0] = math.nan
    with safeckpt.Checkpointer(tmp_path, state, incremental=True) as ckpt:
        for step in (1, 2, 3):
            ckpt.save(step)
    assert len(copies_in(tmp_path)) < 3 and all(info.diverged for info in safeckpt.checkpoints(tmp_path))


@pytest.mark.parametrize("code", [errno.EPERM, errno.EMLINK])
def test_where_links_are_refused_it_writes_in_full(tmp_path, monkeypatch, caplog, code):
    def refuse(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os, "link", refuse)
    written, weights = save_each(tmp_path, mostly_frozen(), range(1, 7))
    assert set(written.values()) == {1}
    assert caplog.text.count("incremental saves write everything") == (code == errno.EPERM)
    assert_whole(tmp_path, weights)


def test_a_step_that_is_saved_again_or_rolled_back_to(tmp_path):
    _, weights = save_each(tmp_path, state := mostly_frozen(), [1, 2, 3, 3, 4])
    assert copies_in(tmp_path) == [[1, 3], [2, 4]]
    with safeckpt.Checkpointer(tmp_path, state, incremental=True) as ckpt:
        ckpt.resume(2)
        step_once(state)
        ckpt.save(3)
    assert copies_in(tmp_path) == [[1, 3], [2]]
    assert_whole(tmp_path, weights | {3: weights_of(state)})


def test_list_and_prune_report_real_room(tmp_path, cli):
    save_each(tmp_path, mostly_frozen(), range(1, 7))
    listed = cli("list", tmp_path, "--json").json
    assert listed["nbytes"] == room_of(tmp_path) < 0.5 * sum(each["nbytes"] for each in listed["checkpoints"])
    assert "They share files" in cli("list", tmp_path).out
    for keep_last in (4, 1):
        before, planned = room_of(tmp_path), cli("prune", tmp_path, "--keep-last", keep_last, "--json").json
        done = cli("prune", tmp_path, "--keep-last", keep_last, "--yes", "--json").json
        assert planned["nbytes"] == done["nbytes"] == before - room_of(tmp_path) > 0
    assert "share" not in cli("list", tmp_path).out


def test_the_other_commands_take_it(tmp_path, cli):
    save_each(tmp_path / "usual", mostly_frozen(), [1, 2, 3], incremental=False)
    _, weights = save_each(tmp_path / "run", mostly_frozen(), [1, 2, 3])
    path = tmp_path / "run" / "checkpoint-3"
    assert cli("diff", tmp_path / "usual" / "checkpoint-3", path).status == 0
    assert cli("doctor", tmp_path / "run").status == cli("inspect", path).status == 0
    safeckpt.convert(path, tmp_path / "converted", entry="model")
    safeckpt.average([path, path], tmp_path / "mean.safetensors")
    for name in ("converted", "mean.safetensors"):
        assert_same(dict(safeckpt.load(tmp_path / name)), weights[3])


def test_saving_the_same_weights_into_the_checkpoint_changes_nothing(tmp_path):
    save_each(tmp_path, state := mostly_frozen(), [1])
    safeckpt.save(state["model"], path := tmp_path / "checkpoint-1")
    state["model"][0].weight.data[0, 0] += 1
    with pytest.raises(safeckpt.CheckpointError, match="is a training checkpoint"):
        safeckpt.save(state["model"], path)
    assert safeckpt.verify(path).ok and not (path / "model.safetensors").exists()


def test_the_first_release_resumes_from_it(tmp_path):
    save_each(tmp_path / "run", state := mostly_frozen() | {"other": network(1)}, [1, 2, 3])
    torch.save({key: each.state_dict() for key, each in state.items()}, tmp_path / "expected")
    code = """
        import sys
        sys.path.insert(0, sys.argv[1])
        import torch, safeckpt
        from tests.support.compare import assert_same
        from tests.support.incremental import mostly_frozen, network

        assert not hasattr(safeckpt, "checkpoints")
        root, expected = f"{sys.argv[2]}/run", torch.load(f"{sys.argv[2]}/expected")
        assert_same(safeckpt.load(safeckpt.latest(root))["model"], expected["model"])
        with safeckpt.Checkpointer(root, state := mostly_frozen(5) | {"other": network(6)}, keep_last=1) as ckpt:
            assert ckpt.resume() == 3
            ckpt.save(4)
        assert_same({key: each.state_dict() for key, each in state.items()}, expected)
    """
    run(python(code, first_release(tmp_path), tmp_path))
    assert os.listdir(tmp_path / "run") == ["checkpoint-4"]


def test_a_mirror_on_a_disk(tmp_path):
    _, weights = save_each(tmp_path / "run", mostly_frozen(), range(1, 6), mirror=tmp_path / "mirror", keep_last=3)
    assert copies_in(tmp_path / "mirror") == [[3, 5], [4]]
    assert not (tmp_path / "mirror/checkpoint-5" / UNCHANGED).samefile(tmp_path / "run/checkpoint-5" / UNCHANGED)
    assert_whole(tmp_path / "mirror", weights)


def test_a_store_with_no_copies_gets_everything(caplog):
    written, weights = save_each(root := "memory://incremental/run", mostly_frozen(width=64), range(1, 5), keep_last=2)
    assert set(written.values()) == {1} and caplog.text.count("incremental saves write everything") == 1
    assert_whole(root, weights)


def uploads_by_step(proxy, root, steps, **options):
    """The share of a checkpoint that went to the store at each save."""
    state, shares, weights = mostly_frozen(steps[0], width=400), {}, {}
    with safeckpt.Checkpointer(root, state, incremental=True, storage_options=proxy.options, **options) as ckpt:
        ckpt.resume()
        for step in steps:
            step_once(state)
            before, weights[step] = proxy.uploaded + proxy.downloaded, weights_of(state)
            ckpt.save(step)
            ckpt.wait()
            shares[step] = (proxy.uploaded + proxy.downloaded - before) / sum(
                each.nbytes for each in weights[step].values()
            )
    return shares, weights


@pytest.mark.slow
@pytest.mark.parametrize("is_mirror", [False, True])
def test_s3_copies_on_the_server(tmp_path, bucket, proxy, is_mirror):
    root, options = (tmp_path / "a", {"mirror": bucket / "run"}) if is_mirror else (bucket / "run", {})
    shares, weights = uploads_by_step(proxy, root, [1, 2, 3], keep_last=2, **options)
    assert sharing(shares) == [3]
    shares, more = uploads_by_step(proxy, tmp_path / "b" if is_mirror else root, [4, 5], keep_last=2, **options)
    assert sharing(shares) == [4, 5] and not bucket.uploads()
    assert_whole(bucket / "run", weights | more, storage_options=bucket.options)


@pytest.mark.slow
def test_s3_copies_a_large_file_in_parts(bucket, proxy, monkeypatch):
    monkeypatch.setattr("safeckpt.storage.remote.s3._COPIED_PART", 1)
    state = mostly_frozen(width=530)
    written, weights = save_each(bucket / "run", state, [1, 2], keep_last=1, storage_options=proxy.options)
    assert sharing(written) == [2]
    assert any(f"checkpoint-2/{UNCHANGED}" in line and "partNumber=3" in line for line in proxy.requests)
    assert_whole(bucket / "run", weights, storage_options=bucket.options)


@pytest.mark.slow
def test_s3_holds_a_file_to_its_etag(bucket, proxy):
    uploads_by_step(proxy, bucket / "run", [1, 2])
    bucket.flip(f"run/checkpoint-1/{UNCHANGED}")
    shares, _ = uploads_by_step(proxy, bucket / "run", [3, 4])
    assert sharing(shares) == [4] and safeckpt.verify(bucket / "run/checkpoint-3", storage_options=bucket.options).ok


@pytest.mark.slow
def test_s3_publishes_no_copy_of_a_file_that_is_replaced_meanwhile(bucket, proxy):
    uploads_by_step(proxy, bucket / "run", [1, 2])
    is_copy = first(1, f"PUT checkpoint-3/{UNCHANGED}", True)

    def replace_the_source(request):
        if is_copy(request):
            bucket.flip(f"run/checkpoint-1/{UNCHANGED}")

    proxy.fault = replace_the_source
    shares, weights = uploads_by_step(proxy, bucket / "run", [3])
    assert is_copy.hits and not sharing(shares) and not bucket.uploads()
    assert_same(dict(safeckpt.load(bucket / "run/checkpoint-3", storage_options=bucket.options)["model"]), weights[3])


@pytest.mark.slow
def test_s3_that_refuses_a_copy_gets_an_upload(bucket, proxy, caplog):
    _, weights = uploads_by_step(proxy, bucket / "run", [1, 2])
    proxy.fault = first(1, f"PUT checkpoint-3/{UNCHANGED}", 403)
    shares, more = uploads_by_step(proxy, bucket / "run", [3, 4, 5])
    assert sharing(shares) == [5] and "was refused" in caplog.text and not bucket.uploads()
    assert_whole(bucket / "run", weights | more, storage_options=bucket.options)


@pytest.mark.slow
def test_s3_takes_a_changed_file_after_its_copy(bucket):
    steps = itertools.count(1)

    def change(state):
        state["model"][0].weight.data += next(steps) == 3

    written, weights = save_each(bucket / "run", mostly_frozen(), [1, 2, 3], change, storage_options=bucket.options)
    assert not sharing(written)
    assert_whole(bucket / "run", weights, storage_options=bucket.options)


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    return Launch(incremental_runs, tmp_path_factory.mktemp("ranks"))


@each_case_of(incremental_runs)
def test_on_two_ranks(two_ranks, name):
    two_ranks.check(name)


@pytest.fixture(scope="module")
def three_ranks(two_ranks):
    return Launch(incremental_runs, two_ranks.folder, ranks=3)


@pytest.mark.slow
@each_case_of(incremental_runs, ranks=3)
def test_on_three_ranks(three_ranks, name):
    three_ranks.check(name)


def test_the_first_release_reads_shards_that_were_shared(two_ranks, tmp_path):
    code = """
        import sys
        sys.path.insert(0, sys.argv[1])
        import safeckpt
        from tests.support.compare import assert_same

        ours, full = (safeckpt.latest(f"{sys.argv[2]}/{name}") for name in ("run", "full"))
        assert not hasattr(safeckpt, "checkpoints") and safeckpt.verify(ours).ok
        assert_same(safeckpt.load(ours), safeckpt.load(full))
    """
    assert list(two_ranks.folder.glob("fsdp2/run/*/state/model.pieces-1.unchanged.safetensors"))
    run(python(code, first_release(tmp_path), two_ranks.folder / "fsdp2"))

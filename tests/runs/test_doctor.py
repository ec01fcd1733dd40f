import math
import os
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import safeckpt
from safeckpt.runs.doctor import check_run
from tests.fixtures.contents import STOCK
from tests.support.files import flip
from tests.support.runs import save_steps, set_value, small_state

TOKEN = "hf_" + "Q" * 34


@pytest.fixture(scope="module")
def stock_run(tmp_path_factory):
    from tests.support.trainers import gpt2, trained

    root = tmp_path_factory.mktemp("stock")
    trained(root, gpt2, safe=False, max_steps=8, logging_strategy="steps", logging_steps=4)
    return root


@pytest.fixture
def root(stock_run, tmp_path):
    return shutil.copytree(stock_run, tmp_path / "run")


def rewrite(change):
    def damage(folder):
        weights = load_file(folder / "model.safetensors")
        save_file(dict(change(name, value.clone()) for name, value in weights.items()), folder / "model.safetensors")

    return damage


def cut(name):
    return lambda folder: os.truncate(folder / name, (folder / name).stat().st_size // 2)


def remove(*names):
    return lambda folder: [(folder / name).unlink() for name in names]


def by_code(problems):
    return {problem.code: problem.message for problem in problems}


def listing(root):
    return {path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in (root, *root.rglob("*"))}


@pytest.mark.parametrize(
    ("damage", "status", "code", "told"),
    [
        (cut("model.safetensors"), "damaged", "corrupt", "model.safetensors: the file is cut short"),
        (cut("optimizer.pt"), "damaged", "corrupt", "optimizer.pt: this torch.save file is cut short"),
        (lambda folder: os.truncate(folder / "optimizer.pt", 0), "damaged", "corrupt", "the file is empty"),
        (lambda folder: os.truncate(folder / "rng_state.pth", 2), "damaged", "corrupt", "cut short"),
        (lambda f: shutil.copy(f / "../checkpoint-4/trainer_state.json", f), "damaged", "renamed", "holds step 4"),
        (lambda f: (f / "rng_state.pth").rename(f / "rng_state_1.pth"), "incomplete", "missing-file", "some of the"),
        (cut("trainer_state.json"), "damaged", "corrupt", "not a valid trainer state"),
        (lambda folder: flip(folder / "optimizer.pt", 500), "damaged", "corrupt", "is damaged"),
        (remove("optimizer.pt"), "incomplete", "no-optimizer", "lacks the 'optimizer' state"),
        (remove("model.safetensors"), "incomplete", "missing-file", "lacks the 'model' state"),
        (remove("trainer_state.json", "rng_state.pth"), "incomplete", "unfinished", "no trainer_state.json"),
        (rewrite(lambda k, v: (k, torch.empty(0))), "incomplete", "empty-weights", "ZeRO-3"),
        (rewrite(lambda k, v: (k, v * math.nan if "wpe" in k else v)), "damaged", "nan-weights", "wpe.weight'"),
    ],
)
def test_a_stock_trainers_faults(root, damage, status, code, told):
    damage(root / "checkpoint-8")
    before, report = listing(root), check_run(str(root), thorough=True)
    bad, good = report.checkpoints
    assert (bad.status, bad.problems[0].code, good.status, good.problems) == (status, code, "valid", [])
    assert told in bad.problems[0].message
    assert report.resume.path == safeckpt.latest(root) == str(root / "checkpoint-4") and report.steps_lost == 4
    assert listing(root) == before


@pytest.mark.parametrize("prefix", ["module.", "_orig_mod."])
def test_wrapper_prefixes_and_infinite_masks_do_not_stop_a_resume(root, prefix):
    rewrite(lambda k, v: (prefix + k, v.fill_(-math.inf) if "wpe" in k else v))(root / "checkpoint-8")
    newest = check_run(str(root), thorough=True).resume
    assert newest.number == 8 and repr(prefix) in by_code(newest.warnings)["wrapper-prefix"]


@pytest.mark.parametrize("token", [TOKEN, "of-a-private-hub"])
def test_a_token_is_reported_and_never_printed(root, cli, token):
    from tests.support.trainers import arguments

    assert "token" not in cli("doctor", root).out.replace(str(root), "")
    for folder in (root, root / "checkpoint-4"):
        torch.save(arguments(root, hub_token=token), folder / "training_args.bin")
    for call in (("doctor", root), ("doctor", root, "--json")):
        status, out, err = cli(*call)
        assert status == 0 and out.count("training_args.bin: it holds a token") == 2 and token not in out + err
    for command in ("inspect", "verify"):
        assert token not in "".join(cli(command, root / "training_args.bin")[1:])


def test_deepspeeds_own_files_make_up_for_empty_weights(root):
    folder = root / "checkpoint-8"
    rewrite(lambda k, v: (k, torch.empty(0)))(folder)
    shutil.copytree(STOCK / "zero3/global_step3", folder / "global_step8")
    (folder / "optimizer.pt").unlink()
    newest = check_run(str(root), thorough=True).resume
    assert newest.number == 8 and "safeckpt export" in by_code(newest.warnings)["empty-weights"]
    shard = folder / "global_step8/bf16_zero_pp_rank_1_mp_rank_00_optim_states.pt"
    shard.rename(root / "away")
    assert check_run(str(root), thorough=True).checkpoints[0].problems[0][:2] == ("missing-file", str(shard))
    (root / "away").rename(shard)
    flip(shard, 500)
    assert check_run(str(root), thorough=True).resume.number == 4


def test_inspect_and_verify_know_a_trainers_folder(root):
    summary = safeckpt.inspect(root / "checkpoint-8")
    assert summary.step == 8 and list(summary.metrics) == ["loss"]
    cut("optimizer.pt")(root / "checkpoint-8")
    cut("model.safetensors")(root / "checkpoint-8")
    assert len(safeckpt.verify(root / "checkpoint-8").problems) == 2
    cut("config.json")(root / "checkpoint-4")
    remove("trainer_state.json")(root / "checkpoint-4")
    assert [each.split()[-1] for each in safeckpt.verify(root / "checkpoint-4").problems][1:] == ["written."]


@pytest.mark.parametrize("automatic", [True, False])
def test_a_stock_accelerator(tmp_path, automatic):
    from tests.support import accelerators

    job = accelerators.Job(safe=False, tied=False, **accelerators.automatic(tmp_path) if automatic else {})
    saved = [job.accelerator.save_state(tmp_path / f"step_{step}") for step in (10, 20, 30)]
    os.unlink(saved[2] / "optimizer_1.bin")
    os.unlink(saved[1] / "random_states_0.pkl")
    report = check_run(str(tmp_path), thorough=True)
    assert [each.problems[0].code for each in report.lost] == ["missing-file", "unfinished"]
    assert report.resume.path == safeckpt.latest(tmp_path) == str(saved[0])
    assert report.steps_lost == (None if automatic else 20)


def test_our_own_run(tmp_path):
    save_steps(tmp_path, [1, 2, 3])
    with safeckpt.Checkpointer(tmp_path, state := small_state()) as ckpt:
        ckpt.resume()
        set_value(state, math.nan)
        ckpt.save(4)
    (tmp_path / "checkpoint-3/safeckpt_manifest.json").unlink()
    (tmp_path / f".safeckpt-new-5-{'0' * 16}").mkdir()
    (tmp_path / "checkpoint-1").rename(tmp_path / "best")
    report = check_run(str(tmp_path), thorough=True)
    found = [(each.number, [fault.code for fault in (*each.problems, *each.warnings)]) for each in report.checkpoints]
    assert found == [(5, ["unfinished"]), (4, ["nan-weights"]), (3, ["unfinished"]), (2, []), (None, [])]
    assert (report.resume.number, report.steps_lost) == (2, 3)
    assert "half written" in safeckpt.verify(tmp_path / "checkpoint-3").problems[0]
    assert check_run(str(tmp_path / "best"), thorough=True).resume.path == str(tmp_path / "best")


def test_weights_alone_get_a_warning(tmp_path):
    with safeckpt.Checkpointer(tmp_path, {"model": torch.nn.DataParallel(torch.nn.Linear(1, 1)).state_dict()}) as ckpt:
        ckpt.save(1)
    assert list(by_code(check_run(str(tmp_path), thorough=True).resume.warnings)) == ["no-optimizer", "wrapper-prefix"]


def test_checkpoints_in_no_known_order_never_pass_for_none(root, tmp_path, cli):
    (root / "checkpoint-8").rename(root / "checkpoint-0008")
    assert safeckpt.latest(root) == str(root / "checkpoint-0008")
    (root / "checkpoint-0008").rename(root / "step_8")
    (root / "checkpoint-4").rename(root / "epoch_1")
    assert cli("latest", root)[:2] == (2, "") and "do not say which is the newest" in cli("doctor", root).out
    safeckpt.save(1, tmp_path / "checkpoint-100.pt")
    assert cli("latest", tmp_path)[:2] == (2, "")


def test_whole_states_from_save_and_edited_configs(tmp_path):
    from tests.support.models import tiny

    with safeckpt.Checkpointer(tmp_path, small_state() | {"model": tiny("GPT2LMHeadModel")}) as ckpt:
        ckpt.save(1)
    cut("config.json")(tmp_path / "checkpoint-1")
    safeckpt.save(small_state(), f"{tmp_path}/checkpoint-2/")
    report = check_run(str(tmp_path), thorough=True)
    assert [list(by_code(each.problems + each.warnings)) for each in report.checkpoints] == [[], ["changed-config"]]

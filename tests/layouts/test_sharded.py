"""The kept samples of stock sharded checkpoints, and folders that one process can write."""

import json
import math
import os
import pickle
import shutil
import zipfile

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict

import safeckpt
from safeckpt.layouts.torch_save import stored
from safeckpt.storage.common import syscalls
from tests.fixtures.contents import STOCK
from tests.layouts.torch_save.test_loader import Calls, Config
from tests.support import stock
from tests.support.compare import assert_same
from tests.support.files import flip
from tests.support.processes import python, run
from tests.support.sharded import assert_carried_over, resume_run, save_run, state_under, take_steps, whole

pytestmark = pytest.mark.filterwarnings("ignore:.*(single process|known hole)")
SAMPLES = ["zero2", "zero3", "dcp", "files", "files-of-torch-2.6", "files-of-torch-2.10"]
FORMATS = {"zero": "DeepSpeed ZeRO", "dcp": "torch.distributed.checkpoint", "file": "DTensor files"}


@pytest.fixture
def copy_of(tmp_path):
    return lambda name, place=None: shutil.copytree(STOCK / name, tmp_path / (place or name))


@pytest.mark.parametrize("name", SAMPLES)
def test_a_sample_opens_with_few_files_open(name, monkeypatch, tmp_path):
    monkeypatch.setattr(syscalls, "open_file_limit", lambda: 1)
    stock.assert_loads_as_live(STOCK / name)
    assert_carried_over(whole(stock.plain_resumed(STOCK / name)), stock.live_state(STOCK / name))
    summary = safeckpt.inspect(STOCK / name)
    assert summary.format == FORMATS[name[:4]] and summary.checksummed and len(summary.files) > 2
    assert summary.tensors["model.head.weight"].tied_to == (None if name == "dcp" else "model.embed.weight")
    safeckpt.convert(STOCK / name, tmp_path / "all")
    assert safeckpt.diff(STOCK / name, tmp_path / "all").equal


def test_nothing_that_the_files_name_is_imported():
    code = """
        import sys, safeckpt
        sys.modules["deepspeed"] = None
        assert all(safeckpt.load(path)["optimizer"]["state"] for path in sys.argv[1:])
        assert not {"torch.distributed.checkpoint", "torch.distributed.tensor"} & sys.modules.keys()
    """
    run(python(code, *(STOCK / name for name in SAMPLES)))


@pytest.mark.parametrize("name", ["zero3", "dcp", "files"])
def test_in_a_store(bucket, name):
    for path in filter(lambda path: path.is_file(), (STOCK / name).rglob("*")):
        bucket.put(f"run/{path.relative_to(STOCK / name)}", path.read_bytes())
    assert_same(safeckpt.load(bucket / "run", storage_options=bucket.options), safeckpt.load(STOCK / name))


@pytest.mark.parametrize(
    ("name", "prefix"), [("zero2/global_step3", "global_step"), ("dcp", "step-"), ("files", "checkpoint-")]
)
def test_a_run_of_them(copy_of, tmp_path, cli, name, prefix):
    older, newer = (copy_of(name, f"{prefix}{step}") for step in (3, 4))
    assert safeckpt.latest(tmp_path) == str(newer) and [each.step for each in safeckpt.checkpoints(tmp_path)] == [3, 4]
    file = max(newer.iterdir(), key=lambda path: (path.name != ".metadata", path.stat().st_size))
    os.truncate(file, 100)
    report = cli("doctor", tmp_path, "--json").json
    assert report["resume_from"] == safeckpt.latest(tmp_path) == str(older) and file.name in json.dumps(report)
    state = state_under("plain")
    assert resume_run(tmp_path, state) == 3
    assert_carried_over(whole(state), stock.live_state(STOCK / name.partition("/")[0]))


@pytest.mark.parametrize("text", ["global_step3\n", "\ufeffglobal_step3\r\n", None])
def test_latest_as_people_leave_it(copy_of, text):
    folder = copy_of("zero2")
    (folder / "latest").unlink() if text is None else (folder / "latest").write_bytes(text.encode())
    assert safeckpt.inspect(folder).step == 3


def test_latest_names_what_is_gone(copy_of):
    (folder := copy_of("zero2")).joinpath("latest").write_text("global_step9")
    with pytest.raises(safeckpt.CorruptCheckpointError, match="names 'global_step9'"):
        safeckpt.load(folder)


def test_weights_need_no_optimizer_files_below_stage_3(copy_of, caplog):
    first, second = sorted((folder := copy_of("zero2")).glob("*/*optim*"))
    second.unlink()
    safeckpt.load_into(state_under("plain")["model"], folder)
    with pytest.raises(safeckpt.CorruptCheckpointError, match=f"{second.name}.*keys='model'"):
        safeckpt.load(folder)
    first.unlink()
    assert not safeckpt.load(first.parent)["optimizer"] and first.name in caplog.text
    assert first.name in safeckpt.verify(folder).problems[0]
    with pytest.raises(safeckpt.MismatchError, match="optimizer"):
        safeckpt.load_into(state_under("plain"), folder)


def test_latest_is_out_of_date_once_the_run_has_gone_on(copy_of):
    save_run(folder := copy_of("zero2"), state_under("plain"), 100)
    with pytest.raises(FileNotFoundError, match="checkpoint-100"):
        safeckpt.load(folder)


def test_as_torchtitan_saves(tmp_path):
    saved, resumed = take_steps(state_under("plain"), 2), state_under("plain", 1)
    options = StateDictOptions(flatten_optimizer_state_dict=True)
    weights, moments = get_state_dict(saved["model"], saved["optimizer"], options=options)
    dcp.save({"model": weights, "optimizer": moments}, checkpoint_id=tmp_path / "nested")
    safeckpt.load_into({key: resumed[key] for key in ("model", "optimizer")}, tmp_path / "nested")
    assert_same(whole(resumed)["moments"], whole(saved)["moments"])
    dcp.save(
        {**weights, "optimizer": moments, "train_state": {"step": torch.tensor(2)}}, checkpoint_id=tmp_path / "top"
    )
    safeckpt.average([tmp_path / "top"] * 2, tmp_path / "mean")
    assert_same(safeckpt.load(tmp_path / "mean")["gate.weight"], weights["gate.weight"])


@pytest.mark.parametrize(
    ("file", "words"),
    [
        ("layer_0_expert_1_mp_rank_00_model_states.pt", "expert parallelism"),
        ("layer_01-model_states.pt", "pipeline parallelism"),
        ("mp_rank_01_model_states.pt", "tensor or pipeline"),
        ("offloaded_tensors", "NVMe"),
    ],
)
def test_a_variant_is_refused_by_name(copy_of, tmp_path, caplog, file, words):
    older, folder = (copy_of("zero2/global_step3", f"checkpoint-{step}") for step in (1, 2))
    (folder / file).touch()
    for action in (safeckpt.load, safeckpt.verify):
        with pytest.raises(safeckpt.CheckpointError, match=words):
            action(folder)
    assert safeckpt.latest(tmp_path) == str(older) and words in caplog.text


def test_one_file_alone_names_the_folder(tmp_path):
    file = STOCK / "dcp/__0_0.distcp"
    for path in (file, STOCK / "dcp/.metadata"):
        for action in (safeckpt.load, safeckpt.verify):
            with pytest.raises(safeckpt.CheckpointError, match=f"Pass the folder, {STOCK / 'dcp'}"):
                action(path)
    assert "pass its folder" in safeckpt.verify(shutil.copy(file, tmp_path / "renamed.pt")).problems[0]
    with pytest.raises(safeckpt.UnsupportedValueError, match=r"one rank's part.*Pass the folder"):
        safeckpt.load(STOCK / "files/model_world_size_3_rank_0.pt")


def test_rank_files_under_other_names(tmp_path):
    for rank in range(3):
        shutil.copy(STOCK / f"files/model_world_size_3_rank_{rank}.pt", tmp_path / f"ckpt-rank{rank:02}.pth")
    assert_same(safeckpt.load(tmp_path), safeckpt.load(STOCK / "files")["model"])
    shutil.copy(tmp_path / "ckpt-rank01.pth", tmp_path / "ckpt-rank02.pth")
    with pytest.raises(safeckpt.CorruptCheckpointError, match="leave a gap"):
        safeckpt.load(tmp_path)
    (tmp_path / "ckpt-rank02.pth").unlink()
    with pytest.raises(safeckpt.CorruptCheckpointError, match=r"ckpt-rank02\.pth.*missing"):
        safeckpt.load(tmp_path)


def test_plain_shards_are_never_taken_for_whole(tmp_path):
    for rank in range(2):
        torch.save({"w": torch.ones(3)}, tmp_path / f"model_rank{rank}.pt")
    assert_same(safeckpt.load(tmp_path), {"w": torch.ones(3)})
    torch.save({"w": torch.zeros(3)}, tmp_path / "model_rank1.pt")
    with pytest.raises(safeckpt.CheckpointError, match="FSDP1 and Megatron"):
        safeckpt.load(tmp_path)


def test_dcp_gives_back_what_it_was_given(tmp_path, monkeypatch):
    monkeypatch.setattr(stored, "_READ_AT_ONCE", 64)
    model = torch.nn.Linear(2, 2)
    optimizers = [torch.optim.AdamW(model.parameters()) for _ in range(2)]
    model(torch.ones(2)).sum().backward()
    optimizers[0].step()
    state = {
        "a.b": {"c.d": torch.rand(9, 11).t(), "e": torch.rand(2, 3, 4, 5).to(memory_format=torch.channels_last)},
        "list": [torch.ones(0, 2), {"x": torch.tensor(1j, dtype=torch.complex128)}, 3],
        "values": (1, torch.arange(3), b"x", {2}),
        "optimizers": [dict(sorted(each.state_dict().items())) for each in optimizers],
    }
    dcp.save(state, checkpoint_id=tmp_path)
    loaded = safeckpt.load(tmp_path)
    torch.testing.assert_close([loaded[key] for key in ("a.b", "list")], [state["a.b"], state["list"]], rtol=0, atol=0)
    assert_same(loaded["values"], state["values"])
    assert [list(each["state"]) for each in loaded["optimizers"]] == [[0, 1], []]


def test_what_needs_code_is_left_alone(tmp_path):
    state = {"model": {"w": torch.ones(2)}, "config": Config(), "code": Calls(os.mkdir, str(tmp_path / "ran"))}
    dcp.save(state, checkpoint_id=tmp_path)
    assert_same(safeckpt.load(tmp_path, keys="model"), {"model": state["model"]})
    with pytest.raises(safeckpt.UnsafePickleError, match="Config"):
        safeckpt.load(tmp_path)
    (tmp_path / ".metadata").write_bytes(pickle.dumps(state["code"]))
    with pytest.raises(safeckpt.CorruptCheckpointError, match="not valid metadata"):
        safeckpt.load(tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"relative_path": "../__0_0.distcp"}, "not a file within"),
        ({"transform_descriptors": ["zstd/1"]}, "compressed"),
    ],
)
def test_odd_ranges(tmp_path, change, words):
    dcp.save({"w": torch.ones(2)}, checkpoint_id=tmp_path)
    metadata = pickle.loads((tmp_path / ".metadata").read_bytes())
    vars(next(iter(metadata.storage_data.values()))).update(change)
    (tmp_path / ".metadata").write_bytes(pickle.dumps(metadata))
    with pytest.raises(safeckpt.CheckpointError, match=words):
        safeckpt.load(tmp_path)


def test_a_folder_for_each_entry_and_a_hidden_file_that_a_copy_left_out(tmp_path):
    dcp.save({"model": {"w": torch.ones(2)}}, checkpoint_id=tmp_path / "model")
    dcp.save({"lr": 1}, checkpoint_id=tmp_path / "optim")
    torch.save({"last_epoch": 2}, tmp_path / "scheduler.pt")
    loaded = safeckpt.load(tmp_path)
    assert (loaded["model"]["w"].tolist(), loaded["optimizer"], loaded["scheduler"]) == (
        [1, 1],
        {"lr": 1},
        {"last_epoch": 2},
    )
    (tmp_path / "optim/.metadata").unlink()
    assert "hidden files" in safeckpt.verify(tmp_path).problems[0]


def test_nan_weights_are_passed_over(tmp_path):
    for step, value in enumerate((1.0, math.nan)):
        dcp.save({"model": {"w": torch.full((2,), value)}}, checkpoint_id=tmp_path / f"checkpoint-{step}")
    assert safeckpt.latest(tmp_path) == str(tmp_path / "checkpoint-0")


def test_a_flipped_master_weight_is_found_before_it_is_used(copy_of):
    file = copy_of("zero3") / "global_step3/bf16_zero_pp_rank_2_mp_rank_00_optim_states.pt"
    with zipfile.ZipFile(file) as archive:
        records = [archive.read(name) for name in archive.namelist() if "/data/" in name]
    for record in (each for each in records if len(each) > 40):
        flip(file, offset := file.read_bytes().index(record) + len(record) - 1)
        with pytest.raises(safeckpt.CorruptCheckpointError, match=f"{file.name}.*fails its CRC"):
            safeckpt.load(file.parent)
        safeckpt.load(file.parent, verify=False)
        flip(file, offset)


@pytest.mark.slow
def test_every_flipped_bit_of_the_metadata_is_found_or_harmless(tmp_path):
    """A key at the very top is written only once, so nothing can show that it has changed."""
    state = {"model": {"w": torch.rand(2, 3), "b": torch.rand(2, 3)}, "progress": {"step": 7, "epoch": 8}}
    dcp.save(state, checkpoint_id=tmp_path)
    for offset in range((file := tmp_path / ".metadata").stat().st_size):
        for bit in range(8):
            flip(file, offset, 1 << bit)
            try:
                assert_same(safeckpt.load(tmp_path), state)
            except safeckpt.CheckpointError as error:
                assert ".metadata" in str(error) or "distcp" in str(error)
            flip(file, offset, 1 << bit)


def test_weights_beside_an_optimizer_in_flat_pieces(copy_of, tmp_path):
    folder = copy_of("files")
    for rank in range(3):
        torch.save({"state": {0: {"exp_avg": torch.rand(5)}}}, folder / f"optim_world_size_3_rank_{rank}.pt")
        torch.save({"cpu": torch.full((2,), rank)}, folder / f"rng_rank{rank}.pt")
    torch.save({"decay": 0.9}, folder / "ema.pt")
    safeckpt.convert(folder, f"{tmp_path}/weights/")
    assert safeckpt.diff(tmp_path / "weights", STOCK / "files", entry="model").equal and safeckpt.verify(folder).ok
    assert_same(
        safeckpt.load(folder, keys=["ema", "rng"]), {"rng": {"cpu": torch.full((2,), 0)}, "ema": {"decay": 0.9}}
    )
    with pytest.raises(safeckpt.UnsupportedValueError, match=r"'optimizer'.*FSDP1"):
        safeckpt.load(folder)


def test_an_unknown_form_is_not_damage(copy_of, tmp_path, caplog):
    older, newer = (copy_of("zero2/global_step3", f"global_step{step}") for step in (3, 4))
    torch.save({"optimizer_state_dict": {"new": 1}}, min(newer.glob("*optim*")))
    assert resume_run(tmp_path, state_under("plain")) == 3 and older.exists() and newer.exists()
    assert "unknown form" in caplog.text


def test_each_ranks_metrics_are_no_checkpoint(tmp_path, cli):
    for rank in range(2):
        torch.save({"loss": 1.0}, tmp_path / f"metrics_rank{rank}.pt")
    assert cli("latest", tmp_path)[:2] == (0, "")
    save_run(tmp_path, state_under("plain"), 1)
    with pytest.raises(safeckpt.CheckpointError, match="several checkpoints"):
        safeckpt.load(tmp_path)
